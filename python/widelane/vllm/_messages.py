"""What the scheduler and the workers tell each other."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from ._sequence import Place, Sequence

#: In place of a kind's number: all layers together, as the first release stored them.
RELEASED = -1


@dataclass
class Greeting(KVConnectorHandshakeMetadata):
    """The handshake that a worker sends at start-up, and after a sleep."""

    place: Place
    #: The numbers of the kinds of layer that it has. A pipeline stage may lack some.
    kinds: set[int]
    #: The worker's attention back ends that are not known to have plain pages.
    backends: set[str]
    #: Whether the worker can tell if its weights have changed.
    can_check_weights: bool


@dataclass(frozen=True)
class Part:
    """One stored prefix of one kind of layer, and where its KV lies in vLLM's cache."""

    #: The kind's number in the settings, or RELEASED.
    kind: int
    sequence: Sequence
    #: For each of the kind's groups, the sequence's blocks, or the one block that holds its state.
    blocks: list[list[int]]
    #: The tokens to load, counted from the sequence's start.
    first: int = 0
    last: int = 0


@dataclass(frozen=True)
class Load:
    request: str
    #: The parts of each kind. The kinds load side by side, and only the first counts in metrics.
    kinds: list[list[Part]]
    #: Whether the request can still use the blocks before a failed one. It then has only one part.
    may_stop_short: bool


@dataclass
class Orders(KVConnectorMetadata):
    loads: list[Load] = field(default_factory=list)
    #: Saves of KV that earlier steps computed, and of KV that this step computes.
    saves_before: list[list[Part]] = field(default_factory=list)
    saves_after: list[list[Part]] = field(default_factory=list)
    #: Whether the step must wait until every tier has the saved KV.
    is_awaited: bool = False
    #: Whether every request waits for a load, so that the workers have nothing else to do.
    is_idle: bool = False
    #: Blocks that vLLM has just reallocated, and that earlier saves may still have to read.
    reused: list[int] = field(default_factory=list)
    #: If not 0, the workers must check their weights, and report the result under this number.
    check: int = 0
    #: A range of tokens whose prefill costs as much as this step, if the step is worth timing.
    timed: tuple[int, int] | None = None


@dataclass(frozen=True)
class Progress:
    #: How many saves a worker has finished since start-up.
    saves: int = 0
    #: The number of its last check of the weights, and the version that it found.
    check: int = 0
    version: str = ""


@dataclass
class News(KVConnectorWorkerMetadata):
    """What each worker reports to the scheduler after a step."""

    tier_updates: list[bytes]
    #: Timed steps, as (first token, last token, seconds).
    timings: list[tuple[int, int, float]]
    progress: dict[Place, Progress]

    def aggregate(self, other: "News") -> "News":
        """`other` is another worker's news, or the same worker's later news."""
        return News(
            self.tier_updates + other.tier_updates,
            self.timings + other.timings,
            self.progress | other.progress,
        )
