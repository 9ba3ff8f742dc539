"""The scheduler's side of the connector: it tracks requests, and orders their loads and saves.

It never holds a block back from vLLM, which could then neither slide a window nor go to sleep.
Instead it tells the workers which blocks a step reuses, and they first finish the saves that read
those blocks.
"""

import array
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy

from .. import _native
from ._adapters import Adapters
from ._checkpoint import hash_of
from ._identity import check_profile
from ._keys import Keys
from ._lookup import Lookup
from ._messages import Greeting, Load, News, Orders, Save
from ._sequence import Key, Sequence
from ._settings import Settings

#: In a request's kv_transfer_params: answer only once the prompt's KV is in every tier.
AWAIT = "widelane_await"
#: In a response's kv_transfer_params: how many tokens were stored. In a request's: fetch the stored
#: KV even if recomputing would be quicker.
STORED = "widelane_tokens"
_LEAST_TIMED_TOKENS = 256


@dataclass
class _Tracked:
    request: Any
    #: The request's token ids as int64, converted only as far as they have been needed.
    tokens: bytes = b""
    #: The lookup's result, which is the sequence to load and the token up to which it can be
    #: loaded, or a future for it.
    found: "tuple[Sequence, int] | Future[tuple[Sequence, int]] | None" = None
    #: How many tokens vLLM's own cache had at the last offer.
    computed: int = 0
    #: The key to save the request under, or None if it does not use the store.
    key: Key | None = None
    #: Whether a load was ordered. If vLLM then offers the request again before it has run, the load
    #: has failed.
    has_loaded: bool = False
    is_prefilled: bool = False
    saved: int = 0


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lookup = Lookup(settings)
        self.store = self._lookup.store
        self._keys = Keys(settings)
        if self.store._profile is not None:
            check_profile(self.store._profile, settings.config, self._keys.identity, settings.name)
        self._adapters = Adapters(settings.config)
        self._pool = ThreadPoolExecutor(4)
        self._requests: dict[str, _Tracked] = {}
        self._orders = Orders()
        self._saves_sent = self._saves_done = 0
        #: Sequence numbers of the weight checks: the last one needed, the last sent and the last
        #: answered.
        self._check_due = self._check_sent = self._check_done = 0
        self._can_check_weights = self._had_cached_blocks = False
        #: The tokens that requests have asked for, on all ranks.
        self.asked_tokens = 0

    def bind(self, cache: Any) -> None:
        """Takes vLLM's KVCacheManager."""
        self._cache = cache
        self._null_block: int = cache.block_pool.null_block.block_id

    def take_handshakes(self, greetings: list[Greeting]) -> None:
        self._keys.set_backends({name for each in greetings for name in each.backends})
        # Workers repeat the handshake when they wake, and weights are usually replaced during a
        # sleep.
        self._check_due += self._can_check_weights
        self._can_check_weights = all(each.can_check_weights for each in greetings)

    def offer(self, request: Any, computed: int) -> int | None:
        """How many tokens after `computed` can be loaded, or None while that is not yet known."""
        tracked = self._track(request)
        # vLLM may have evicted blocks while the request waited, and the lookup did not cover those.
        if computed < tracked.computed:
            tracked.found = None
        tracked.computed = computed
        self._watch_prefix_cache()
        if not self._knows_weights() or not self._adapters.is_ready(request.lora_request):
            return None
        adapter = self._adapters.of(request.lora_request)
        # Embeddings have no ids, and a streamed prompt may be cut and continued.
        if adapter is None or request.prompt_embeds is not None or request.resumable:
            return 0
        tracked.key = key = self._keys.of(request, adapter)
        usable = self._whole(request.num_tokens - self._keys.lookahead)
        if tracked.has_loaded or _must_compute(request) or usable <= computed:
            return 0
        if tracked.found is None:
            keys = filter(None, (key, self._keys.released(request, adapter)))
            self._look_up(tracked, [self._sequence_of(tracked, each, usable) for each in keys])
        if isinstance(tracked.found, Future):
            if not tracked.found.done():
                return None
            tracked.found = tracked.found.result()
        assert tracked.found is not None
        # The model must compute the last token itself, to get logits. That token's block is still
        # loaded.
        end = min(tracked.found[1], int(request.num_tokens) - 1)
        return max(self._outside_pictures(request, end) - computed, 0)

    def allocated(self, request: Any, blocks: list[int], loaded: int) -> None:
        tracked, size = self._track(request), self._settings.block_tokens
        self._orders.reused += blocks[tracked.computed // size :]
        found, tracked.found, tracked.has_loaded = tracked.found, None, loaded > 0
        if not loaded:
            return
        assert isinstance(found, tuple)
        sequence, freed = found[0], self._freed_tokens(blocks)
        first, last = max(tracked.computed, freed), -(-(tracked.computed + loaded) // size) * size
        # A shorter hit would need freed blocks, or might end inside a picture.
        may_stop_short = not freed and not self._pictures_of(request)
        self._orders.loads.append(
            Load(sequence, blocks[: last // size], first, last, request.request_id, may_stop_short)
        )
        # Save under the key that was loaded from. Under another key, the lossy KV would be coded a
        # second time.
        if self._settings.codec.is_lossy:
            tracked.key = sequence.key

    def orders_for(self, step: Any) -> Orders:
        for name in step.preempted_req_ids or ():
            if tracked := self._requests.get(name):
                tracked.is_prefilled, tracked.saved = False, 0
        for more in filter(None, step.scheduled_cached_reqs.new_block_ids):
            self._orders.reused += more[0]
        total = depth = 0
        for name, count in step.num_scheduled_tokens.items():
            if tracked := self._requests.get(name):
                computed = tracked.request.num_computed_tokens
                total, depth = total + count, depth + count * computed
                self._save_progress(tracked, computed + count)
        if total >= _LEAST_TIMED_TOKENS:
            self._orders.timed = depth // total, depth // total + total
        self._watch_prefix_cache()
        if not self.is_saving():
            self._orders.reused = []
        orders, self._orders = self._orders, Orders()
        self._saves_sent += len(orders.saves_before) + len(orders.saves_after)
        return orders

    def take_output(self, output: Any) -> None:
        if not isinstance(news := output.kv_connector_worker_meta, News):
            return
        self._lookup.learn(news)
        self._saves_done = news.saves
        if news.check > self._check_done:
            self._check_done = news.check
            self._set_weights_version(hash_of(sorted(news.versions)) if any(news.versions) else "")

    def finish(self, request: Any, blocks: list[int]) -> dict[str, Any] | None:
        """Orders a finished request's last saves, and returns its response's kv_transfer_params."""
        self._watch_prefix_cache()
        tracked = self._requests.pop(request.request_id, None)
        if tracked is None or not tracked.is_prefilled or not blocks:
            return None
        stored = {STORED: tracked.saved} if _is_awaited(request) else None
        last = self._final_tokens(request, min(request.num_computed_tokens, request.num_tokens - 1))
        if last > tracked.saved and self._check_done == self._check_due:
            self._orders.saves_before += self._saves_of(tracked, last, blocks)
        return stored

    def is_saving(self) -> bool:
        return bool(self._orders.saves_before) or self._saves_done < self._saves_sent

    def reset(self) -> None:
        """Called when vLLM discards its KV, which may mean that the weights are changing."""
        self._orders.saves_before.clear()
        self._check_due += 1

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._adapters.close()
        self.store.close()

    def _whole(self, tokens: int) -> int:
        return max(tokens - tokens % self._settings.block_tokens, 0)

    def _track(self, request: Any) -> _Tracked:
        if request.request_id not in self._requests:
            self._adapters.note(request.lora_request)
            self._requests[request.request_id] = _Tracked(request)
        return self._requests[request.request_id]

    def _watch_prefix_cache(self) -> None:
        """Schedules a weight check when vLLM's prefix cache becomes empty.

        Whoever changes the weights empties that cache, but by default no connector is told.
        """
        has_blocks = len(self._cache.block_pool.cached_block_hash_to_block) > 0
        if self._had_cached_blocks and not has_blocks and self._can_check_weights:
            self._check_due += 1
        self._had_cached_blocks = has_blocks

    def _knows_weights(self) -> bool:
        """Whether the weights' version is known. If a check is due, this orders it.

        Call it only on behalf of a request, because the workers are then awake and have their
        weights.
        """
        if self._check_sent < self._check_due:
            self._orders.check = self._check_sent = self._check_due
        return self._check_done == self._check_due

    def _set_weights_version(self, version: str) -> None:
        if version != self._keys.weights_version:
            self._keys.weights_version = version
            # A running request now has KV of both versions, so it has no key until it is offered
            # again.
            for tracked in self._requests.values():
                tracked.found = tracked.key = None

    def _sequence_of(self, tracked: _Tracked, key: Key, count: int) -> Sequence:
        request, settings = tracked.request, self._settings
        # Slicing an array.array prompt would create a Python object for each id, which would take
        # most of a lookup's time.
        if isinstance(prompt := request.prompt_token_ids, array.array):
            ids = numpy.frombuffer(prompt, prompt.typecode)[len(tracked.tokens) // 8 : count]
            tracked.tokens += ids.astype(numpy.int64).tobytes()
        if more := request.all_token_ids[len(tracked.tokens) // 8 : count]:
            tracked.tokens += _native.packed_ids(more)
        part_tokens = settings.chunk_tokens if settings.window else 0
        marks = self._keys.marks_of(request, count)
        return Sequence(key, tracked.tokens[: 8 * count], marks, part_tokens)

    def _look_up(self, tracked: _Tracked, sequences: list[Sequence]) -> None:
        request, manager = tracked.request, self._cache.coordinator.single_type_managers[0]
        last = request.num_tokens - 1

        def window_start(end: int) -> int:
            return self._whole(manager.get_num_skipped_tokens(min(end, last)))

        is_asked_for = STORED in (request.kv_transfer_params or {})
        must_fetch = self._settings.policy == "fetch" or is_asked_for
        question = sequences, tracked.computed, must_fetch, window_start
        self.asked_tokens += sequences[0].end * sequences[0].key.shards * self._lookup.stages
        if self._settings.has_pool:
            tracked.found = self._pool.submit(self._lookup.longest, *question)
        else:
            tracked.found = self._lookup.longest(*question)

    def _pictures_of(self, request: Any) -> list[Any]:
        """The positions of media whose tokens attend to each other in both directions."""
        if not self._settings.config.model_config.is_mm_prefix_lm:
            return []
        return [each.mm_position for each in request.mm_features]

    def _outside_pictures(self, request: Any, end: int) -> int:
        for picture in reversed(self._pictures_of(request)):
            if picture.offset < end < picture.offset + picture.length:
                end = self._whole(picture.offset)
        return end

    def _freed_tokens(self, blocks: list[int]) -> int:
        """The leading tokens that have slid out of the window, and have no block."""
        return blocks.count(self._null_block) * self._settings.block_tokens

    def _save_progress(self, tracked: _Tracked, reached: int) -> None:
        """Orders the saves that are due once this step has computed the tokens up to `reached`."""
        request = tracked.request
        ends_prefill = not tracked.is_prefilled and reached >= request.num_prompt_tokens
        if not ends_prefill and not self._settings.window:
            return
        last = self._final_tokens(request, reached)
        if ends_prefill:
            tracked.is_prefilled = True
        else:
            # A window's chunks are saved as they fill, before their blocks slide away.
            last -= last % self._settings.chunk_tokens
        is_awaited = ends_prefill and _is_awaited(request)
        if (last > tracked.saved or is_awaited) and self._knows_weights():
            blocks = self._cache.get_block_ids(request.request_id)[0]
            self._orders.saves_after += self._saves_of(tracked, last, blocks, is_awaited)

    def _final_tokens(self, request: Any, computed: int) -> int:
        """How many computed tokens have known ids, and KV that no draft model will overwrite."""
        ahead = self._keys.lookahead
        return self._whole(min(computed - max(ahead - 1, 0), request.num_tokens - ahead))

    def _saves_of(
        self, tracked: _Tracked, last: int, blocks: list[int], is_awaited: bool = False
    ) -> list[Save]:
        """The save of the tokens up to `last`, or none if the request must not be saved."""
        settings = self._settings
        if not settings.saves or tracked.key is None:
            return []
        if self._adapters.of(tracked.request.lora_request) is None:
            return []
        first = self._freed_tokens(blocks)
        if settings.window:
            size = settings.chunk_tokens
            first = max(first + -first % size, tracked.saved - tracked.saved % size)
        elif first:
            return []
        tracked.saved = last
        sequence = self._sequence_of(tracked, tracked.key, last)
        return [Save(sequence, blocks[: last // settings.block_tokens], first, last, is_awaited)]


def _must_compute(request: Any) -> bool:
    """Whether the request must skip cached KV, as when it wants its prompt's log-probabilities."""
    parameters = request.sampling_params or request.pooling_params
    is_kept_out = getattr(request, "skip_reading_external_kv", False)
    return bool(is_kept_out or parameters.skip_reading_prefix_cache)


def _is_awaited(request: Any) -> bool:
    return bool((request.kv_transfer_params or {}).get(AWAIT))
