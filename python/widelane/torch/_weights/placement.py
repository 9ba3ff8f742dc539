"""Chooses a place for each weight as it is coded, so that loading holds no more than it keeps."""

import enum
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from .budget import Budget

#: This part of the budget is left free, so that a weight can grow a little when it is rewritten.
HEADROOM = 1 / 512

# Each streamed weight costs the host time, so larger ones than this are streamed first.
_LARGE_BYTES = 32 << 20

_Tier = tuple[int, bool]
_Kind = tuple[torch.dtype, str]


class Claim(NamedTuple):
    """A weight, as far as placing it goes. Those of a lower rank have first call on the GPU."""

    rank: int
    #: Its dtype and codec.
    kind: _Kind
    raw_bytes: int
    #: Whether coding it takes more memory than is kept free, so that the GPU must still be empty.
    goes_first: bool = False

    @property
    def tier(self) -> _Tier:
        return self.rank, self.raw_bytes >= _LARGE_BYTES


class Place(enum.Enum):
    RAW = enum.auto()
    CODED = enum.auto()
    STREAMED = enum.auto()


class Placer:
    """The sizes of the weights still to come are estimated from those of the same kind so far.

    Streamed weights are spread evenly among the resident ones, by error diffusion, so that the link
    never rests. If none is streamed, weights are coded only until the rest fit raw.
    """

    def __init__(self, budget: Budget, claims: Sequence[Claim]) -> None:
        self._claims = claims
        self._room, self._ring = int(budget.room * (1 - HEADROOM)), budget.ring_bytes
        self._coming: Counter[tuple[_Tier, _Kind]] = Counter()
        for claim in claims:
            self._coming[claim.tier, claim.kind] += claim.raw_bytes
        self._raw: Counter[_Kind] = Counter()
        self._coded: Counter[_Kind] = Counter()
        self._credit: dict[_Tier, float] = {}
        self._has_streamed = self._needs_ring = False

    def order(self) -> list[int]:
        """The order in which to place the claims, as their indices."""
        claims = self._claims
        if sum(claim.raw_bytes * likely_share(claim.kind) for claim in claims) > self._room:
            return sorted(
                range(len(claims)), key=lambda i: (not claims[i].goes_first, claims[i].tier)
            )
        # The last stay raw. Small weights gain most from that, as each use has a fixed cost.
        return sorted(range(len(claims)), key=lambda i: (-claims[i].rank, -claims[i].raw_bytes))

    @property
    def coming_bytes(self) -> int:
        """How much more it will put on the GPU."""
        return max(0, min(self._coming.total(), self._room - self._needs_ring * self._ring))

    def place(self, claim: Claim, coded_bytes: int) -> Place:
        rest_fits_raw = not self._has_streamed and self._coming.total() <= self._room
        self._raw[claim.kind] += claim.raw_bytes
        self._coded[claim.kind] += coded_bytes
        self._coming[claim.tier, claim.kind] -= claim.raw_bytes
        if not (rest_fits_raw or self._stays(claim.tier, coded_bytes)):
            self._has_streamed = True
            return Place.STREAMED
        # Beside streamed weights, those that do not shrink are frames too. A different mix of plain
        # and coded tensors in each block would need a compiled graph for each.
        is_raw = rest_fits_raw or (coded_bytes >= claim.raw_bytes and not self._needs_ring)
        self._room -= claim.raw_bytes if is_raw else coded_bytes
        return Place.RAW if is_raw else Place.CODED

    def _stays(self, tier: _Tier, size: int) -> bool:
        self._needs_ring = self._has_streamed or size + self._expected() > self._room
        room: float = self._room - self._needs_ring * self._ring
        room -= self._expected(lambda other: other < tier)
        share = min(1.0, max(room, 0) / (size + self._expected(lambda other: other == tier)))
        credit = self._credit.get(tier, 0.0) + share * size
        stays = size <= room and 2 * credit >= size
        self._credit[tier] = credit - stays * size
        return stays

    def _expected(self, counts: Callable[[_Tier], bool] = lambda _: True) -> float:
        return sum(
            size * (self._coded[kind] / self._raw[kind] if self._raw[kind] else 1)
            for (tier, kind), size in self._coming.items()
            if counts(tier)
        )


def likely_share(kind: _Kind) -> float:
    """The share of real weights that is left after coding, or a little more.

    It guides the choices that come before any weight is coded. A wrong guess costs speed, and never
    breaks the budget, which is checked against the real sizes.
    """
    dtype, codec = kind
    if codec == "raw" or not dtype.is_floating_point:
        return 1
    return 0.68 if dtype == torch.bfloat16 or codec != "lossless" else 0.87
