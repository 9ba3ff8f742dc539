"""The scheduler's view of the workers' stores: how far a request can be loaded, and should be."""

import functools
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger

from ..engine import PrefillSpeed
from ._kinds import FULL
from ._messages import RELEASED, Greeting, News
from ._sequence import Sequence
from ._settings import Settings
from ._storage import Storage, round_down

_log = init_logger("vllm.widelane")
_GPU_FLOPS, _CPU_FLOPS = 200e12, 100e9


@dataclass(frozen=True)
class Question:
    #: The tokens that vLLM's own cache has, and the most that it can take as computed.
    computed: int
    limit: int
    #: A hit ends at a multiple of so many tokens, or at the limit.
    unit: int
    #: Whether to fetch even if recomputing would be quicker.
    must_fetch: bool
    #: The ranges of tokens that a hit must not end inside.
    pictures: list[range]


@dataclass(frozen=True)
class Found:
    sequence: Sequence
    storages: list[Storage]
    #: The position that the model can go on from, once the storages are loaded.
    end: int
    #: How far the full layers go, if the others lack that position. Another prompt shared those
    #: tokens, so it is worth a checkpoint.
    shared: int = 0


class Lookup:
    def __init__(self, settings: Settings) -> None:
        self.store = settings.open_store(mirrors_memory_tiers=True)
        self.workers: list[Greeting] = []
        self._stages: int = settings.config.parallel_config.pipeline_parallel_size
        self._has_one_kind = len(settings.kinds) == 1
        self._speed = _guess_speed(settings.config)

    def learn(self, news: News) -> None:
        for updates in news.tier_updates:
            self.store.apply_tier_updates(updates)
        for first, last, seconds in news.timings:
            self._speed.observe(first, last, seconds * self._stages)

    def longest(self, ways: list[tuple[Sequence, list[Storage]]], question: Question) -> Found:
        """Of the ways in which a request may be stored, finds the one that goes furthest."""
        best = Found(*ways[0], question.computed)
        try:
            best = self._longest_of(*ways[0], question)
            most = min(round_down(best.sequence.end, question.unit), question.limit)
            for way in ways[1:] if best.end < most else ():
                found = self._longest_of(*way, question)
                if found.end > best.end and (
                    self.can_extend(found) or 2 * found.end > question.limit
                ):
                    best = found
        except Exception:
            _log.exception("Widelane could not look up a request's KV")
        return best

    def can_extend(self, found: Found) -> bool:
        """Whether a request that loads this can then be saved, without coding any KV twice.

        The first release stored all kinds of layer together, which can no longer be done. So its
        lossy chunks of a hybrid model are used only while they are most of a prompt. After that,
        the prompt is computed once more, and is saved anew.
        """
        is_released = found.storages[0].number == RELEASED
        return self._has_one_kind or not (is_released and self.store.is_lossy)

    def _longest_of(self, whole: Sequence, storages: list[Storage], question: Question) -> Found:
        """A hit needs every kind of layer, so each one in turn shortens it until all agree."""
        computed, limit, unit = question.computed, question.limit, question.unit

        def last_hit(storage: Storage, end: int) -> int:
            find = functools.partial(self._find, storage.number, question)
            return round_down(storage.last_hit(find, whole, computed, end, limit), unit)

        end, others, shared = round_down(whole.end, unit), storages, 0
        if storages[0].kind.name == FULL:
            # Full layers can be loaded up to any earlier position as well.
            end, others = last_hit(storages[0], end), storages[1:]
            shared = min(end, round_down(limit, unit))
        agreed = None
        while end > computed and end != agreed:
            agreed = end
            for picture in reversed(question.pictures):
                if picture.start < min(end, limit) < picture.stop:
                    end = round_down(picture.start, unit)
            for storage in others:
                end = last_hit(storage, end) if end > computed else end
        end = max(min(end, limit), computed)
        return Found(whole, storages, end, shared if others and shared > end else 0)

    def _find(
        self, kind: int, question: Question, sequence: Sequence, most: int, must_fetch: bool
    ) -> int:
        """The token up to which every rank has the sequence, and finds it worth fetching."""
        first, last = max(question.computed - sequence.start, 0), most - sequence.start
        shards = sequence.key.shards
        places = (each.place for each in self.workers if kind in each.kinds or kind == RELEASED)
        for place in {(stage, rank % shards) for stage, rank in places}:
            if last > first:
                hit = self.store.find(sequence.prefix(place), last)
                last = hit.tokens
                if not must_fetch and not question.must_fetch:
                    last = self.store.worth_fetching(hit, first, self._speed)
        return sequence.start + round_down(last, sequence.block_tokens)


def _guess_speed(config: Any) -> PrefillSpeed:
    model = config.model_config
    layers, hidden = model.hf_text_config.num_hidden_layers, model.get_hidden_size()
    peak = _GPU_FLOPS if config.device_config.device_type == "cuda" else _CPU_FLOPS
    return PrefillSpeed(
        24 * layers * hidden**2 / peak / config.parallel_config.tensor_parallel_size, 6 * hidden
    )
