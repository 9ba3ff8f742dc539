"""The scheduler's side of the connector: it tracks requests, and orders their loads and saves.

It never holds a block back from vLLM, which could then neither slide a window nor go to sleep.
Instead it tells the workers which blocks a step reuses, and they first finish the saves that read
those blocks.
"""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from . import _lockstep
from ._adapters import Adapters
from ._identity import check_profile
from ._keys import Keys
from ._kinds import FULL, RECURRENT, Kind
from ._lookup import Found, Lookup, Question
from ._messages import RELEASED, Greeting, Load, News, Orders, Progress
from ._saves import Saves
from ._sequence import Place
from ._settings import Settings
from ._states import final_states, offered_states
from ._storage import RecurrentStorage, SlidingStorage, Storage, Tables, round_down, round_up
from ._weights_watch import WeightsWatch

#: In a request's kv_transfer_params: answer only once the prompt's KV is in every tier.
AWAIT = "widelane_await"
#: In a response's kv_transfer_params: how many tokens were stored. In a request's: fetch the stored
#: KV even if recomputing would be quicker.
STORED = "widelane_tokens"
_LEAST_TIMED_TOKENS = 256


@dataclass
class _Tracked(Saves):
    found: Found | Future[Found] | None = None
    #: How many tokens vLLM's own cache had at the last offer.
    computed: int = 0
    #: Whether a load was ordered. If vLLM then offers the request again before it has run, the load
    #: has failed.
    has_loaded: bool = False


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._lookup = Lookup(settings)
        self.store = self._lookup.store
        self._keys = Keys(settings)
        if self.store.profile is not None:
            check_profile(self.store.profile, settings.config, self._keys.identity, settings.name)
        self._adapters = Adapters(settings.config)
        self._weights = WeightsWatch()
        self._pool = ThreadPoolExecutor(4)
        self._requests: dict[str, _Tracked] = {}
        #: Finished requests whose last state is still to be saved, with their computed tokens.
        self._finished: list[tuple[_Tracked, int]] = []
        self._orders = Orders()
        self._saves_sent = 0
        self._progress: dict[Place, Progress] = {}
        #: The tokens that requests have asked for, on all ranks.
        self.asked_tokens = 0

    def bind(self, cache: Any) -> None:
        """Takes vLLM's KVCacheManager, and starts to record the blocks that it allocates.

        Some of those, such as the copies of recurrent states, are in no request's table.
        """

        def get_new_blocks(*arguments: Any, **options: Any) -> Any:
            blocks = allocate(*arguments, **options)
            self._orders.reused += [block.block_id for block in blocks]
            return blocks

        self._cache, allocate = cache, cache.block_pool.get_new_blocks
        cache.block_pool.get_new_blocks = get_new_blocks

    def take_handshakes(self, greetings: list[Greeting]) -> None:
        self._keys.set_backends({name for each in greetings for name in each.backends})
        self._lookup.workers = greetings
        self._progress = {each.place: Progress() for each in greetings} | self._progress
        self._weights.take_handshakes(greetings)
        self._storages = [self._storage_of(*each) for each in enumerate(self._settings.kinds)]
        sizes = self._settings.block_sizes
        together = Kind(FULL, 0, list(range(len(sizes))), sizes)
        self._released = Storage(RELEASED, together, min(sizes), self.store.chunk_tokens)

    def offer(self, request: Any, computed: int) -> int | None:
        """How many tokens after `computed` can be loaded, or None while that is not yet known."""
        tracked = self._track(request)
        offers = [self._own_offer(tracked, computed)]
        if self._settings.is_in_lockstep:
            offers = _lockstep.gather(offers[0])
        if None in offers:
            return None
        end, shared = map(min, zip(*filter(None, offers), strict=True))
        request.shared_prefix_boundary = max(request.shared_prefix_boundary, shared)
        return int(end - computed)

    def loads_whole_blocks(self) -> bool:
        return all(self._keys.unit % size == 0 for size in self._settings.block_sizes)

    def allocated(self, request: Any, tables: Tables, loaded: int) -> None:
        tracked = self._track(request)
        found, tracked.found, tracked.has_loaded = tracked.found, None, loaded > 0
        if not loaded:
            return
        assert isinstance(found, Found)
        tokens = tracked.computed, tracked.computed + loaded
        kinds = [storage.loads(found.sequence, tables, *tokens) for storage in found.storages]
        # A shorter hit would need freed blocks or another state, or might end inside a picture.
        is_plain = len(tables) == 1 and self._settings.kinds[0].name == FULL
        may_stop_short = is_plain and not self._pictures_of(request)
        self._orders.loads.append(Load(request.request_id, kinds, may_stop_short))
        # Save under the key that was loaded from. Under another key, the lossy KV would be coded a
        # second time.
        if self.store.is_lossy:
            tracked.key = found.sequence.key if self._lookup.can_extend(found) else None
            tracked.storages = found.storages
        # What is loaded needs no save, unless a caller counts on its being in every tier.
        if tracked.storages is found.storages and not _is_awaited(request):
            tracked.saved = {each.number: round_up(tokens[1], each.unit) for each in found.storages}

    def orders_for(self, step: Any) -> Orders:
        orders = self._orders
        for name in step.preempted_req_ids or ():
            if tracked := self._requests.get(name):
                tracked.forget()
        total = depth = 0
        for name, count in step.num_scheduled_tokens.items():
            if tracked := self._requests.get(name):
                computed = tracked.request.num_computed_tokens
                total, depth = total + count, depth + count * computed
                self._save_progress(tracked, computed + count)
        if isinstance(self._storages[-1], RecurrentStorage):
            self._save_states(self._storages[-1], step)
        if total >= _LEAST_TIMED_TOKENS:
            orders.timed = depth // total, depth // total + total
        orders.is_idle = not total and all(each.has_loaded for each in self._requests.values())
        orders.check = self._weights.take_order()
        self._weights.watch_prefix_cache(self._cache.block_pool)
        self._orders = Orders()
        self._saves_sent += len(orders.saves_before) + len(orders.saves_after)
        return orders

    def take_output(self, output: Any) -> None:
        if not isinstance(news := output.kv_connector_worker_meta, News):
            return
        self._lookup.learn(news)
        self._progress |= news.progress
        self._weights.learn(self._progress.values())
        if self._weights.version != self._keys.weights_version:
            self._keys.weights_version = self._weights.version
            # A running request now has KV of both versions, so it has no key until it is offered
            # again.
            for tracked in self._requests.values():
                tracked.found = tracked.key = None

    def finish(self, request: Any, tables: Tables) -> dict[str, Any] | None:
        """Orders a finished request's last saves, and returns its response's kv_transfer_params."""
        self._weights.watch_prefix_cache(self._cache.block_pool)
        tracked = self._requests.pop(request.request_id, None)
        if tracked is None or not tracked.is_prefilled or not any(tables):
            return None
        stored = min(tracked.saved.values(), default=0)
        if self._weights.is_known and self._may_save(tracked):
            computed = min(request.num_computed_tokens, request.num_tokens - 1)
            self._orders.saves_before += tracked.take(tracked.due(computed, True), tables)
            if self._settings.kinds[-1].name == RECURRENT:
                self._finished.append((tracked, computed))
        return {STORED: stored} if _is_awaited(request) else None

    def is_saving(self) -> bool:
        is_behind = any(each.saves < self._saves_sent for each in self._progress.values())
        return is_behind or bool(self._orders.saves_before or self._finished)

    def reset(self) -> None:
        """Called when vLLM discards its KV, which may mean that the weights are changing."""
        self._orders.saves_before.clear()
        self._finished.clear()
        self._weights.doubt()

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self._adapters.close()
        self.store.close()

    def _storage_of(self, number: int, kind: Kind) -> Storage:
        if kind.name == FULL:
            return Storage(number, kind, self._keys.unit, self.store.chunk_tokens)
        if kind.name == RECURRENT:
            return RecurrentStorage(number, kind, self._keys.unit)
        # Without full layers, nothing shows where prompts part, so every window is kept.
        has_full_layers = self._settings.kinds[0].name == FULL
        interval = self._settings.config.cache_config.prefix_cache_retention_interval
        return SlidingStorage(
            number,
            kind,
            self.store.chunk_tokens,
            self._cache,
            interval if has_full_layers else None,
        )

    def _track(self, request: Any) -> _Tracked:
        if request.request_id not in self._requests:
            self._adapters.note(request.lora_request)
            self._requests[request.request_id] = _Tracked(request, self._keys)
        return self._requests[request.request_id]

    def _own_offer(self, tracked: _Tracked, computed: int) -> tuple[int, int] | None:
        """The `end` and `shared` of what this scheduler has found, once its lookup is over."""
        request = tracked.request
        # vLLM may have evicted blocks while the request waited, and the lookup did not cover those.
        if computed < tracked.computed:
            tracked.found = None
        tracked.computed = computed
        tracked.forget()
        self._weights.watch_prefix_cache(self._cache.block_pool)
        if not self._weights.ask() or not self._adapters.is_ready(request.lora_request):
            return None
        adapter = self._adapters.of(request.lora_request)
        # Embeddings have no ids, and a streamed prompt may be cut and continued.
        if adapter is None or request.prompt_embeds is not None or request.resumable:
            return computed, 0
        tracked.key, tracked.storages = self._keys.of(request, adapter), self._storages
        usable = round_down(request.num_tokens - self._keys.lookahead, self._keys.finest_unit)
        if tracked.has_loaded or _must_compute(request) or usable <= computed:
            return computed, 0
        if tracked.found is None:
            whole = tracked.sequence(tracked.key, usable)
            ways = [(whole, self._storages)]
            if released := self._keys.released(request, adapter):
                ways.append((replace(whole, key=released), [self._released]))
            self._look_up(tracked, ways)
        if isinstance(tracked.found, Future):
            if not tracked.found.done():
                return None
            tracked.found = tracked.found.result()
        assert tracked.found is not None
        return max(tracked.found.end, computed), tracked.found.shared

    def _look_up(self, tracked: _Tracked, ways: list[Any]) -> None:
        request = tracked.request
        is_asked_for = STORED in (request.kv_transfer_params or {})
        must_fetch = self._settings.policy == "fetch" or is_asked_for
        # The model must compute the last token itself, to get logits. That token's block is still
        # loaded.
        limit, pictures = request.num_tokens - 1, self._pictures_of(request)
        question = Question(tracked.computed, limit, self._keys.unit, must_fetch, pictures)
        self.asked_tokens += ways[0][0].end * len(self._lookup.workers)
        if self._settings.has_pool:
            tracked.found = self._pool.submit(self._lookup.longest, ways, question)
        else:
            tracked.found = self._lookup.longest(ways, question)

    def _pictures_of(self, request: Any) -> list[range]:
        """The positions of media whose tokens attend to each other in both directions."""
        if not self._settings.config.model_config.is_mm_prefix_lm:
            return []
        positions = (each.mm_position for each in request.mm_features)
        return [range(each.offset, each.offset + each.length) for each in positions]

    def _may_save(self, tracked: _Tracked) -> bool:
        has_adapter = self._adapters.of(tracked.request.lora_request) is not None
        return self._settings.saves and tracked.key is not None and has_adapter

    def _save_progress(self, tracked: _Tracked, reached: int) -> None:
        """Orders the saves that are due once this step has computed the tokens up to `reached`."""
        request = tracked.request
        ends_prefill = not tracked.is_prefilled and reached >= request.num_prompt_tokens
        if ends_prefill:
            tracked.is_prefilled = True
            self._orders.is_awaited |= _is_awaited(request)
        due = tracked.due(reached, ends_prefill)
        if due and self._weights.ask() and self._may_save(tracked):
            tables = self._cache.get_block_ids(request.request_id)
            self._orders.saves_after += tracked.take(due, tables)

    def _save_states(self, storage: RecurrentStorage, step: Any) -> None:
        pool, kind = self._cache.block_pool, storage.kind
        found = [(each, final_states(pool, kind, each.request, at)) for each, at in self._finished]
        self._finished.clear()
        for name, offers in step.kv_connector_block_state.boundary_state_offloads.items():
            if (tracked := self._requests.get(name)) and self._weights.ask():
                found.append((tracked, offered_states(pool, kind, tracked.request, offers)))
        for tracked, states in found:
            if self._weights.is_known and self._may_save(tracked):
                self._orders.saves_after += tracked.take_states(storage, states)


def _must_compute(request: Any) -> bool:
    """Whether the request must skip cached KV, as when it wants its prompt's log-probabilities."""
    parameters = request.sampling_params or request.pooling_params
    is_kept_out = getattr(request, "skip_reading_external_kv", False)
    return bool(is_kept_out or parameters.skip_reading_prefix_cache)


def _is_awaited(request: Any) -> bool:
    return bool((request.kv_transfer_params or {}).get(AWAIT))
