"""Compressed data cannot be summed, so a reduction exchanges, decodes and sums.

Every rank then takes the decoded values, the one that made them too, or replicas would drift apart.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .. import _native, _torch
from .._arguments import parse_codec
from .._errors import raises_error, wrong_type
from .._native import Codec, Error
from ._channel import Channel, Frames

_RAW, _LOSSLESS = parse_codec("raw", -1), parse_codec("lossless", -1)
LEAST_CODED_BYTES = 64 << 10
_WIDEST_ROW = 1 << 14


@raises_error
def send(tensor: torch.Tensor, dst: int, codec: str = "lossless", group: Any = None) -> None:
    """Rank `dst` calls `recv` with the same codec, and a tensor of the same dtype and shape."""
    call = _Call("a transfer", tensor, codec, group, dst)
    pieces = call.pieces(call.rows(tensor))
    call.channel.rounds(
        len(pieces), lambda i: {dst: call.encode(pieces[i], [dst])}, (), lambda *_: None
    )


@raises_error
def recv(tensor: torch.Tensor, src: int, codec: str = "lossless", group: Any = None) -> None:
    """Fills `tensor` from rank `src`'s `send`."""
    call = _Call("a transfer", tensor, codec, group, src)
    rows = call.rows(tensor)
    pieces = call.pieces(rows)
    call.channel.rounds(
        len(pieces), lambda _: {}, [src], lambda i, frames: _decode(frames[src], pieces[i])
    )
    _write_back(rows, tensor)


@raises_error
def all_gather(
    tensors: Sequence[torch.Tensor],
    tensor: torch.Tensor,
    codec: str = "lossless",
    group: Any = None,
) -> None:
    """Fills `tensors` with each rank's `tensor`. Under a lossy codec, one's own is changed too."""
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
    """Adds what this rank's encoder lost to `lost`, which is contiguous and like `tensor`."""
    call = _Call("all_reduce", tensor, codec, group)
    me, ranks, others = call.channel.rank, call.channel.ranks, call.channel.peers
    if not others:
        return
    rows = call.rows(tensor)
    count = math.ceil(len(call.pieces(rows)) / len(ranks))

    def shards_of(whole: torch.Tensor) -> dict[int, Sequence[torch.Tensor]]:
        parts = whole.tensor_split(max(count, 1) * len(ranks))
        return {rank: parts[i :: len(ranks)] for i, rank in enumerate(ranks)}

    shards = shards_of(rows)
    losses = shards_of(call.rows(lost)) if lost is not None and call.codec.is_lossy else None

    def encode(rank: int, i: int) -> _native.Frame:
        piece = shards[rank][i]
        frame = call.encode(piece, others if rank == me else [rank])
        if losses is not None:
            losses[rank][i].add_(piece - _decode(frame, torch.empty_like(piece)))
        return frame

    def add(i: int, frames: Frames) -> None:
        own = shards[me][i]
        terms = (_decode(frame, torch.empty_like(own)) for frame in frames.values())
        # One addition is rounded once as it is.
        total = own.float() if len(frames) > 1 and own.dtype in _torch.LOSSY_DTYPES else own
        for term in terms:
            total += term
        own.copy_(total)

    call.channel.rounds(count, lambda i: {rank: encode(rank, i) for rank in others}, others, add)
    call.share(shards[me][:count], shards, lambda i: encode(me, i))
    _write_back(rows, tensor)


class _Call:
    """Is made only if all the ranks that take part agree on it."""

    def __init__(
        self,
        name: str,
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
            # The others are waiting, and must hear of it.
            self.channel.agree(f"an error: {error}")
            raise
        self.channel.agree(f"{name} of {tensor.dtype} {list(tensor.shape)} by {asked.spec}")

    @staticmethod
    def rows(tensor: torch.Tensor) -> torch.Tensor:
        """Contiguous, with the channels kept unless they are too many for pieces of whole rows."""
        dense = tensor.detach().contiguous()
        keeps_channels = tensor.dim() > 1 and 0 < tensor.shape[-1] <= _WIDEST_ROW
        return dense.view(-1, tensor.shape[-1]) if keeps_channels else dense.view(-1)

    def pieces(self, rows: torch.Tensor) -> Sequence[torch.Tensor]:
        count = math.ceil(rows.nbytes / self.channel.piece_bytes)
        return rows.tensor_split(count) if count else ()

    def encode(self, piece: torch.Tensor, readers: Sequence[int]) -> _native.Frame:
        return self.channel.encode(piece, self.codec, readers)

    def share(
        self,
        own: Sequence[torch.Tensor],
        outputs: dict[int, Sequence[torch.Tensor]],
        encode: Callable[[int], _native.Frame] | None = None,
    ) -> None:
        """Every rank's pieces go to every rank."""
        me, others = self.channel.rank, self.channel.peers
        kept: dict[int, _native.Frame] = {}

        def produce(i: int) -> Frames:
            kept[i] = self.encode(own[i], others) if encode is None else encode(i)
            return dict.fromkeys(others, kept[i])

        def consume(i: int, frames: Frames) -> None:
            for rank, frame in (frames | {me: kept.pop(i)}).items():
                _decode(frame, outputs[rank][i])

        self.channel.rounds(len(own), produce, others, consume)


def _codec_for(tensor: torch.Tensor, asked: Codec) -> Codec:
    _torch.device_of(tensor)
    if asked.is_calibrated:
        raise Error(f"{asked.spec} codes a model's KV cache, not a lone tensor")
    if tensor.nbytes < LEAST_CODED_BYTES:
        return _RAW
    exact = asked.is_auto or (asked.is_lossy and tensor.dtype not in _torch.LOSSY_DTYPES)
    return _LOSSLESS if exact else asked


def _check_outputs(outputs: Sequence[torch.Tensor] | None, like: torch.Tensor, ranks: int) -> None:
    def fits(t: torch.Tensor) -> bool:
        return isinstance(t, torch.Tensor) and (t.dtype, t.shape) == (like.dtype, like.shape)

    if outputs is not None and (len(outputs) != ranks or not all(map(fits, outputs))):
        raise Error(f"all_gather fills {ranks} tensors of {like.dtype} {list(like.shape)}")


def _decode(frame: _native.Frame, out: torch.Tensor) -> torch.Tensor:
    device = _torch.device_of(out)
    stream = _torch.current_stream(device)
    view = _torch.view(out, device, stream, False)
    if (frame.dtype, frame.shape) != (view.dtype, view.shape):
        raise Error("another rank sent a frame that belongs to another call")
    _native.decode(frame, out.data_ptr(), device, stream)
    return out


def _write_back(rows: torch.Tensor, tensor: torch.Tensor) -> None:
    if rows.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(rows.view(tensor.shape))
