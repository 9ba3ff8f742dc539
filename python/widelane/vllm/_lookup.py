"""The scheduler's view of the workers' stores: how far a sequence can be loaded, and should be."""

import itertools
from collections.abc import Callable
from typing import Any

from vllm.logger import init_logger

from .. import _native
from .._store import Store
from ._messages import News
from ._sequence import Sequence
from ._settings import Settings

_log = init_logger("vllm.widelane")
_GPU_FLOPS, _CPU_FLOPS = 200e12, 100e9


class LookupOnlyStore(Store):
    _mirrors = True


class Lookup:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.store = settings.open_store(LookupOnlyStore)
        self.stages: int = settings.config.parallel_config.pipeline_parallel_size
        self._speed = _guess_speed(settings.config)

    def learn(self, news: News) -> None:
        for each in news.of_stores:
            self.store._store.learn(each)
        for first, last, seconds in news.timings:
            self._speed.observe(first, last, seconds * self.stages)

    def longest(
        self,
        sequences: list[Sequence],
        computed: int,
        must_fetch: bool,
        window_start: Callable[[int], int],
    ) -> tuple[Sequence, int]:
        """Returns the sequence that can be loaded furthest, and the token up to which it can.

        `window_start` gives the first token that the model needs in order to continue from a
        position.
        """
        best, end = sequences[0], computed
        try:
            for sequence in sequences:
                if sequence.part_tokens:
                    found = self._end_of_window(sequence, computed, must_fetch, window_start)
                else:
                    found = self._end_of(sequence, computed, must_fetch)
                if found > end:
                    best, end = sequence, found
                if end == sequence.end:
                    break
        except Exception:
            _log.exception("Widelane could not look up a request's KV")
        return best, end

    def _end_of(self, sequence: Sequence, computed: int, must_fetch: bool) -> int:
        """The token up to which every rank has the sequence, and finds it worth fetching."""
        first, last = max(computed - sequence.start, 0), sequence.end - sequence.start
        with self.store._logging() as store:
            for place in itertools.product(range(self.stages), range(sequence.key.shards)):
                if last > first:
                    hit = store.find(sequence.prefix(self._settings, *place), last)
                    last = hit.tokens
                    if not must_fetch:
                        last = store.worth_fetching(hit, first, self._speed)
        return sequence.start + last - last % self._settings.block_tokens

    def _end_of_window(
        self,
        sequence: Sequence,
        computed: int,
        must_fetch: bool,
        window_start: Callable[[int], int],
    ) -> int:
        """The last position whose whole window is stored.

        A missing chunk rules out every window that contains it, so a miss costs one lookup per
        window.
        """
        end = sequence.end
        while end > computed:
            first = max(window_start(end), computed)
            # A window that lets the model skip earlier tokens saves more than its own prefill, so
            # it is always fetched.
            is_wanted = must_fetch or first > computed
            for part in sequence.parts(min(first, end - 1), end):
                if (found := self._end_of(part, computed, is_wanted)) < min(part.end, end):
                    end = found
                    break
            else:
                return end
        return computed


def _guess_speed(config: Any) -> _native.PrefillSpeed:
    model = config.model_config
    layers, hidden = model.hf_text_config.num_hidden_layers, model.get_hidden_size()
    peak = _GPU_FLOPS if config.device_config.device_type == "cuda" else _CPU_FLOPS
    return _native.PrefillSpeed(
        24 * layers * hidden**2 / peak / config.parallel_config.tensor_parallel_size, 6 * hidden
    )
