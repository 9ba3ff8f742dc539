"""Divides a GPU budget, and chooses which weights stay on the GPU as they are coded."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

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
class Budget:
    total: int
    #: For weights that are decoded, and the decoder's own memory.
    working_bytes: int
    ring_bytes: int
    #: What is left for coded weights and the ring.
    room: int

    @classmethod
    def divide(cls, total: int, plain: int, large: int, working: int, segment: int) -> "Budget":
        """`plain` and `large` are the raw bytes of the tensors that cannot and can be coded."""
        least_ring = _LEAST_RING_SEGMENTS * segment
        least = plain + min(large, working + least_ring)
        if total < least:
            size = f"{-(-least >> 20)} MiB" if least >> 24 else f"{-(-least >> 10)} KiB"
            raise Error(
                f"a gpu_budget of {_native.format_bytes(total)} is too small: this model needs at "
                f"least {size} on the GPU, for its small tensors, its largest weight and a buffer"
            )
        room = total - plain - working
        ample = aligned(min(_AMPLE_RING_BYTES, room // 16))
        return cls(total, working, max(least_ring, ample), room)


def default_budget(device: torch.device, held: int) -> int:
    """What is free, with the `held` bytes that the model has there, less room for activations."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    usable = min(free + torch.cuda.memory_reserved(device), allowed)
    usable += held - torch.cuda.memory_allocated(device)
    return max(0, usable - min(max(allowed // 5, _LEAST_FOR_ACTIVATIONS), usable // 2))


class Claim(NamedTuple):
    """A weight, as far as placing it goes. Those of a lower rank have first call on the GPU."""

    rank: int
    kind: tuple[torch.dtype, str]
    raw_bytes: int


class Placer:
    """Places each weight as it is coded, so that loading never holds more than it will keep.

    The sizes of those still to come are estimated from those of the same kind so far. Streamed
    weights are spread evenly among the resident ones, by error diffusion, so the link never rests.
    """

    def __init__(self, budget: Budget, claims: Sequence[Claim]) -> None:
        self._room, self._ring = budget.room, budget.ring_bytes
        self._coming: Counter[tuple[int, tuple[torch.dtype, str]]] = Counter()
        for claim in claims:
            self._coming[claim.rank, claim.kind] += claim.raw_bytes
        self._raw: Counter[tuple[torch.dtype, str]] = Counter()
        self._coded: Counter[tuple[torch.dtype, str]] = Counter()
        self._credit: dict[int, float] = {}
        self._has_streamed = False

    def is_streamed(self, claim: Claim, coded_bytes: int) -> bool:
        """Call it for each claim, in the order of their ranks."""
        self._raw[claim.kind] += claim.raw_bytes
        self._coded[claim.kind] += coded_bytes
        self._coming[claim.rank, claim.kind] -= claim.raw_bytes
        all_fit = not self._has_streamed and coded_bytes + self._expected() <= self._room
        room = self._room if all_fit else self._room - self._ring
        share = min(1.0, max(room, 0) / (coded_bytes + self._expected(claim.rank)))
        credit = self._credit.get(claim.rank, 0.0) + share * coded_bytes
        stays = coded_bytes <= room and 2 * credit >= coded_bytes
        self._credit[claim.rank] = credit - stays * coded_bytes
        self._room -= stays * coded_bytes
        self._has_streamed |= not stays
        return not stays

    def _expected(self, only_rank: int | None = None) -> float:
        return sum(
            size * (self._coded[kind] / self._raw[kind] if self._raw[kind] else 1)
            for (rank, kind), size in self._coming.items()
            if only_rank in (None, rank)
        )
