"""Parses the codecs, devices and streams that callers pass.

Parsed codecs and devices are cached, because a small transfer has only microseconds to spend.
"""

import operator
import re
import sys
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _native
from ._errors import wrong_type
from ._native import Codec, Error

if TYPE_CHECKING:
    import torch

Device: TypeAlias = "str | int | torch.device"

CPU = -1
_CURRENT_GPU = -2
_MOST_CODECS = 1024  # A caller may work out a new bound for every tensor.

_codecs: dict[tuple[str, int], Codec] = {}
_devices: dict[object, int] = {}


def parse_codec(spec: str, channel_axis: int) -> Codec:
    try:
        return _codecs[spec, channel_axis]
    except (KeyError, TypeError):
        pass
    if not isinstance(spec, str):
        raise wrong_type("codec", 'a string such as "lossless" or "fixed:4"', spec)
    axis = parse_integer("channel_axis", channel_axis, -64, 63)
    if len(_codecs) >= _MOST_CODECS:
        _codecs.clear()
    codec = _codecs[spec, axis] = Codec.parse(_in_utf8(spec), axis)
    return codec


def parse_device(device: Device) -> int:
    """Returns CPU or the index of a GPU that exists. A bare "cuda" is torch's current one, or 0."""
    # True and 0.0 compare equal to integers, so the cache would take them for device indices.
    if type(device) is not str and isinstance(device, (bool, float)):
        raise _not_a_device(device)
    try:
        index = _devices[device]
    except (KeyError, TypeError):
        index = _devices[device] = _read_device(device)
    if index != _CURRENT_GPU:
        return index
    torch = sys.modules.get("torch")
    return torch._C._cuda_getDevice() if torch and torch.cuda.is_initialized() else 0


def parse_stream(stream: Any) -> int:
    """Takes a cudaStream_t as an integer, or a stream of torch, CuPy or cuda.core."""
    if hasattr(stream, "cuda_stream"):
        stream = stream.cuda_stream
    elif hasattr(stream, "__cuda_stream__"):
        _, stream = stream.__cuda_stream__()
    elif hasattr(stream, "ptr"):
        stream = stream.ptr
    elif not isinstance(stream, int):
        raise wrong_type("stream", "a CUDA stream or its handle", stream)
    return parse_integer("stream", stream, 0, 2**64 - 1)


def parse_buffer(name: str, data: Any) -> memoryview:
    """Any buffer as contiguous bytes, without a copy if it is that already."""
    try:
        memory = memoryview(data)
    except TypeError:
        raise wrong_type(name, "bytes or another buffer", data) from None
    if not memory.c_contiguous:
        memory = memoryview(memory.tobytes())
    return memory.cast("B") if memory.nbytes else memoryview(b"")


def parse_integer(name: str, value: Any, lowest: int, highest: int) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise wrong_type(name, "an integer", value) from None
    if not lowest <= number <= highest:
        raise Error(f"{name} must be from {lowest} to {highest}, not {number}")
    return number


def parse_size(name: str, value: Any) -> int:
    """Bytes, or a text such as "2GiB"."""
    if not isinstance(value, str):
        return parse_integer(name, value, 0, 1 << 62)
    try:
        return _native.parse_bytes(_in_utf8(value))
    except Error as cause:
        raise Error(f"{name}: {cause}") from None


def parse_seconds(name: str, value: Any) -> float:
    """Seconds above 0, or a text such as "50ms"."""
    if not isinstance(value, (str, int, float)):
        raise wrong_type(name, 'seconds, or a text such as "50ms"', value)
    try:
        return _native.parse_seconds(_in_utf8(value) if isinstance(value, str) else f"{value}s")
    except Error as cause:
        raise Error(f"{name}: {cause}") from None


def _in_utf8(text: str) -> str:
    """Escapes the bytes of an environment variable that are not UTF-8, so C++ can refuse them."""
    return text.encode(errors="backslashreplace").decode()


def _read_device(device: object) -> int:
    torch = sys.modules.get("torch")
    if isinstance(device, str) or (torch and isinstance(device, torch.device)):
        name = str(device)
    elif hasattr(device, "__index__"):
        name = f"cuda:{operator.index(device)}"
    else:
        raise _not_a_device(device)
    match = re.fullmatch(r"(cpu|cuda)(?::([0-9]{1,9}))?", name.lower())
    if not match:
        raise Error(f'unknown device {name!r}: expected "cpu", "cuda" or "cuda:N"')
    kind, number = match.groups()
    if kind == "cpu":
        return CPU
    _native.require_gpu(int(number or 0))
    return int(number) if number else _CURRENT_GPU


def _not_a_device(value: object) -> Error:
    return wrong_type("device", 'a string such as "cuda:0", a torch.device or an index', value)


def as_list(values: Any) -> list[Any]:
    """The items of an array or a tensor as Python numbers, or those of any other iterable."""
    items: list[Any] = values.tolist() if hasattr(values, "tolist") else list(values)
    return items
