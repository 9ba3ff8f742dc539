"""How the adapters keep torch tensors in host frames, and bring them back ahead of their use."""

import collections
import threading
from collections.abc import Callable

import torch

from . import _native, _torch
from ._arguments import CPU, parse_codec
from ._native import Codec, Error


def offload_codec(spec: str) -> Codec:
    """Refuses those that cannot be decoded in the background."""
    codec = parse_codec(spec, -1)
    if not (codec.runs_in_graph or codec.is_auto):
        raise Error(
            f"{codec.spec} cannot be prefetched a tensor at a time; use lossless, fixed:BITS, "
            "bounded:ERR or raw"
        )
    return parse_codec("lossless", -1) if codec.is_auto else codec


def to_host(tensor: torch.Tensor, codec: Codec) -> _native.Frame:
    device = _torch.device_of(tensor)
    stream = _torch.current_stream(device)
    return _native.encode(_torch.view(tensor, device, stream, True), codec, CPU, stream)


class FailureWatch:
    """Raises the failures of one owner's transfers, for which the host never waits."""

    def __init__(self) -> None:
        self._under_way: collections.deque[_native.Transfer] = collections.deque()
        self._lock = threading.Lock()

    def add(self, transfer: _native.Transfer) -> None:
        """Raises for those that have ended. `synchronize` raises for the rest."""
        transfer.detach()
        with self._lock:
            self._under_way.append(transfer)
            while self._under_way and self._under_way[0].done():
                self._under_way.popleft().result()


class Prefetch:
    """A transfer into a new buffer of `nbytes`, which `start` queues for a buffer and a stream."""

    def __init__(
        self,
        start: Callable[[torch.Tensor, int], _native.Transfer],
        nbytes: int,
        device: torch.device,
        watch: FailureWatch,
    ) -> None:
        self._transfer: _native.Transfer | None = None
        self._out = torch.empty(nbytes, dtype=torch.uint8, device=device)
        self._device = _torch.device_of(self._out)
        self._stream = _torch.current_stream(self._device)
        # The transfer does not keep the buffer, so that torch can reuse it as soon as take()'s
        # caller is done with it, however far the host has run ahead.
        self._transfer = start(self._out, self._stream)
        watch.add(self._transfer)

    def take(self) -> torch.Tensor:
        """The buffer, for use on the current stream."""
        stream = _torch.current_stream(self._device)
        if self._transfer is not None:
            self._transfer.wait_on(self._device, stream)
        if stream == self._stream:
            self._transfer = None
        else:
            _torch.note_use(self._out, None)
        return self._out

    def __del__(self) -> None:
        if self._transfer is not None:
            self._transfer.keep(self._out)


def fetch_decoded(
    frames: list[_native.Frame], nbytes: int, device: torch.device, watch: FailureWatch
) -> Prefetch:
    """The frames' tensors, which take `nbytes`, end to end."""

    def start(out: torch.Tensor, stream: int) -> _native.Transfer:
        gpu = _torch.device_of(out)
        return _native.decode_packed_async(None, frames, out.data_ptr(), gpu, stream)

    return Prefetch(start, nbytes, device, watch)


def fetch_coded(frame: _native.Frame, device: torch.device, watch: FailureWatch) -> Prefetch:
    """The frame's own bytes. They take less memory than the tensor, so more can come ahead."""

    def start(out: torch.Tensor, stream: int) -> _native.Transfer:
        target = _torch.view_in_place(out)
        source = _native.View(frame.address, target.dtype, target.shape, (), CPU, frame, False)
        return _native.move_async(frame, [source], [target], [parse_codec("raw", -1)], 0, stream)

    return Prefetch(start, frame.nbytes, device, watch)
