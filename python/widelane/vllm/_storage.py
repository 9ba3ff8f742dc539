"""How each kind of layer is stored: what a hit needs of it, and what a request saves of it.

Full layers are one chain of chunks. Sliding layers are separate chunks, since a hit needs only its
last window. Recurrent layers are a state for each checkpoint.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ._kinds import Kind
from ._messages import RELEASED, Part
from ._sequence import Sequence

#: A request's block table in each of vLLM's groups.
Tables = tuple[list[int], ...]
#: Takes a sequence, the most tokens of it that are wanted, and whether to fetch them even if
#: that is slow. Returns the token up to which it should be loaded.
Find = Callable[[Sequence, int, bool], int]

_LEAST_CHUNK_TOKENS, _MOST_CHUNK_TOKENS = 16, 65536
#: A hit may end anywhere in so many of a prompt's last tokens, where a question usually starts.
_QUESTION_TOKENS = 1024
#: Before those, it may end once in so many windows.
_WINDOWS_BETWEEN_CHECKPOINTS = 8


def round_down(tokens: int, unit: int) -> int:
    return max(tokens - tokens % unit, 0)


def round_up(size: int, unit: int) -> int:
    return size + -size % unit


class Storage:
    """It stores full layers, or all layers as the first release did."""

    def __init__(self, number: int, kind: Kind, unit: int, chunk_tokens: int) -> None:
        """A hit ends at a multiple of `unit` tokens."""
        self.number, self.kind, self.unit = number, kind, unit
        self._chunk_tokens = round_up(chunk_tokens, unit)

    def last_hit(self, find: Find, whole: Sequence, computed: int, end: int, limit: int) -> int:
        """The last position up to `end` that these layers can be loaded for.

        vLLM has the tokens up to `computed`, and will go on from `limit` at the latest.
        """
        return find(self._own(whole), end, False)

    def loads(self, whole: Sequence, tables: Tables, computed: int, end: int) -> list[Part]:
        """What the model needs in order to go on from `end`."""
        sequence, last = self._own(whole), round_up(end, self.unit)
        return [Part(self.number, sequence, self._blocks(tables, 0, last), computed, last)]

    def save(self, whole: Sequence, tables: Tables) -> list[Part]:
        return [Part(self.number, self._own(whole), self._blocks(tables, 0, whole.end))]

    def _own(self, whole: Sequence) -> Sequence:
        key = whole.key
        if self.number != RELEASED:
            key = replace(key, layout=[*key.layout, self.number, self.kind.name, self.kind.window])
        return replace(whole, key=key, block_tokens=self.unit, chunk_tokens=self._chunk_tokens)

    def _blocks(self, tables: Tables, first: int, last: int) -> list[list[int]]:
        sizes = zip(self.kind.groups, self.kind.block_sizes, strict=True)
        return [tables[group][first // size : -(-last // size)] for group, size in sizes]


class SlidingStorage(Storage):
    def __init__(
        self, number: int, kind: Kind, chunk_tokens: int, cache: Any, interval: int | None
    ) -> None:
        """`cache` is vLLM's KVCacheManager, and `interval` the tokens between checkpoints.

        As in vLLM, None keeps every window, and 0 leaves the choice open.
        """
        block = kind.block_tokens
        # A chunk can be saved only if its first block is still there when its last is computed.
        fits = max(round_down(kind.window, block), _LEAST_CHUNK_TOKENS)
        super().__init__(number, kind, block, min(chunk_tokens, fits))
        self._manager = cache.coordinator.single_type_managers[kind.groups[0]]
        self._null_block: int = cache.block_pool.null_block.block_id
        if interval == 0:
            interval = _WINDOWS_BETWEEN_CHECKPOINTS * max(kind.window, chunk_tokens)
        self._interval = interval or self._chunk_tokens

    def last_hit(self, find: Find, whole: Sequence, computed: int, end: int, limit: int) -> int:
        """A missing chunk rules out every window that holds it, so a miss is a lookup a window."""
        own = self._own(whole)
        while end > computed:
            first = max(self._window_start(min(end, limit)), computed)
            # A window that lets the model skip earlier tokens saves more than its own prefill, so
            # it is always fetched.
            for chunk in own.chunks(min(first, end - 1), end):
                wanted = min(chunk.end, end)
                if (found := find(chunk, wanted, first > computed)) < wanted:
                    end = found
                    break
            else:
                return end
        return computed

    def loads(self, whole: Sequence, tables: Tables, computed: int, end: int) -> list[Part]:
        first, last = max(computed, min(self._freed_tokens(tables))), round_up(end, self.unit)
        return [
            Part(
                self.number,
                chunk,
                self._blocks(tables, chunk.start, min(chunk.end, last)),
                max(first - chunk.start, 0),
                min(last, chunk.end) - chunk.start,
            )
            for chunk in self._own(whole).chunks(first, last)
        ]

    def filled(self, tokens: int) -> int:
        """The end of the last whole chunk."""
        return round_down(tokens, self._chunk_tokens)

    def save_windows(self, whole: Sequence, tables: Tables, saved: int, request: Any) -> list[Part]:
        """The chunks after `saved` that still have their blocks, and that a checkpoint needs."""
        held = round_up(max(self._freed_tokens(tables)), self._chunk_tokens)
        first = max(held, self.filled(saved))
        return [
            Part(self.number, chunk, self._blocks(tables, chunk.start, chunk.end))
            for chunk in self._own(whole).chunks(first, whole.end)
            if chunk.end > self._window_start(self._next_checkpoint(chunk.start, request))
        ]

    def _next_checkpoint(self, position: int, request: Any) -> int:
        """Where a hit may next end. Past the question's start that is everywhere."""
        checkpoints = [
            round_up(position + 1, self._interval),
            self.filled(request.num_prompt_tokens - _QUESTION_TOKENS),
        ]
        if position < request.shared_prefix_boundary:
            checkpoints.append(self.filled(request.shared_prefix_boundary))
        return min(checkpoints)

    def _window_start(self, end: int) -> int:
        return round_down(self._manager.get_num_skipped_tokens(end), self.unit)

    def _freed_tokens(self, tables: Tables) -> list[int]:
        """For each group, the leading tokens that have slid out of the window and have no block."""
        sizes = zip(self.kind.groups, self.kind.block_sizes, strict=True)
        return [tables[group].count(self._null_block) * size for group, size in sizes]


class RecurrentStorage(Storage):
    def __init__(self, number: int, kind: Kind, unit: int) -> None:
        # The prefix has no KV by token, so its chunks can be as long as the store allows. One
        # lookup then covers every checkpoint.
        super().__init__(number, kind, unit, round_down(_MOST_CHUNK_TOKENS, unit))

    def last_hit(self, find: Find, whole: Sequence, computed: int, end: int, limit: int) -> int:
        return find(self._own(whole), min(end, limit), True)

    def loads(self, whole: Sequence, tables: Tables, computed: int, end: int) -> list[Part]:
        blocks = [table[-1:] for table in self._blocks(tables, 0, end)]
        return [Part(self.number, self._own(whole), blocks, computed, end)]

    def save_state(self, whole: Sequence, blocks: list[int]) -> list[Part]:
        """Each group's block holds its state after the sequence's last token."""
        return [Part(self.number, self._own(whole), [[block] for block in blocks])]

    def _own(self, whole: Sequence) -> Sequence:
        return replace(super()._own(whole), has_state=True)
