"""Decides what a request saves, and when."""

import array
from dataclasses import dataclass, field
from typing import Any

import numpy

from ._keys import Keys
from ._messages import Part
from ._sequence import Key, Sequence
from ._storage import RecurrentStorage, SlidingStorage, Storage, Tables, round_down


@dataclass
class Saves:
    """What one request has saved so far."""

    request: Any
    keys: Keys
    #: The key and the storages to save under. Without a key, the request does not use the store.
    key: Key | None = None
    storages: list[Storage] = field(default_factory=list)
    is_prefilled: bool = False
    #: The token up to which each storage has been saved, by the storage's number.
    saved: dict[int, int] = field(default_factory=dict)
    #: The request's token ids, converted only as far as they have been needed.
    _tokens: "array.array[int]" = field(default_factory=lambda: array.array("q"))

    def sequence(self, key: Key, count: int) -> Sequence:
        """The request's first `count` tokens."""
        request, tokens = self.request, self._tokens
        # Slicing all_token_ids would create a Python object for each id, which would take most of a
        # lookup's time.
        if isinstance(prompt := request.prompt_token_ids, array.array):
            ids = numpy.frombuffer(prompt, prompt.typecode)[len(tokens) : count]
            tokens.frombytes(ids.astype(numpy.int64).tobytes())
        tokens.extend(request.all_token_ids[len(tokens) : count])
        return Sequence(key, tokens[:count], self.keys.marks_of(request, count))

    def forget(self) -> None:
        """After a preemption or a failed load, the request is computed and saved again."""
        self.is_prefilled = False
        self.saved.clear()

    def due(self, computed: int, is_complete: bool) -> list[tuple[Storage, int]]:
        """The storages that have new tokens to save, and the token up to which.

        A prompt, or an answer, is saved once it `is_complete`. Before that, only sliding layers
        are, as their chunks fill and before their blocks slide away.
        """
        due, final = [], self._final_tokens(computed)
        for storage in self.storages:
            if is_complete and not isinstance(storage, RecurrentStorage):
                last = round_down(final, storage.unit)
            elif isinstance(storage, SlidingStorage):
                last = storage.filled(final)
            else:
                continue
            if last > self.saved.get(storage.number, 0):
                due.append((storage, last))
        return due

    def take(self, due: list[tuple[Storage, int]], tables: Tables) -> list[list[Part]]:
        """The saves that are due. Sliding layers go first, since their blocks are reused first."""
        saves = []
        for storage, last in reversed(due):
            assert self.key is not None
            whole, saved = self.sequence(self.key, last), self.saved.get(storage.number, 0)
            if isinstance(storage, SlidingStorage):
                saves.append(storage.save_windows(whole, tables, saved, self.request))
            else:
                saves.append(storage.save(whole, tables))
            self.saved[storage.number] = last
        return [parts for parts in saves if parts]

    def take_states(
        self, storage: RecurrentStorage, states: dict[int, list[int]]
    ) -> list[list[Part]]:
        """The saves of states, which are given as the blocks for each position."""
        assert self.key is not None
        loaded, most = self.saved.get(storage.number), self.request.num_tokens - self.keys.lookahead
        return [
            storage.save_state(self.sequence(self.key, position), blocks)
            for position, blocks in states.items()
            if position % storage.unit == 0 and position != loaded and position <= most
        ]

    def _final_tokens(self, computed: int) -> int:
        """How many computed tokens have known ids, and KV that no draft model will overwrite."""
        ahead = self.keys.lookahead
        return int(min(computed - max(ahead - 1, 0), self.request.num_tokens - ahead))
