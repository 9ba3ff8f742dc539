"""The memory that transfers use: staging on a GPU, and pinned memory on the host."""

from typing import NamedTuple

from . import _native
from ._arguments import Device, parse_device, parse_size
from ._errors import raises_error

_keeps_own_allocator = False


class PinnedMemory(NamedTuple):
    """Bytes of the pinned pool. `reserved` is those in use and those kept for reuse."""

    in_use: int
    reserved: int
    limit: int


@raises_error
def pinned_memory() -> PinnedMemory:
    """The state of the pool that frames from a GPU land in."""
    return PinnedMemory(*_native.pinned_memory())


@raises_error
def reserve_pinned(size: int | str, device: Device = "cuda") -> None:
    """Grows the pinned pool now, so that `size` more of frames fit without its growing again."""
    _native.reserve_pinned(parse_size("size", size), parse_device(device))


@raises_error
def set_pinned_limit(size: int | str) -> None:
    """Caps the pinned pool, and frees what is idle above the cap."""
    _native.set_pinned_limit(parse_size("size", size))


@raises_error
def set_staging_limit(size: int | str) -> None:
    """Caps the staging that queued transfers hold on each GPU. 0 restores the default."""
    _native.set_staging_limit(parse_size("size", size))


def stage_outside_torch() -> None:
    """Takes staging from a CUDA memory pool from now on, and no longer from torch's allocator.

    That suits an engine which has promised all of torch's memory to its model and its KV cache.
    """
    global _keeps_own_allocator  # noqa: PLW0603
    _keeps_own_allocator = True
    _native.use_own_allocator()


def offer_torch_allocator() -> None:
    if not _keeps_own_allocator:
        _native.use_torch_allocator()
