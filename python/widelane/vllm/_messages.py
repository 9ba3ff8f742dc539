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
    """The handshake that a worker sends at start-up, and after a sleep."""

    #: The worker's attention back ends that are not known to have plain pages.
    backends: set[str]
    #: Whether the worker can tell if its weights have changed.
    can_check_weights: bool


@dataclass(frozen=True)
class BlockRange:
    """A sequence's tokens from `first` up to `last`. Both lie on block boundaries."""

    sequence: Sequence
    #: The sequence's blocks, from its start.
    blocks: list[int]
    first: int
    last: int


@dataclass(frozen=True)
class Load(BlockRange):
    request: str
    #: Whether the request can still use the blocks before a failed one.
    may_stop_short: bool


@dataclass(frozen=True)
class Save(BlockRange):
    #: Whether the step must wait until every tier has the saved KV.
    is_awaited: bool


@dataclass
class Orders(KVConnectorMetadata):
    loads: list[Load] = field(default_factory=list)
    #: Saves of KV that earlier steps computed, and of KV that this step computes.
    saves_before: list[Save] = field(default_factory=list)
    saves_after: list[Save] = field(default_factory=list)
    #: Blocks that vLLM has just reallocated, and that earlier saves may still have to read.
    reused: list[int] = field(default_factory=list)
    #: If not 0, the workers must check their weights, and report the result under this number.
    check: int = 0
    #: A range of tokens whose prefill costs as much as this step, if the step is worth timing.
    timed: tuple[int, int] | None = None


@dataclass
class News(KVConnectorWorkerMetadata):
    """What each worker reports to the scheduler after every step."""

    of_stores: list[bytes]
    #: Timed steps, as (first token, last token, seconds).
    timings: list[tuple[int, int, float]]
    #: How many saves have finished since start-up.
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
