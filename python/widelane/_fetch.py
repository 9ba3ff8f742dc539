"""Brings host frames back as torch tensors, on a GPU in the background."""

import collections
import functools
import threading

import torch

from . import _native, _torch
from ._arguments import CPU, parse_codec
from ._native import Codec, Error, Fetch


def offload_codec(spec: str) -> Codec:
    """Refuses those that cannot be decoded in the background."""
    codec = parse_codec(spec, -1)
    if not (codec.runs_in_graph or codec.is_auto):
        raise Error(
            f"{codec.spec} makes the host wait for each decoding, so it cannot be prefetched; use "
            "lossless, fixed:BITS, bounded:ERR or raw"
        )
    return parse_codec("lossless", -1) if codec.is_auto else codec


def to_host(tensor: torch.Tensor, codec: Codec) -> _native.Frame:
    device = _torch.device_of(tensor)
    stream = _torch.current_stream(device)
    return _native.encode(_torch.view(tensor, device, stream, True), codec, CPU, stream)


def restore(fetch: Fetch, device: torch.device) -> torch.Tensor:
    """Returns the tensors' bytes, for use on the current stream."""
    out = torch.empty(fetch.tensor_bytes, dtype=torch.uint8, device=device)
    if device.type == "cuda":
        staging = out.new_empty(fetch.staging_bytes)
        torch.cuda.current_stream(device).wait_event(lane_of(device).start(fetch, staging, out))
    else:
        status = torch.zeros(1, dtype=torch.int32, device="cpu")
        fetch.decode(0, out.data_ptr(), status.data_ptr(), CPU, 0)
        _native.check_status(int(status))
    return out


class Lane:
    """A GPU's streams for copying and for decoding."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.copier = torch.cuda.Stream(device, priority=-1)
        self.decoder = torch.cuda.Stream(device, priority=-1)
        with torch.inference_mode(False):
            self._status = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=True)
        self._under_way: collections.deque[tuple[torch.Event, Fetch]] = collections.deque()
        self._lock = threading.Lock()

    def start(
        self,
        fetch: Fetch,
        staging: torch.Tensor,
        out: torch.Tensor,
        staging_is_free: torch.Event | None = None,
    ) -> torch.Event:
        """Returns the event after which `out` is filled. Both tensors must last until then.

        The work follows what is on the current stream, but for a copy that has an event of its own.
        A damaged frame leaves NaN, and makes a later call raise.
        """
        with self._lock:
            while self._under_way and self._under_way[0][0].query():
                self._under_way.popleft()
            if status := int(self._status):
                self._status.zero_()
                _native.check_status(status)
            now = torch.cuda.current_stream(self.device).record_event()
            self.copier.wait_event(staging_is_free or now)
            fetch.stage(staging.data_ptr(), self.device.index, self.copier.cuda_stream)
            self.decoder.wait_stream(self.copier)
            self.decoder.wait_event(now)
            addresses = staging.data_ptr(), out.data_ptr(), self._status.data_ptr()
            fetch.decode(*addresses, self.device.index, self.decoder.cuda_stream)
            done: torch.Event = self.decoder.record_event()
            self._under_way.append((done, fetch))
            return done


lane_of = functools.cache(Lane)
