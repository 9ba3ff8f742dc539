"""A request's tokens with all else that their KV depends on, and the store's prefixes for them."""

import array
import hashlib
import json
from bisect import bisect_left
from dataclasses import dataclass, replace
from typing import Any

from ..engine import Prefix

#: A worker's pipeline stage, and its tensor-parallel rank.
Place = tuple[int, int]


@dataclass(frozen=True)
class Key:
    """What a sequence is stored under, besides its tokens.

    The scheduler makes keys and sends them to the workers, because loading a model changes a
    worker's config.
    """

    model: str
    model_name: str
    layout: list[Any]
    #: How many of a stage's tensor-parallel ranks hold distinct KV.
    shards: int
    adapter: str
    tenant: str


@dataclass(frozen=True)
class Sequence:
    key: Key
    tokens: "array.array[int]"
    #: What affects the KV at a token besides its id, such as a picture's hash, as (token, text).
    marks: list[tuple[int, str]]
    #: The position of the first token.
    start: int = 0
    #: As in a Prefix.
    has_state: bool = False
    block_tokens: int = 1
    chunk_tokens: int = 0

    @property
    def end(self) -> int:
        return self.start + len(self.tokens)

    def prefix(self, place: Place) -> Prefix:
        key, (stage, rank) = self.key, place
        return Prefix(
            key.model,
            self.tokens,
            model_name=key.model_name,
            layout=json.dumps([*key.layout, stage, rank % key.shards]),
            adapter=key.adapter,
            tenant=key.tenant,
            positions=range(self.start, self.end) if self.start else (),
            media=self.marks,
            has_state=self.has_state,
            block_tokens=self.block_tokens,
            chunk_tokens=self.chunk_tokens,
        )

    def chunks(self, first: int, last: int) -> "list[Sequence]":
        """The chunks that hold the tokens from `first` up to `last`, each as a sequence of its own.

        A chunk's key has a hash of all that comes before it, so it is found without those chunks.
        """
        size, marks = self.chunk_tokens, sorted(self.marks)

        def marks_in(start: int, end: int) -> list[tuple[int, str]]:
            return marks[bisect_left(marks, (start,)) : bisect_left(marks, (end,))]

        tokens_before, marks_before = hashlib.sha256(), hashlib.sha256()
        chunks, hashed = [], 0
        for start in range(first - first % size, last if first < last else 0, size):
            tokens_before.update(memoryview(self.tokens)[hashed:start])
            marks_before.update("".join(map(json.dumps, marks_in(hashed, start))).encode())
            hashed = start
            adapter = self.key.adapter + tokens_before.hexdigest() + marks_before.hexdigest()
            chunks.append(
                replace(
                    self,
                    key=replace(self.key, adapter=adapter),
                    tokens=self.tokens[start : start + size],
                    marks=[(at - start, text) for at, text in marks_in(start, start + size)],
                    start=start,
                )
            )
        return chunks
