"""Divides a GPU budget among weights and buffers."""

from dataclasses import dataclass

import torch

from ... import _native
from ..._native import Error
from .frames import aligned

# The ring holds a segment that is being decoded, one that is crossing, and a gap where it wraps.
_LEAST_RING_SEGMENTS = 3
# A larger ring keeps the link busy while resident weights are in use. This is 10 ms of PCIe 5.
_AMPLE_RING_BYTES = 512 << 20
_LEAST_FOR_ACTIVATIONS = 2 << 30


@dataclass(frozen=True)
class Demand:
    """What a model asks of a budget, in bytes."""

    #: The tensors that will not be coded.
    plain: int
    #: The raw size of those that may be.
    large: int
    #: The most GPU memory that one use of a coded weight takes.
    working: int
    #: The most that crosses the link in one copy.
    segment: int

    @property
    def least(self) -> int:
        """The smallest budget that meets it."""
        return self.plain + min(self.large, self.working + _LEAST_RING_SEGMENTS * self.segment)


@dataclass(frozen=True)
class Budget:
    total: int
    #: For weights that are decoded, and the decoder's own memory.
    working_bytes: int
    ring_bytes: int
    #: What is left for coded weights and the ring.
    room: int

    @classmethod
    def divide(cls, total: int, demand: Demand) -> "Budget":
        least = demand.least
        if total < least:
            size = f"{-(-least >> 20)} MiB" if least >> 24 else f"{-(-least >> 10)} KiB"
            raise Error(
                f"a gpu_budget of {_native.format_bytes(total)} is too small: this model needs at "
                f"least {size} on the GPU, for its small tensors, its largest weight and a buffer"
            )
        room = total - demand.plain - demand.working
        ample = aligned(min(_AMPLE_RING_BYTES, room // 16))
        return cls(total, demand.working, max(_LEAST_RING_SEGMENTS * demand.segment, ample), room)


def usable_bytes(device: torch.device) -> int:
    """What torch can still allocate on the GPU."""
    free, _ = torch.cuda.mem_get_info(device)
    reachable = min(free + torch.cuda.memory_reserved(device), _allowed_bytes(device))
    return max(0, reachable - torch.cuda.memory_allocated(device))


def _allowed_bytes(device: torch.device) -> int:
    _, total = torch.cuda.mem_get_info(device)
    return int(total * torch.cuda.get_per_process_memory_fraction(device))


def default_budget(device: torch.device, held: int) -> int:
    """What is free, with the `held` bytes that the model has there, less room for activations."""
    usable = usable_bytes(device) + held
    return usable - min(max(_allowed_bytes(device) // 5, _LEAST_FOR_ACTIVATIONS), usable // 2)
