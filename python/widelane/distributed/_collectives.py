"""Compressed send, recv, all_gather and all_reduce.

Compressed data cannot be summed, so a reduction exchanges frames, decodes them and then sums. Under
a lossy codec the sender also replaces its values by the decoded ones, or the replicas would drift
apart.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch

from .. import _native, _torch
from .._arguments import parse_codec
from .._errors import raises_error, wrong_type
from .._native import Codec, Error
from ._channel import Channel, Frames, decode

_RAW, _LOSSLESS = parse_codec("raw", -1), parse_codec("lossless", -1)
_WIDEST_ROW = 1 << 14


@raises_error
def send(tensor: torch.Tensor, dst: int, codec: str = "lossless", group: Any = None) -> None:
    """Sends `tensor` to rank `dst`, which calls `recv` with the same codec, dtype and shape."""
    call = _Call(f"a transfer to rank {dst}", tensor, codec, group, dst)
    pieces = call.pieces(call.rows(tensor))
    call.channel.rounds(
        len(pieces), lambda i: {dst: call.encode(pieces[i], [dst])}, (), lambda *_: None
    )


@raises_error
def recv(tensor: torch.Tensor, src: int, codec: str = "lossless", group: Any = None) -> None:
    """Fills `tensor` from rank `src`'s `send`."""
    call = _Call(None, tensor, codec, group, src)
    rows = call.rows(tensor)
    pieces = call.pieces(rows)
    call.channel.rounds(
        len(pieces), lambda _: {}, [src], lambda i, frames: decode(frames[src], pieces[i])
    )
    _write_back(rows, tensor)


@raises_error
def all_gather(
    tensors: Sequence[torch.Tensor],
    tensor: torch.Tensor,
    codec: str = "lossless",
    group: Any = None,
) -> None:
    """Fills `tensors` with each rank's `tensor`. A lossy codec changes this rank's entry too."""
    call = _Call("all_gather", tensor, codec, group, outputs=tensors)
    outputs = [call.rows(t) for t in tensors]
    call.share(
        call.pieces(call.rows(tensor)),
        dict(zip(call.channel.ranks, map(call.pieces, outputs), strict=True)),
    )
    for rows, t in zip(outputs, tensors, strict=True):
        _write_back(rows, t)


@raises_error
def all_reduce(tensor: torch.Tensor, codec: str = "lossless", group: Any = None) -> None:
    """Leaves the sum over all ranks in `tensor`, with the same bits on each."""
    reduce(tensor, codec, group, None)


def reduce(tensor: torch.Tensor, codec: str, group: Any, lost: torch.Tensor | None) -> None:
    """`all_reduce` that also adds this rank's coding error to `lost`, for error feedback.

    `lost` is contiguous, and has the dtype and shape of `tensor`.
    """
    call = _Call("all_reduce", tensor, codec, group)
    others = call.channel.peers
    if not others:
        return
    rows = call.rows(tensor)
    lost = call.rows(lost) if lost is not None and call.codec.is_lossy else None
    if len(others) == 1:
        _swap_and_add(call, rows, lost)
    else:
        _reduce_by_shards(call, rows, lost)
    _write_back(rows, tensor)


def _swap_and_add(call: "_Call", rows: torch.Tensor, lost: torch.Tensor | None) -> None:
    """all_reduce for two ranks: each sends its whole tensor, and both add.

    That sends no more than reducing by shards would, and codes each value only once.
    """
    (other,), pieces = call.channel.peers, call.pieces(rows)
    losses = [None] * len(pieces) if lost is None else call.pieces(lost)

    def add(i: int, frames: Frames) -> None:
        terms = pieces[i], decode(frames[other], torch.empty_like(pieces[i]))
        # Both ranks add in the same order, because the order decides which NaN's bits survive.
        torch.add(*terms[:: 1 if call.channel.rank < other else -1], out=pieces[i])

    call.channel.rounds(
        len(pieces),
        lambda i: {other: call.encode(pieces[i], [other], pieces[i], losses[i])},
        [other],
        add,
    )


def _reduce_by_shards(call: "_Call", rows: torch.Tensor, lost: torch.Tensor | None) -> None:
    me, ranks, others = call.channel.rank, call.channel.ranks, call.channel.peers
    count = math.ceil(len(call.pieces(rows)) / len(ranks))

    def shards_of(whole: torch.Tensor) -> dict[int, Sequence[torch.Tensor]]:
        parts = whole.tensor_split(max(count, 1) * len(ranks))
        return {rank: parts[i :: len(ranks)] for i, rank in enumerate(ranks)}

    shards, losses = shards_of(rows), None if lost is None else shards_of(lost)

    def send(i: int) -> Frames:
        return {
            rank: call.encode(
                shards[rank][i], [rank], None, None if losses is None else losses[rank][i]
            )
            for rank in others
        }

    def add(i: int, frames: Frames) -> None:
        own = shards[me][i]
        terms = (decode(frame, torch.empty_like(own)) for frame in frames.values())
        total = own.float() if own.dtype in _torch.LOSSY_DTYPES else own
        for term in terms:
            total += term
        own.copy_(total)

    call.channel.rounds(count, send, others, add)
    call.share(shards[me][:count], shards, None if losses is None else losses[me])


class _Call:
    """One collective call. Its constructor raises unless all ranks that take part agree on it.

    `recv` passes None as the name, and gets the name that the matching `send` uses.
    """

    def __init__(
        self,
        name: str | None,
        tensor: torch.Tensor,
        codec: str,
        group: Any,
        peer: int | None = None,
        outputs: Sequence[torch.Tensor] | None = None,
    ) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise wrong_type("tensor", "a torch tensor", tensor)
        self.channel = Channel(group, tensor.device, peer)
        try:
            asked = parse_codec(codec, -1)
            self.codec = _codec_for(tensor, asked)
            _check_outputs(outputs, tensor, len(self.channel.ranks))
        except Error as error:
            # The other ranks are waiting in agree(), and must raise too.
            self.channel.agree(f"an error: {error}")
            raise
        name = name or f"a transfer to rank {self.channel.rank}"
        self.channel.agree(f"{name} of {tensor.dtype} {list(tensor.shape)} by {asked.spec}")

    @staticmethod
    def rows(tensor: torch.Tensor) -> torch.Tensor:
        """The tensor as contiguous [rows, channels], or flat if a row is too wide for a piece."""
        dense = tensor.detach().contiguous()
        keeps_channels = tensor.dim() > 1 and 0 < tensor.shape[-1] <= _WIDEST_ROW
        return dense.view(-1, tensor.shape[-1]) if keeps_channels else dense.view(-1)

    def pieces(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        size = rows.nbytes
        # Shared memory needs no pipelining, so size the pieces by their frames, to fill each round.
        if self.channel.is_near and self.codec.is_lossy and self.codec.knows_size:
            size = _native.max_frame_bytes(
                _torch.view(rows, _torch.device_of(rows), 0, True), self.codec
            )
        count = math.ceil(size / self.channel.piece_bytes)
        return rows.tensor_split(count) if count else ()

    def encode(
        self,
        piece: torch.Tensor,
        readers: Sequence[int],
        restored: torch.Tensor | None = None,
        lost: torch.Tensor | None = None,
    ) -> _native.Frame:
        """Encodes a piece. `restored` gets its decoded values, and `lost` gains their error."""
        if lost is not None:
            decoded = torch.empty_like(piece)
            frame = self.channel.encode(piece, self.codec, readers, decoded)
            lost.add_(piece - decoded)
        elif self.codec.is_lossy:
            return self.channel.encode(piece, self.codec, readers, restored)
        else:
            decoded, frame = piece, self.channel.encode(piece, self.codec, readers, None)
        if restored is not None:
            restored.copy_(decoded)
        return frame

    def share(
        self,
        own: Sequence[torch.Tensor],
        outputs: dict[int, Sequence[torch.Tensor]],
        losses: Sequence[torch.Tensor] | None = None,
    ) -> None:
        """The all-gather step: sends this rank's pieces to all others, and decodes theirs."""
        me, others = self.channel.rank, self.channel.peers

        def produce(i: int) -> Frames:
            lost = None if losses is None else losses[i]
            return dict.fromkeys(others, self.encode(own[i], others, outputs[me][i], lost))

        def consume(i: int, frames: Frames) -> None:
            for rank, frame in frames.items():
                decode(frame, outputs[rank][i])

        self.channel.rounds(len(own), produce, others, consume)


def _codec_for(tensor: torch.Tensor, asked: Codec) -> Codec:
    _torch.device_of(tensor)
    if asked.is_calibrated:
        raise Error(f"{asked.spec} codes a model's KV cache, not a lone tensor")
    if tensor.nbytes < _torch.LEAST_CODED_BYTES:
        return _RAW
    exact = asked.is_auto or (asked.is_lossy and tensor.dtype not in _torch.LOSSY_DTYPES)
    return _LOSSLESS if exact else asked


def _check_outputs(outputs: Sequence[torch.Tensor] | None, like: torch.Tensor, ranks: int) -> None:
    def fits(t: torch.Tensor) -> bool:
        return isinstance(t, torch.Tensor) and (t.dtype, t.shape) == (like.dtype, like.shape)

    if outputs is not None and (len(outputs) != ranks or not all(map(fits, outputs))):
        raise Error(f"all_gather fills {ranks} tensors of {like.dtype} {list(like.shape)}")


def _write_back(rows: torch.Tensor, tensor: torch.Tensor) -> None:
    if rows.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(rows.view(tensor.shape))
