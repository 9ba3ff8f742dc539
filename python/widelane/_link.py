"""Coding a tensor and carrying it between the host and GPUs in one call."""

import sys
from typing import Any

from . import _frameworks, _native
from ._arguments import CPU, Device, parse_codec, parse_device
from ._errors import raises_error
from ._frame import Frame


@raises_error
def encode(
    t: Any, codec: str = "lossless", device: "Device | None" = None, *, channel_axis: int = -1
) -> Frame:
    """Codes a torch tensor, numpy array or DLPack array, and returns the finished frame.

    `codec` is "lossless", "fixed:2" to "fixed:8", "bounded:ERR", "video:QP", "raw" or "auto". The
    frame lands on `device`, by default the tensor's own; from a GPU, "cpu" means pinned memory.
    Each position along `channel_axis` has statistics of its own: pass 1 for NCHW.
    """
    framework = _frameworks.of(t)
    source = framework.device_of(t)
    stream = framework.current_stream(source)
    coded = _native.encode(
        framework.view(t, source, stream, True),
        parse_codec(codec, channel_axis),
        source if device is None else parse_device(device),
        stream,
    )
    return Frame._of(coded, framework.NAME, source)


@raises_error
def decode(
    frame_or_bytes: Any, device: "Device | None" = None, framework: str | None = None
) -> Any:
    """Restores a tensor from a Frame or any buffer, or raises FormatError if that is damaged.

    `framework` is "torch", "numpy" or "dlpack". A Frame from `encode` remembers its tensor's device
    and framework; bytes go to the CPU, and to the first of those frameworks that is installed.
    """
    frame = as_frame(frame_or_bytes)
    adapter, target = destination_of(frame, device, framework)
    coded = frame._coded
    array, address = adapter.empty(coded.dtype, coded.shape, target)
    _native.decode(coded, address, target, adapter.current_stream(target))
    return array


def as_frame(frame_or_bytes: Any) -> Frame:
    return frame_or_bytes if isinstance(frame_or_bytes, Frame) else Frame(frame_or_bytes)


def destination_of(
    frame: Frame, device: "Device | None", framework: str | None
) -> tuple[_frameworks.Framework, int]:
    """The kind of array that a frame is decoded into, and its device."""
    if device is not None:
        target = parse_device(device)
    elif frame._origin == CPU or framework == "numpy":
        target = CPU
    else:
        target = frame._origin
        _native.require_gpu(target)  # The frame may have been pickled on another machine.
    if framework is None and (target == CPU or frame._framework != "numpy"):
        framework = frame._framework
    return _frameworks.choose(framework, target != CPU), target


@raises_error
def move(
    t: Any,
    device: Device,
    codec: str = "auto",
    non_blocking: bool = False,
    *,
    channel_axis: int = -1,
) -> Any:
    """Copies a tensor to `device` like torch's `.to()`, coded while it crosses the link.

    "auto" is exact, and returns `t` itself if it is there already. With `non_blocking`, a torch
    tensor's move is only queued on the current streams, and `synchronize` reports a failure.
    """
    return _frameworks.of(t).move(
        t, parse_device(device), parse_codec(codec, channel_axis), bool(non_blocking)
    )


@raises_error
def synchronize() -> None:
    """Waits for every transfer, and raises if one of this thread's non-blocking moves failed."""
    torch_adapter = sys.modules.get(f"{__package__}._torch")
    if torch_adapter:
        torch_adapter.wait_for_copies()
    _native.synchronize()
