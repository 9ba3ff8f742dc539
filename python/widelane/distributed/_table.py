"""Which way each operation takes at each size: NCCL, or one of ours. All ranks have one table."""

import itertools
import os
from dataclasses import dataclass

from .. import _native
from .._arguments import parse_codec, parse_size
from .._native import CollectivePath, Error
from .._wire import MOVES, SUMS, Wire
from ._communicator import Route

VARIABLE = "WIDELANE_COLLECTIVES_TABLE"
NCCL = "nccl"
#: Leaves the choice among our ways to the communicator's own thresholds.
OURS = "widelane"
_WAYS = (NCCL, OURS, "direct", "raw", "coded")
_OPERATIONS = (*SUMS, *MOVES)
_RAW, _LOSSLESS = parse_codec("raw", -1), parse_codec("lossless", -1)


@dataclass(frozen=True)
class Row:
    """`ways[i]` is for tensors of up to `limits[i]` bytes, and the last way for all larger ones."""

    ways: tuple[str, ...]
    limits: tuple[int, ...] = ()

    @staticmethod
    def parse(text: str) -> "Row":
        words = [word.strip() for word in text.split(",")]
        ways = tuple(word.lower() for word in words[::2])
        limits = tuple(parse_size("a size", word) for word in words[1::2])
        for way in set(ways) - set(_WAYS):
            raise Error(f"{way!r} is not one of {', '.join(_WAYS)}")
        if len(ways) != len(limits) + 1 or list(limits) != sorted(set(limits)):
            raise Error(
                f"{text!r} is not ways with rising sizes between them, as in raw,2MiB,coded"
            )
        return Row(ways, limits)

    @staticmethod
    def of_winners(winners: dict[int, str]) -> "Row":
        """From the fastest way at each of some rising sizes.

        The sizes between two of them stay with NCCL unless we have won at both.
        """
        ways, limits = [next(iter(winners.values()))], []
        for (lower, before), (upper, after) in itertools.pairwise(winners.items()):
            if after == before:
                continue
            if after == NCCL:
                limits.append(lower)
            elif before == NCCL:
                limits.append(upper - 1)
            else:
                limits.append(round((lower * upper) ** 0.5))
            ways.append(after)
        return Row(tuple(ways), tuple(limits))

    def way_for(self, nbytes: int) -> str:
        return self.ways[sum(nbytes > limit for limit in self.limits)]

    def __str__(self) -> str:
        sizes = [f"{n >> 10}KiB" if n % 1024 == 0 else f"{n}B" for n in self.limits]
        return ",".join(itertools.chain(*zip(self.ways, sizes, strict=False), self.ways[-1:]))


class Table:
    """Its text is a value for the variable, such as "all_reduce=direct,256KiB,coded/nccl".

    A row without a name is for all other operations. Without such a row, those go by NCCL.
    """

    def __init__(self, rows: dict[str, Row], rest: Row | None = None) -> None:
        self.rows, self._rest = rows, rest or Row((NCCL,))

    @staticmethod
    def parse(text: str) -> "Table":
        rows: dict[str, Row] = {}
        for part in text.split("/"):
            name, _, row = part.rpartition("=")
            name = name.strip().lower()
            if name not in ("", *_OPERATIONS):
                raise Error(f"{name!r} is not one of {', '.join(_OPERATIONS)}")
            if name in rows:
                raise Error(f"there are two rows for {name or 'all other operations'}")
            rows[name] = Row.parse(row)
        rest = rows.pop("", None)
        return Table(rows, rest)

    @property
    def is_all_nccl(self) -> bool:
        return all(row.ways == (NCCL,) for row in (self._rest, *self.rows.values()))

    def row_for(self, operation: str) -> Row:
        return self.rows.get(operation, self._rest)

    def way_for(self, operation: str, nbytes: int) -> str:
        return self.row_for(operation).way_for(nbytes)

    def __str__(self) -> str:
        return "/".join([*(f"{name}={row}" for name, row in self.rows.items()), str(self._rest)])


@dataclass(frozen=True)
class Setting:
    """What the variable says: a table, "measure" even where ranks share a card, or nothing."""

    table: Table | None = None
    always_measures: bool = False

    @staticmethod
    def from_variable() -> "Setting":
        text = os.environ.get(VARIABLE, "").strip()
        if text.lower() in ("", "measure"):
            return Setting(always_measures=bool(text))
        try:
            return Setting(Table.parse(text))
        except Error as cause:
            raise Error(f"{VARIABLE}: {cause}") from None

    def __str__(self) -> str:
        return "measure" if self.always_measures else str(self.table or "")


def route_for(way: str, wire: Wire, operation: str, nbytes: int) -> Route:
    """How one of our ways carries a tensor. Only a large one can lose anything."""
    if way in ("direct", "raw"):
        return Route(_RAW, CollectivePath.DIRECT if way == "direct" else CollectivePath.PIECES)
    if wire.may_lose(operation) and nbytes >= _native.LEAST_CODED_COLLECTIVE_BYTES:
        # On this path the communicator also spares a tensor with too few rows for the codec.
        return Route(wire.codec, CollectivePath.BY_SIZE)
    codec = _LOSSLESS if wire.codec.is_lossy else wire.codec
    return Route(codec, CollectivePath.BY_SIZE if way == OURS else CollectivePath.PIECES)
