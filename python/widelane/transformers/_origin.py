"""A record of where a cache's tokens came from, kept as an attribute of the cache."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import torch

from ._rope_deltas import Deltas
from ._witness import Witness

#: The attribute in which a cache lists the lossy codecs that it has been through.
LOSSY_MARK = "widelane_lossy"
_ORIGIN_MARK = "widelane_origin"


@dataclass
class Origin:
    """Attached to a cache by `load_prefix` or `load_cache`, and kept up to date by `generate`."""

    #: The cache's length when this record was last updated, or None if it is unknown.
    tokens: int | None
    #: The model's own shift of positions after those tokens, if it is known.
    rope_deltas: Deltas | None = None
    #: The ids that the first tokens were computed from, in every row, and their positions if those
    #: do not count up from 0.
    ids: torch.Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.int64))
    positions: torch.Tensor | None = None
    #: A digest of a dump's ids, if all its layers are recurrent and so may not count their tokens.
    ids_digest: str | None = None
    #: How many of the first tokens have been through a store's lossy codec.
    coded: int = 0
    #: Whether the cache is a hit that has not been continued yet, and so can be emptied into a
    #: miss.
    is_unused_hit: bool = False
    #: False if the model continues a cache correctly only one token at a time.
    continues_in_bulk: bool = True
    #: The model's `conditions_of` when the cache was loaded or last continued, and each
    #: `adapters_of` under which it gained tokens.
    conditions: int | None = None
    adapters: list[str] = field(default_factory=list)
    #: The model's witness under each set of conditions that added tokens, or None where none could
    #: be taken.
    witnesses: list[Witness | None] = field(default_factory=list)

    def mark(self, cache: Any) -> None:
        setattr(cache, _ORIGIN_MARK, self)


def digest_of_ids(ids: torch.Tensor) -> str:
    return hashlib.sha256(ids.long().contiguous().numpy().data).hexdigest()


def origin_of(cache: Any) -> Origin | None:
    origin: Origin | None = getattr(cache, _ORIGIN_MARK, None)
    return origin


def lossy_codecs_in(cache: Any) -> tuple[str, ...]:
    return tuple(getattr(cache, LOSSY_MARK, ()))
