"""All-reduces within one process: by the real communicator, or by a baseline in its algorithm."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch

from .._arguments import parse_codec
from .._batch import max_frame_bytes
from .._link import encode
from .._native import Codec, CollectivePath, Rendezvous
from ..distributed._communicator import Communicator, Route
from ._baselines import Shrink

_TIMEOUT_SECONDS = 120


@dataclass(frozen=True)
class Sum:
    total: torch.Tensor
    #: The size of all messages, and the values in them. One that several ranks read counts once.
    nbytes: int
    values: int


def baseline_all_reduce(terms: Sequence[torch.Tensor], shrink: Shrink) -> Sum:
    """Sums the ranks' terms, each [rows, width], as the communicator would with this quantiser."""
    dtype = terms[0].dtype
    nbytes = values = 0

    def send(message: torch.Tensor) -> torch.Tensor:
        nonlocal nbytes, values
        restored, size = shrink(message)
        nbytes, values = nbytes + size, values + message.numel()
        return restored.to(dtype)

    def add(arrivals: list[torch.Tensor]) -> torch.Tensor:
        return sum(arrivals[1:], arrivals[0].float()).to(dtype)

    if len(terms) == 2:
        total = add([send(term) for term in terms])
        return Sum(total, nbytes, values)
    # Each rank owns a piece. It adds its own term uncoded, and then the sum is coded as well.
    sums = []
    pieces = zip(*(term.tensor_split(len(terms)) for term in terms), strict=True)
    for owner, piece in enumerate(pieces):
        arrivals = [term if rank == owner else send(term) for rank, term in enumerate(piece)]
        sums.append(send(add(arrivals)))
    return Sum(torch.cat(sums), nbytes, values)


class ThreadRanks:
    """All ranks of one communicator, each on a thread of its own. They sum host tensors."""

    def __init__(self, ranks: int) -> None:
        # A rank blocks until the others arrive, so no two may ever share a worker.
        self._threads = [ThreadPoolExecutor(1, f"widelane-rank-{rank}") for rank in range(ranks)]
        rendezvous = Rendezvous()
        joining = [
            thread.submit(Communicator, rendezvous.address, rank, ranks, _TIMEOUT_SECONDS)
            for rank, thread in enumerate(self._threads)
        ]
        self._communicators = [future.result() for future in joining]

    def close(self) -> None:
        # After an interrupt, some ranks may be waiting for one that was never called.
        self._communicators[0].abort("the evaluation has ended")
        for thread in self._threads:
            thread.shutdown()
        self._communicators.clear()

    def all_reduce(self, terms: Sequence[torch.Tensor], spec: str) -> Sum:
        """Sums the ranks' terms, each [rows, width]. They are coded however small they are."""
        codec = parse_codec(spec, -1)
        route = Route(codec, CollectivePath.PIECES, blocking=True)
        totals = [torch.empty_like(term) for term in terms]
        round_ends: list[int] = []

        def run(rank: int) -> None:
            communicator = self._communicators[rank]
            produce = round_ends.append if rank == 0 else None
            try:
                communicator.all_reduce(terms[rank], totals[rank], route, produce=produce)
            except Exception as cause:
                communicator.abort(str(cause))
                raise

        raw_calls = self._communicators[0].counts()["raw_calls"]
        for call in [thread.submit(run, rank) for rank, thread in enumerate(self._threads)]:
            call.result()
        messages = _messages(terms, totals[0], round_ends)
        # Raw pieces have no header. A call also goes raw if its frames would not fit their slots.
        if self._communicators[0].counts()["raw_calls"] > raw_calls:
            nbytes = sum(message.nbytes for message in messages)
        else:
            nbytes = sum(_frame_bytes(message, codec) for message in messages)
        return Sum(totals[0], nbytes, sum(message.numel() for message in messages))


def _messages(
    terms: Sequence[torch.Tensor], total: torch.Tensor, round_ends: list[int]
) -> list[torch.Tensor]:
    """The pieces that an all-reduce sent, each of which was a frame with a header of its own.

    `round_ends` are the row counts that the communicator gave its `produce` hook. With two ranks a
    round is one piece, which both send. With more, a round is cut evenly into a piece for each
    rank: the others send their terms of it, and the owner sends the sum. The decoded sum stands in
    for the owner's, which changes a frame's size only for `bounded`, and only slightly.
    """
    assert round_ends[-1] == len(total)
    messages = []
    for start, end in itertools.pairwise([0, *round_ends]):
        if len(terms) == 2:
            messages += [term[start:end] for term in terms]
            continue
        for rank, term in enumerate(terms):
            pieces = term[start:end].tensor_split(len(terms))
            messages += [piece for owner, piece in enumerate(pieces) if owner != rank]
        messages += total[start:end].tensor_split(len(terms))
    return [message for message in messages if len(message)]


def _frame_bytes(piece: torch.Tensor, codec: Codec) -> int:
    if codec.knows_size:
        return max_frame_bytes(piece, codec.spec)
    return encode(piece, codec.spec).nbytes
