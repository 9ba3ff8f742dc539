"""A tensor that waits in host memory for the backward pass."""

import weakref

import torch

from .._fetch import lane_of, restore, to_host
from .._native import Codec, Fetch
from ._values import digest


class Offloaded:
    def __init__(self, tensor: torch.Tensor, codec: Codec) -> None:
        # In the order of its memory, which needs no copy, and comes back with the same strides.
        order = self._order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        dense = tensor.detach().permute(order)
        self._digest = digest(dense)
        self.fetch, self.is_lossy = Fetch([to_host(dense, codec)]), codec.is_lossy
        self._dtype, self._shape, self.device = tensor.dtype, dense.shape, tensor.device
        self._back = [order.index(axis) for axis in range(tensor.dim())]
        #: The steps that saved it and have not taken it.
        self.claims = 0
        self.before: weakref.ref[Offloaded] | None = None
        self._out: torch.Tensor | None = None
        self._under_way: tuple[torch.Event, torch.cuda.Stream, torch.Tensor] | None = None

    def holds(self, tensor: torch.Tensor) -> bool:
        """Compares values with a tensor of the same dtype, shape and strides."""
        return torch.equal(self._digest, digest(tensor.detach().permute(self._order)))

    def prefetch(self) -> None:
        if self._out is not None or self.device.type != "cuda":
            return
        out = torch.empty(self.fetch.tensor_bytes, dtype=torch.uint8, device=self.device)
        staging = out.new_empty(self.fetch.staging_bytes)
        done = lane_of(self.device).start(self.fetch, staging, out)
        self._out, self._under_way = out, (done, torch.cuda.current_stream(self.device), staging)

    def take(self) -> torch.Tensor:
        out = restore(self.fetch, self.device) if self._out is None else self._out
        if self._under_way is not None:
            here = torch.cuda.current_stream(self.device)
            here.wait_event(self._under_way[0])
            if here != self._under_way[1]:
                out.record_stream(here)
        self._settle()
        self.claims -= 1
        self._out = out if self.claims > 0 else None
        return out.view(self._dtype).view(self._shape).permute(self._back)

    def _settle(self) -> None:
        """The stream that the buffers belong to may reuse them only after the fetch."""
        if under_way := getattr(self, "_under_way", None):
            under_way[1].wait_event(under_way[0])
            self._under_way = None

    __del__ = _settle
