"""Collectives between hosts. gloo or NCCL carries frames, and those for NCCL stay on the GPU.

The algorithms are those of the communicator, and so is the interface, but every call waits.
"""

import contextlib
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from .. import _torch
from .._batch import check, decode_into, encode_into, max_frame_bytes, workspace_bytes
from .._fetch import to_host
from .._link import decode
from .._native import Codec, Error, Reduction
from ._communicator import Route

# Each round waits for its frames' lengths, so a faster network needs larger rounds.
_ROUND_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}
_WIDEST_ROW = 1 << 14
_ALIGNMENT = 16

#: A frame, as bytes, for each rank that gets or gives one.
Frames: TypeAlias = dict[int, torch.Tensor]
Pieces: TypeAlias = Sequence[torch.Tensor]


class Network:
    def __init__(self, backend: Any, rank: int, ranks: int, wire: torch.device) -> None:
        self.rank, self.ranks, self._backend, self._wire = rank, ranks, backend, wire
        self._others = [other for other in range(ranks) if other != rank]
        self._failure: str | None = None
        if wire.type == "cuda":
            weakref.finalize(self, backend.shutdown)

    def all_reduce(
        self,
        tensor: torch.Tensor,
        out: torch.Tensor,
        route: Route,
        reduction: Reduction = Reduction.SUM,
        *,
        lost: torch.Tensor | None = None,
    ) -> None:
        shards = 1 if self.ranks == 2 else self.ranks
        inputs, outs = (self._pieces(whole, shards) for whole in (tensor, out))
        losses = None if lost is None else self._pieces(lost.zero_(), shards)

        def of(pieces: Pieces | None, rank: int) -> Any:
            return None if pieces is None else pieces[rank::shards]

        if self.ranks == 2:
            self._swap_and_add(inputs, outs, route.codec, reduction, losses)
            return
        everyone = range(self.ranks)
        own = of(outs, self.rank)
        terms = [of(inputs, rank) for rank in everyone]
        self._scatter_and_add(terms, own, route.codec, reduction, [of(losses, r) for r in everyone])
        self._gather(own, [of(outs, r) for r in everyone], route.codec, of(losses, self.rank))

    def reduce_scatter(
        self,
        tensors: Sequence[torch.Tensor],
        out: torch.Tensor,
        route: Route,
        reduction: Reduction = Reduction.SUM,
    ) -> None:
        terms = list(map(self._pieces, tensors))
        self._scatter_and_add(terms, self._pieces(out), route.codec, reduction, [None] * self.ranks)

    def all_gather(self, tensor: torch.Tensor, outs: Sequence[torch.Tensor], route: Route) -> None:
        self._gather(self._pieces(tensor), list(map(self._pieces, outs)), route.codec, None)

    def send(self, tensor: torch.Tensor, to: int, route: Route) -> None:
        pieces = self._pieces(tensor)
        self._rounds(len(pieces), lambda i: {to: _encode(pieces[i], route.codec)}, lambda *_: None)

    def receive(self, tensor: torch.Tensor, source: int, route: Route) -> None:
        pieces = self._pieces(tensor)
        self._rounds(
            len(pieces), lambda _: {}, lambda i, got: _decode(got[source], pieces[i], route.codec)
        )

    def check(self) -> None:
        if self._failure is not None:
            raise Error(
                f"an earlier call has failed, and the ranks are out of step: {self._failure}"
            )

    def _swap_and_add(
        self, inputs: Pieces, outs: Pieces, codec: Codec, reduction: Reduction, lost: Pieces | None
    ) -> None:
        (other,) = self._others

        def produce(i: int) -> Frames:
            return {other: _encode(inputs[i], codec, outs[i], None if lost is None else lost[i])}

        def consume(i: int, frames: Frames) -> None:
            _add(outs[i], frames, self.rank, outs[i], codec, reduction)

        self._rounds(len(inputs), produce, consume)

    def _scatter_and_add(
        self,
        terms: Sequence[Pieces],
        outs: Pieces,
        codec: Codec,
        reduction: Reduction,
        losses: Sequence[Pieces | None],
    ) -> None:
        def produce(i: int) -> Frames:
            lost = [None if pieces is None else pieces[i] for pieces in losses]
            return {rank: _encode(terms[rank][i], codec, None, lost[rank]) for rank in self._others}

        def consume(i: int, frames: Frames) -> None:
            _add(terms[self.rank][i], frames, self.rank, outs[i], codec, reduction)

        self._rounds(len(outs), produce, consume)

    def _gather(
        self, own: Pieces, outs: Sequence[Pieces], codec: Codec, lost: Pieces | None
    ) -> None:
        def produce(i: int) -> Frames:
            frame = _encode(own[i], codec, outs[self.rank][i], None if lost is None else lost[i])
            return dict.fromkeys(self._others, frame)

        def consume(i: int, frames: Frames) -> None:
            for rank, frame in frames.items():
                _decode(frame, outs[rank][i], codec)

        self._rounds(len(own), produce, consume)

    def _pieces(self, tensor: torch.Tensor, shards: int = 1) -> Pieces:
        """Runs of rows, or of elements if a row is too wide. `shards` divides their number."""
        keeps_channels = tensor.dim() > 1 and 0 < tensor.shape[-1] <= _WIDEST_ROW
        rows = tensor.view(-1, tensor.shape[-1]) if keeps_channels else tensor.view(-1)
        count = math.ceil(rows.nbytes / (_ROUND_BYTES[self._wire.type] * shards))
        return rows.tensor_split(max(count, 1) * shards)

    def _rounds(
        self, count: int, produce: Callable[[int], Frames], consume: Callable[[int, Frames], object]
    ) -> None:
        """A round travels while the one before it is consumed and the next is produced."""
        with self._failing_for_good():
            under_way = self._start(produce(0))
            for i in range(count):
                arriving = under_way
                if i + 1 < count:
                    under_way = self._start(produce(i + 1))
                consume(i, arriving())

    @contextlib.contextmanager
    def _failing_for_good(self) -> Iterator[None]:
        self.check()
        try:
            yield
        except BaseException as cause:
            self._failure = repr(cause)
            raise

    def _start(self, frames: Frames) -> Callable[[], Frames]:
        """Starts a round. Returns a function that waits for the frames that come in it."""
        sizes = [len(frames[rank]) if rank in frames else 0 for rank in range(self.ranks)]
        announced = torch.tensor(sizes, device=self._wire)
        found = torch.empty_like(announced)
        self._backend.alltoall_base(found, announced, [], [], dist.AllToAllOptions()).wait()
        coming: list[int] = found.tolist()

        going, arriving = ([size + -size % _ALIGNMENT for size in s] for s in (sizes, coming))
        sent = torch.zeros(sum(going), dtype=torch.uint8, device=self._wire)
        for rank, frame in frames.items():
            sent.split(going)[rank][: len(frame)].copy_(frame)
        received = sent.new_empty(sum(arriving))
        works = self._exchange(received, sent, arriving, going)

        def finish() -> Frames:
            for work in works:
                work.wait()
            parts = enumerate(zip(received.split(arriving), coming, strict=True))
            return {rank: part[:size] for rank, (part, size) in parts if size}

        return finish

    def _exchange(
        self, received: torch.Tensor, sent: torch.Tensor, arriving: list[int], going: list[int]
    ) -> list[Any]:
        backend = self._backend
        if self._wire.type == "cuda":
            return [backend.alltoall_base(received, sent, arriving, going, dist.AllToAllOptions())]
        # gloo sends only once the receiver has said that it is ready. In its all-to-all that notice
        # can queue behind data, and the two directions then take turns. So receives start first.
        steps = ((backend.recv, received.split(arriving)), (backend.send, sent.split(going)))
        return [
            start([part], rank, 0)
            for start, parts in steps
            for rank, part in enumerate(parts)
            if len(part)
        ]


def _encode(
    piece: torch.Tensor,
    codec: Codec,
    restored: torch.Tensor | None = None,
    lost: torch.Tensor | None = None,
) -> torch.Tensor:
    """`restored` gets what the frame decodes to, and `lost` what the piece has lost by that."""
    if codec.runs_in_graph:
        frame = piece.new_empty(max_frame_bytes(piece, codec.spec), dtype=torch.uint8)
        length = piece.new_empty(1, dtype=torch.int64)
        workspace = frame.new_empty(workspace_bytes([piece], codec.spec))
        encode_into([piece], [frame], length, workspace, codec.spec)
        frame = frame if codec.knows_size else frame[: int(length)]
    else:
        coded = to_host(piece, codec)  # borrow() does not keep it alive.
        frame = torch.frombuffer(bytearray(coded.borrow()), dtype=torch.uint8)
    decoded = piece
    if codec.is_lossy and lost is not None:
        decoded = _decode(frame, torch.empty_like(piece), codec)
        torch.sub(piece, decoded, out=lost)
    elif codec.is_lossy and restored is not None:
        decoded = _decode(frame, restored, codec)
    if restored is not None:
        restored.copy_(decoded)
    return frame


def _decode(frame: torch.Tensor, out: torch.Tensor, codec: Codec) -> torch.Tensor:
    if not codec.runs_in_graph:
        return out.copy_(decode(frame.cpu().numpy().data, out.device, "torch"))
    status = out.new_zeros(1, dtype=torch.int32)
    workspace = status.new_empty(workspace_bytes([out], codec.spec), dtype=torch.uint8)
    decode_into([frame.to(out.device)], [out], status, workspace, codec.spec)
    check(status)
    return out


def _add(
    own: torch.Tensor,
    frames: Frames,
    rank: int,
    out: torch.Tensor,
    codec: Codec,
    reduction: Reduction,
) -> None:
    """Sums in rank order, and narrow floats in float32, so that all ranks get the same bits."""
    first, *rest = (
        own if source == rank else _decode(frames[source], torch.empty_like(own), codec)
        for source in sorted([rank, *frames])
    )
    if len(rest) == 1 and reduction == Reduction.SUM:
        torch.add(first, rest[0], out=out)  # It rounds only once too, in a single pass.
        return
    total = first.to(torch.float32 if own.dtype in _torch.LOSSY_DTYPES else own.dtype, copy=True)
    for term in rest:
        total += term
    out.copy_(total.div_(1 + len(rest)) if reduction == Reduction.AVERAGE else total)
