"""A request's tokens with all else that their KV depends on, and the store's prefixes for them."""

import functools
import hashlib
import json
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from .. import _native
from ._settings import Settings

_TOKEN_BYTES = 8


@dataclass(frozen=True)
class Key:
    """What a sequence is stored under, besides its tokens.

    The scheduler makes keys and sends them to the workers, because loading a model changes a
    worker's config.
    """

    model: str
    layout: list[Any]
    #: How many of a stage's tensor-parallel ranks hold distinct KV.
    shards: int
    adapter: str
    tenant: str


@dataclass(frozen=True)
class Sequence:
    key: Key
    #: The token ids, as int64. They fill whole blocks.
    tokens: bytes
    #: What affects the KV at a token besides its id, such as a picture's hash, as (token, text).
    marks: list[tuple[int, str]]
    #: If not 0, each chunk of this many tokens is stored as a prefix of its own. A sliding-window
    #: model needs only its last chunks, and cannot save its first again once vLLM has freed their
    #: blocks.
    part_tokens: int = 0
    #: The position of the first token.
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens) // _TOKEN_BYTES

    def parts(self, first: int, last: int) -> "list[Sequence]":
        """The sequences that are stored for the tokens from `first` up to `last`."""
        if first >= last:
            return []
        if not self.part_tokens:
            return [self]
        return self._chunks[first // self.part_tokens : -(-last // self.part_tokens)]

    def prefix(self, settings: Settings, stage: int, rank: int) -> _native.Prefix:
        key = self.key
        model = key.model, settings.name, json.dumps([*key.layout, stage, rank % key.shards])
        positions = list(range(self.start, self.end)) if self.start else []
        content = memoryview(self.tokens), positions, self.marks
        return _native.Prefix(
            *model, key.adapter, key.tenant, *content, False, settings.block_tokens
        )

    @functools.cached_property
    def _chunks(self) -> "list[Sequence]":
        """The sequence as separate chunks, each keyed with a hash of all earlier chunks."""
        size, marks = self.part_tokens, defaultdict(list)
        for token, mark in self.marks:
            marks[token // size].append((token % size, mark))
        chunks, before = [], hashlib.sha256()
        for index, start in enumerate(range(0, self.end, size)):
            tokens = self.tokens[start * _TOKEN_BYTES : (start + size) * _TOKEN_BYTES]
            key = replace(self.key, adapter=self.key.adapter + before.hexdigest())
            chunks.append(Sequence(key, tokens, marks[index], start=start))
            before.update(tokens + json.dumps(marks[index]).encode())
        return chunks
