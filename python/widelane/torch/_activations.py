"""Keeps what autograd saves compressed in host memory."""

import weakref
from typing import Any

import torch

from .. import _torch
from .._arguments import parse_codec, parse_size
from .._errors import raises_error
from .._fetch import lane_of, offload_codec, restore, to_host
from .._native import Codec, Error, Fetch

_LOSSLESS = parse_codec("lossless", -1)
# Their backward steps exponentiate what they made, or need its small values.
_DELICATE = ("Softmax", "Exp", "Log")


@raises_error
def offload_activations(
    codec: str = "lossless", *, least: int | str = "1MiB", ahead: int | str = "256MiB"
) -> torch.autograd.graph.saved_tensors_hooks:
    """A context for a forward pass, whose saved tensors of `least` or more wait on the host.

    The backward pass fetches up to `ahead` before it needs them. Parameters stay where they are. A
    lossy codec changes only floats that have gradients, and so not masks, ids or normalisers.
    """
    offloader = _Offloader(
        offload_codec(codec), parse_size("least", least), parse_size("ahead", ahead)
    )
    return torch.autograd.graph.saved_tensors_hooks(offloader.pack, offloader.unpack)


class _Kept:
    """A tensor that stays. Autograd does not check the version of one that passes a hook."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._version = tensor.detach(), tensor._version

    def take(self) -> torch.Tensor:
        if self._tensor._version != self._version:
            raise Error("a tensor that the backward pass needs has been changed in place")
        return self._tensor


class _Saved:
    def __init__(self, tensor: torch.Tensor, codec: Codec) -> None:
        # In the order of its memory, which needs no copy, and comes back with the same strides.
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        dense = tensor.detach().permute(order)
        self.fetch = Fetch([to_host(dense, codec)])
        self._dtype, self._shape, self.device = tensor.dtype, dense.shape, tensor.device
        self._back = [order.index(axis) for axis in range(tensor.dim())]
        #: The steps that saved it and have not taken it.
        self.claims = 0
        self.before: weakref.ref[_Saved] | None = None
        self._out: torch.Tensor | None = None
        self._under_way: tuple[torch.Event, torch.cuda.Stream, torch.Tensor] | None = None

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


class _Offloader:
    def __init__(self, codec: Codec, least: int, ahead: int) -> None:
        self._codec, self._least, self._ahead = codec, max(least, 1), ahead
        self._last: weakref.ref[_Saved] | None = None
        self._known: weakref.WeakValueDictionary[Any, _Saved] = weakref.WeakValueDictionary()

    def pack(self, tensor: torch.Tensor) -> _Kept | _Saved:
        if not self._is_worth_it(tensor):
            return _Kept(tensor)
        # Several steps often save one tensor. The storage is held weakly, but by identity.
        storage = weakref.ref(tensor.untyped_storage())
        key = (
            storage,
            tensor._version,
            tensor.data_ptr(),
            tensor.dtype,
            tensor.shape,
            tensor.stride(),
        )
        saved = self._known.get(key)
        if saved is None:
            saved = self._known[key] = _Saved(tensor, self._codec_for(tensor))
            saved.before, self._last = self._last, weakref.ref(saved)
        saved.claims += 1
        return saved

    def unpack(self, saved: _Kept | _Saved) -> torch.Tensor:
        if isinstance(saved, _Saved):
            saved.prefetch()
            room, earlier = self._ahead, saved
            while room > 0 and earlier.before and (found := earlier.before()):
                earlier = found
                if earlier.claims > 0 and earlier.device == saved.device:
                    earlier.prefetch()
                    room -= earlier.fetch.tensor_bytes
        return saved.take()

    def _is_worth_it(self, tensor: torch.Tensor) -> bool:
        if type(tensor) is not torch.Tensor or isinstance(tensor._base, torch.nn.Parameter):
            return False
        try:
            _torch.device_of(tensor)
        except Error:
            return False
        return tensor.nbytes >= self._least and 0 not in tensor.stride()

    def _codec_for(self, tensor: torch.Tensor) -> Codec:
        source = tensor if tensor._base is None else tensor._base
        maker = "" if source.grad_fn is None else source.grad_fn.name()
        may_change = tensor.requires_grad and tensor.dtype in _torch.LOSSY_DTYPES
        is_safe = may_change and not any(word in maker for word in _DELICATE)
        is_safe = is_safe and not _is_cast_parameter(source)
        return self._codec if is_safe or not self._codec.is_lossy else _LOSSLESS


def _is_cast_parameter(tensor: torch.Tensor) -> bool:
    """As autocast makes of a weight."""
    step = tensor.grad_fn
    if step is None or step.name() != "ToCopyBackward0":
        return False
    return isinstance(getattr(step.next_functions[0][0], "variable", None), torch.nn.Parameter)
