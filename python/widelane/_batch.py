"""Coding many tensors at once in the caller's memory.

On a GPU, encode_into and decode_into only queue kernels, so a CUDA graph can capture them.
"""

import math
import sys
from collections.abc import Sequence
from typing import Any

from . import _frameworks, _native
from ._arguments import CPU, parse_codec, parse_stream
from ._errors import raises_error, wrong_type
from ._native import Error, View

_UINT8, _INT32, _INT64 = map(_native.parse_dtype, ("uint8", "int32", "int64"))


class _Batch:
    """Views the arguments of one call, which share the device and stream of its first tensor."""

    def __init__(self, tensors: Sequence[Any], stream: Any, writes_tensors: bool) -> None:
        _require_list("tensors", tensors)
        self.device: int | None = None
        self.stream = 0
        if tensors:
            framework = _frameworks.of(tensors[0], "tensors[0]")
            self.device = framework.device_of(tensors[0])
            self.stream = framework.current_stream(self.device)
        if stream is not None:
            self.stream = parse_stream(stream)
        self.tensors = [
            self._view(f"tensors[{i}]", tensor, writes_tensors, may_be_pinned=False)
            for i, tensor in enumerate(tensors)
        ]

    def frames(self, frames: Sequence[Any], written: bool) -> list[View]:
        _require_list("frames", frames)
        if len(frames) != len(self.tensors):
            raise Error(f"there are {len(self.tensors)} tensors but {len(frames)} frames")
        return [self._buffer(f"frames[{i}]", f, _UINT8, written) for i, f in enumerate(frames)]

    def results(self, role: str, array: Any, dtype: int) -> View:
        view = self._buffer(role, array, dtype, True)
        length = math.prod(view.shape)
        if length < len(self.tensors):
            raise Error(f"{role} has {length} elements, too few for {len(self.tensors)} tensors")
        return view

    def workspace(self, array: Any) -> View:
        return self._buffer("workspace", array, _UINT8, True)

    def _buffer(self, role: str, array: Any, dtype: int, written: bool) -> View:
        view = self._view(role, array, written, may_be_pinned=True)
        _require_dense(role, view, dtype)
        return view

    def _view(self, role: str, array: Any, written: bool, may_be_pinned: bool) -> View:
        framework = _frameworks.of(array, role)
        try:
            device = framework.device_of(array)
            view = framework.view(array, device, self.stream, False)
        except Error as cause:
            raise Error(f"{role}: {cause}") from None
        if (
            self.device is not None
            and device != self.device
            and not (may_be_pinned and device == CPU and framework.is_pinned(array))
        ):
            here, there = _native.device_name(device), _native.device_name(self.device)
            or_pinned = " or in pinned memory" if may_be_pinned and self.device != CPU else ""
            raise Error(f"{role} is on {here}, but must be on {there}{or_pinned}")
        if written and not view.writable:
            raise Error(f"{role} is read-only")
        return view


def _is_being_compiled(stream: Any) -> bool:
    """Whether torch.compile is tracing this call. A call with a stream stays out of the graph."""
    return (
        stream is None
        and "torch" in sys.modules
        and sys.modules["torch"].compiler.is_dynamo_compiling()
    )


def _require_list(role: str, value: object) -> None:
    if not isinstance(value, (list, tuple)):
        raise wrong_type(role, "a list or tuple of arrays", value)


def _require_dense(role: str, view: View, dtype: int) -> None:
    if view.dtype != dtype:
        expected, found = _native.dtype_name(dtype), _native.dtype_name(view.dtype)
        raise Error(f"{role} must be {expected}, not {found}")
    if not view.dense:
        raise Error(f"{role} must be contiguous")


@raises_error
def max_frame_bytes(t: Any, codec: str = "lossless", *, channel_axis: int = -1) -> int:
    """The most bytes that a frame of this dtype and shape takes; exact for raw and fixed."""
    framework = _frameworks.of(t)
    device = framework.device_of(t)
    view = framework.view(t, device, framework.current_stream(device), True)
    return _native.max_frame_bytes(view, parse_codec(codec, channel_axis))


@raises_error
def workspace_bytes(
    tensors: Sequence[Any], codec: str = "lossless", *, channel_axis: int = -1
) -> int:
    """Workspace for encode_into or decode_into. It depends on strides and alignment too."""
    batch = _Batch(tensors, None, writes_tensors=False)
    return _native.workspace_bytes(batch.tensors, parse_codec(codec, channel_axis))


@raises_error
def encode_into(
    tensors: Sequence[Any],
    frames: Sequence[Any],
    sizes: Any,
    workspace: Any,
    codec: str = "lossless",
    *,
    stream: Any = None,
    channel_axis: int = -1,
) -> None:
    """Codes tensors[i] into frames[i] (uint8), and leaves its length in sizes[i] (int64).

    Each frame holds `max_frame_bytes`, and `workspace` (uint8) holds `workspace_bytes`. All are on
    the tensors' device or pinned. `stream` is by default torch's current one.
    """
    if _is_being_compiled(stream):
        from ._torch_operators import encode_into as operator

        operator(list(tensors), list(frames), sizes, workspace, codec, channel_axis)
        return
    batch = _Batch(tensors, stream, writes_tensors=False)
    _native.encode_into(
        batch.tensors,
        batch.frames(frames, written=True),
        batch.results("sizes", sizes, _INT64),
        batch.workspace(workspace),
        parse_codec(codec, channel_axis),
        batch.stream,
    )


@raises_error
def decode_into(
    frames: Sequence[Any],
    tensors: Sequence[Any],
    statuses: Any,
    workspace: Any,
    codec: str = "lossless",
    *,
    stream: Any = None,
    channel_axis: int = -1,
) -> None:
    """Restores tensors[i] from the frame that starts frames[i], which `codec` wrote.

    What cannot be restored becomes NaN (or zero) and sets statuses[i] (int32). Success writes
    nothing there: start from zeros, and call `check` whenever it suits.
    """
    if _is_being_compiled(stream):
        from ._torch_operators import decode_into as operator

        operator(list(frames), list(tensors), statuses, workspace, codec, channel_axis)
        return
    batch = _Batch(tensors, stream, writes_tensors=True)
    _native.decode_into(
        batch.frames(frames, written=False),
        batch.tensors,
        batch.results("statuses", statuses, _INT32),
        batch.workspace(workspace),
        parse_codec(codec, channel_axis),
        batch.stream,
    )


@raises_error
def check(statuses: Any) -> None:
    """Raises FormatError for the first failure that decode_into left in `statuses`.

    If they are on a GPU, this waits for the current stream.
    """
    framework = _frameworks.of(statuses, "statuses")
    device = framework.device_of(statuses)
    stream = framework.current_stream(device)
    view = framework.view(statuses, device, stream, False)
    _require_dense("statuses", view, _INT32)
    _native.check(view, stream)
