"""The adapter for every other array: CuPy's, JAX's, and whatever else has __dlpack__."""

from typing import Any

from . import _frameworks, _native
from ._arguments import CPU
from ._native import Codec, Error, View

NAME = "dlpack"

_HOST, _CUDA, _PINNED, _MANAGED = 1, 2, 3, 13
# DLPack forbids 0, which CUDA also takes for this stream.
_DEFAULT_STREAM = 1


def device_of(array: Any) -> int:
    kind, index = map(int, array.__dlpack_device__())
    if kind in (_HOST, _PINNED):
        return CPU
    if kind in (_CUDA, _MANAGED):
        return index
    raise Error(f"the array is on DLPack device type {kind}, not the CPU or a CUDA GPU")


def current_stream(device: int) -> int:
    return 0


def is_pinned(array: Any) -> bool:
    return int(array.__dlpack_device__()[0]) == _PINNED


def view(array: Any, device: int, stream: int, may_copy: bool) -> View:
    # The producer makes `stream` wait for whatever is still writing the array.
    ordering = {} if device == CPU else {"stream": stream or _DEFAULT_STREAM}
    try:
        capsule = array.__dlpack__(max_version=(1, 1), **ordering)
    except TypeError:  # A producer from before DLPack 1.0.
        capsule = array.__dlpack__(**ordering)
    return _native.view_capsule(capsule, device)


def empty(dtype: int, shape: tuple[int, ...], device: int, pinned: bool = False) -> tuple[Any, int]:
    return _native.empty_array(dtype, shape, device)


def note_use(array: Any, stream: Any) -> None:
    """DLPack has no such call. Freeing one of our own arrays waits for the whole device."""


def move(array: Any, target: int, codec: Codec, non_blocking: bool) -> Any:
    source = device_of(array)
    if source == target and codec.is_auto:
        return array
    return _frameworks.move_view(
        view(array, source, 0, True), _frameworks.named(NAME), target, codec
    )
