"""Chooses the adapter for an array. An adapter, and its framework, is imported on first use."""

import functools
import importlib
import importlib.util
import sys
from typing import Any, Protocol

from . import _native
from ._errors import wrong_type
from ._native import Codec, Error, View


class Framework(Protocol):
    """What each of _torch, _numpy and _dlpack provides."""

    NAME: str

    def device_of(self, array: Any) -> int:
        """Also refuses the kinds of array that Widelane cannot read."""

    def current_stream(self, device: int) -> int: ...

    def is_pinned(self, array: Any) -> bool: ...

    def view(self, array: Any, device: int, stream: int, may_copy: bool) -> View:
        """Describes the array, for use on `stream`. It is copied only if no view can do that."""

    def empty(
        self, dtype: int, shape: tuple[int, ...], device: int, pinned: bool = False
    ) -> tuple[Any, int]:
        """A dense array and its address. It is `pinned` only if the framework can do that."""

    def note_use(self, array: Any, stream: Any) -> None:
        """Tells its allocator that a stream, or with None the current one, uses the array."""

    def move(self, array: Any, target: int, codec: Codec, non_blocking: bool) -> Any: ...


_by_name: dict[str, Framework] = {}
_by_type: dict[type, Framework] = {}


def named(name: str) -> Framework:
    try:
        return _by_name[name]
    except (KeyError, TypeError):
        pass
    if name not in ("torch", "numpy", "dlpack"):
        raise Error(f'unknown framework {name!r}: expected "torch", "numpy" or "dlpack"')
    try:
        framework: Framework = importlib.import_module(f"._{name}", __package__)
    except ImportError as cause:
        raise Error(f'framework "{name}" cannot be imported: {cause}') from cause
    _by_name[name] = framework
    return framework


def of(array: object, role: str = "the tensor") -> Framework:
    try:
        return _by_type[type(array)]
    except KeyError:
        pass
    # An array of a framework that nobody has imported cannot exist.
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy")
    if torch and isinstance(array, torch.Tensor):
        name = "torch"
    elif numpy and isinstance(array, (numpy.ndarray, numpy.generic)):
        name = "numpy"
    elif hasattr(type(array), "__dlpack__") and hasattr(type(array), "__dlpack_device__"):
        name = "dlpack"
    else:
        raise wrong_type(role, "a torch tensor, a numpy array or an object with __dlpack__", array)
    framework = _by_type[type(array)] = named(name)
    return framework


@functools.cache
def default(on_gpu: bool) -> Framework:
    """The first of torch, numpy and dlpack that is installed and can hold the result."""
    candidates = ("torch",) if on_gpu else ("torch", "numpy")
    return named(next((name for name in candidates if importlib.util.find_spec(name)), "dlpack"))


def choose(name: str | None, on_gpu: bool) -> Framework:
    return default(on_gpu) if name is None else named(name)


def note_write(array: Any, view: View, framework: Framework) -> None:
    """Refuses a read-only array, and lets autograd notice if it had saved a tensor's old values."""
    if not view.writable:
        raise Error("the array to decode into is read-only")
    if framework.NAME == "torch":
        sys.modules["torch"]._C._increment_version((array,))


def move_view(source: View, framework: Framework, target: int, codec: Codec) -> Any:
    """Moves into a new array. It waits, as only torch can keep a source alive for a stream."""
    dtype, shape = source.dtype, source.shape
    array, address = framework.empty(dtype, shape, target)
    out = View(address, dtype, shape, (), target, array, True)
    _native.move(source, out, codec, 0, framework.current_stream(target), False)
    return array
