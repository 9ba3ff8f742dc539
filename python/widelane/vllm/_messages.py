"""What the scheduler and the workers tell each other with each step."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from .. import _native
from ._settings import Settings


@dataclass(frozen=True)
class Sequence:
    #: Whole blocks, as int64.
    tokens: bytes
    adapter: str
    tenant: str
    media: list[tuple[int, str]]

    def __len__(self) -> int:
        return len(self.tokens) // 8

    def prefix(self, settings: Settings, layout: str) -> _native.Prefix:
        model = settings.identity, settings.name, layout
        tokens = memoryview(self.tokens)
        return _native.Prefix(
            *model, self.adapter, self.tenant, tokens, [], self.media, False, settings.block_tokens
        )


@dataclass(frozen=True)
class Transfer:
    request: str
    sequence: Sequence
    blocks: list[int]
    #: Where a load starts.
    first: int = 0
    #: Whether the step ends only when every tier has what is saved.
    is_awaited: bool = False


@dataclass
class Orders(KVConnectorMetadata):
    loads: list[Transfer] = field(default_factory=list)
    saves: list[Transfer] = field(default_factory=list)
    #: Requests whose blocks go to others in this step.
    preempted: list[str] = field(default_factory=list)
    #: Finished requests whose blocks are held until their saves are over.
    finished: list[str] = field(default_factory=list)
    #: A range of tokens that costs as much as this step, if that is worth timing.
    timed: tuple[int, int] | None = None


@dataclass
class News(KVConnectorWorkerMetadata):
    of_stores: list[bytes]
    #: Ranges of tokens, with their seconds.
    timings: list[tuple[int, int, float]]

    def aggregate(self, other: "News") -> "News":
        return News(self.of_stores + other.of_stores, self.timings + other.timings)
