"""What Widelane uses of the machine: GPUs, threads and pinned memory."""

from typing import NamedTuple

from . import _native
from ._arguments import parse_integer
from ._errors import raises_error


class PinnedMemory(NamedTuple):
    """The pool of pinned host memory, in bytes."""

    in_use: int
    """Held by frames and by moves under way."""
    reserved: int
    """That, and what is kept for reuse."""
    limit: int


@raises_error
def gpu_count() -> int:
    """CUDA devices that can be used: 0 without a GPU, a driver, or CUDA in this build."""
    return _native.gpu_count()


@raises_error
def set_cpu_threads(count: int) -> int:
    """Sets how many threads the CPU codecs use, the caller's included. Returns the old number."""
    previous = _native.cpu_threads()
    _native.set_cpu_threads(parse_integer("the number of threads", count, 1, 2**31 - 1))
    return previous


@raises_error
def pinned_memory() -> PinnedMemory:
    """The state of the pool that holds host frames from a GPU, and stages moves."""
    return PinnedMemory(*_native.pinned_memory())


@raises_error
def set_pinned_limit(nbytes: int) -> None:
    """Caps the pool and frees what is idle above the cap. A call that needs more raises Error."""
    _native.set_pinned_limit(parse_integer("the limit in bytes", nbytes, 0, 2**64 - 1))
