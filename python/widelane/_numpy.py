"""The adapter for numpy, with bfloat16 and the float8 types from ml_dtypes."""

import functools
import importlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

from . import _frameworks, _native
from ._arguments import CPU
from ._native import Codec, Error, View

NAME = "numpy"


@functools.cache
def _number(dtype: np.dtype[Any]) -> int:
    try:
        return _native.parse_dtype(dtype.name)
    except Error:
        raise Error(f"unsupported dtype {dtype}: expected a number or bool type") from None


@functools.cache
def _dtype(number: int) -> np.dtype[Any]:
    name = _native.dtype_name(number)
    if name == "bool" or hasattr(np, name):
        return np.dtype(name)
    try:
        scalar: type[np.generic] = getattr(importlib.import_module("ml_dtypes"), name)
    except ImportError:
        raise Error(f'numpy has no {name}: install ml_dtypes, or pass framework="torch"') from None
    except AttributeError:
        raise Error(f'numpy and ml_dtypes have no {name}: pass framework="torch"') from None
    return np.dtype(scalar)


def device_of(array: NDArray[Any]) -> int:
    if type(array) is not np.ndarray and isinstance(array, np.ma.MaskedArray):
        raise Error("a masked array would lose its mask: pass its .data and .mask separately")
    return CPU


def current_stream(device: int) -> int:
    return 0


def is_pinned(array: NDArray[Any]) -> bool:
    return False


def view(array: NDArray[Any], device: int, stream: int, may_copy: bool) -> View:
    is_scalar = isinstance(array, np.generic)
    array = np.asarray(array)
    number, size = _number(array.dtype), array.itemsize
    if not array.dtype.isnative or any(stride % size for stride in array.strides):
        if not may_copy:
            raise Error("the array needs native byte order, and strides of whole elements")
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    address, read_only = array.__array_interface__["data"]
    strides = tuple(stride // size for stride in array.strides)
    return View(address, number, array.shape, strides, CPU, array, not (read_only or is_scalar))


def empty(
    dtype: int, shape: tuple[int, ...], device: int, pinned: bool = False
) -> tuple[NDArray[Any], int]:
    if device != CPU:
        raise Error('a numpy array cannot be on a GPU: pass framework="torch" or "dlpack"')
    array = np.empty(shape, _dtype(dtype))
    return array, array.__array_interface__["data"][0]


def note_use(array: Any, stream: Any) -> None:
    """It is never on a GPU."""


def move(array: NDArray[Any], target: int, codec: Codec, non_blocking: bool) -> Any:
    source = view(array, device_of(array), 0, True)
    if target == CPU and codec.is_auto:
        return array
    framework = _frameworks.named(NAME) if target == CPU else _frameworks.default(True)
    return _frameworks.move_view(source, framework, target, codec)
