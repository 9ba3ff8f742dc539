"""A tensor that waits in host memory for the backward pass."""

import weakref

import torch

from .. import _native, _torch
from .._arguments import CPU
from .._fetch import FailureWatch, Prefetch, fetch_coded, fetch_decoded
from .._native import Codec
from ._values import digest


class Offloaded:
    def __init__(self, tensor: torch.Tensor, codec: Codec) -> None:
        # In the order of its memory, which needs no copy, and comes back with the same strides.
        order = self._order = _torch.memory_order(tensor)
        dense = tensor.detach().permute(order)
        self._digest = digest(dense)
        device = _torch.device_of(dense)
        stream = _torch.current_stream(device)
        # The stream waits until the tensor has been read, so the transfer need not keep it.
        views = [_torch.view(dense, device, stream, True)]
        self.encoding = _native.encode_async(None, views, [codec], CPU, stream)
        self.is_lossy, self.nbytes = codec.is_lossy, tensor.nbytes
        self._dtype, self._shape, self.device = tensor.dtype, dense.shape, tensor.device
        self._back = [order.index(axis) for axis in range(tensor.dim())]
        #: The steps that saved it and have not taken it.
        self.claims = 0
        self.before: weakref.ref[Offloaded] | None = None
        self._coded: Prefetch | None = None
        self._decoded: Prefetch | None = None

    def differs_from(self, tensor: torch.Tensor) -> torch.Tensor:
        """Compares values with a tensor of the same dtype, shape and strides, on its device."""
        return (self._digest != digest(tensor.detach().permute(self._order))).any()

    def prefetch(self, watch: FailureWatch) -> int:
        """Starts to bring it to its GPU, still coded. Returns the bytes that it takes there."""
        (frame,) = self.encoding.result()
        if self._coded is None and self._decoded is None:
            self._coded = fetch_coded(frame, self.device, watch)
        return self.nbytes if self._decoded else frame.nbytes

    def take(self, watch: FailureWatch) -> torch.Tensor:
        if self._decoded is None:
            (frame,) = self.encoding.result()
            if self._coded is not None:
                staged = self._coded.take()
                frame = frame.relocated(staged.data_ptr(), staged.get_device())
            self._decoded = fetch_decoded([frame], self.nbytes, self.device, watch)
        out = self._decoded.take()
        self._coded = None
        self.claims -= 1
        if self.claims <= 0:
            self._decoded = None
        return out.view(self._dtype).view(self._shape).permute(self._back)
