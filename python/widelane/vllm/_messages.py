"""What the scheduler and the workers tell each other."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ._sequence import Sequence


@dataclass
class Greeting(KVConnectorHandshakeMetadata):
    """What a worker says at start-up, and after a sleep."""

    #: Its attention back ends, of those that are not known to have plain pages.
    backends: set[str]
    #: Whether it can tell that its weights are unchanged.
    can_check_weights: bool


@dataclass(frozen=True)
class BlockRange:
    """The tokens of a sequence from `first` up to `last`, which are both between blocks."""

    sequence: Sequence
    #: The sequence's blocks, from its start.
    blocks: list[int]
    first: int
    last: int


@dataclass(frozen=True)
class Load(BlockRange):
    request: str
    #: Whether the request can go on from any block before a fault.
    may_stop_short: bool


@dataclass(frozen=True)
class Save(BlockRange):
    #: Whether the step ends only when every tier has what is saved.
    is_awaited: bool


@dataclass
class Orders(KVConnectorMetadata):
    loads: list[Load] = field(default_factory=list)
    #: Saves of what earlier steps computed, and of what this one computes.
    saves_before: list[Save] = field(default_factory=list)
    saves_after: list[Save] = field(default_factory=list)
    #: Blocks that vLLM has just given out, and that earlier saves may still have to read.
    reused: list[int] = field(default_factory=list)
    #: If not 0, the number of a check of the weights that the workers are to make.
    check: int = 0
    #: A range of tokens that costs as much as this step, if that is worth timing.
    timed: tuple[int, int] | None = None


@dataclass
class News(KVConnectorWorkerMetadata):
    """Every worker sends it with every step."""

    of_stores: list[bytes]
    #: Ranges of tokens, with their seconds.
    timings: list[tuple[int, int, float]]
    #: How many saves are over since the start.
    saves: int
    #: The number of the last check of the weights, and the versions that it found.
    check: int
    versions: set[str]

    def aggregate(self, other: "News") -> "News":
        return News(
            self.of_stores + other.of_stores,
            self.timings + other.timings,
            min(self.saves, other.saves),
            min(self.check, other.check),
            self.versions | other.versions,
        )
