"""The scheduler's side: it looks prefixes up, decides how much to fetch, and orders transfers."""

import array
import itertools
import json
import secrets
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy
from vllm.logger import init_logger

from .. import _native
from .._store import Store
from ._checkpoint import digest_of, folder_of
from ._messages import News, Orders, Sequence, Transfer
from ._settings import Settings

_log = init_logger("vllm.widelane")
#: In a request's kv_transfer_params: answer only once the prompt's KV is in every tier.
AWAIT = "widelane_await"
#: In the answer's: how many tokens that was. In a request's, they are fetched whatever it costs.
STORED = "widelane_tokens"
_LEAST_TIMED_TOKENS = 256
_GPU_FLOPS, _CPU_FLOPS = 200e12, 100e9


class _Lookout(Store):
    _mirrors = True


@dataclass
class _Tracked:
    request: Any
    #: As int64, as far as they have been needed.
    tokens: bytes = b""
    #: The token up to which it can be loaded, or a thread that is finding out.
    found: "int | Future[int] | None" = None
    #: Where the load that was last offered starts.
    first: int = 0
    is_loading: bool = False
    #: If it comes back without having run, its load has failed.
    has_loaded: bool = False
    blocks: list[int] = field(default_factory=list)
    is_prefilled: bool = False
    saved: int = 0


class Scheduler:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.store = settings.open_store(_Lookout)
        settings.check_profile(self.store)
        stages = range(settings.config.parallel_config.pipeline_parallel_size)
        self._layouts = [
            settings.layout_of(*place)
            for place in itertools.product(stages, range(settings.shards))
        ]
        self._speed = _guess_speed(settings.config)
        self._pool = ThreadPoolExecutor(4)
        self._requests: dict[str, _Tracked] = {}
        self._adapters: dict[tuple[int, str], Future[str]] = {(0, ""): Future()}
        self._adapters[0, ""].set_result("")
        self._orders = Orders()
        self._epoch = ""

    def offer(self, request: Any, computed: int) -> int | None:
        """The tokens to load after `computed`, or None while that is not known."""
        tracked = self._track(request)
        usable = self._whole(request.num_tokens)
        if tracked is None or tracked.has_loaded or _must_compute(request) or usable <= computed:
            return 0
        if not self._adapter_of(request).done():
            return None
        if tracked.found is None:
            if (sequence := self._sequence_of(tracked, usable)) is None:
                return 0
            must_fetch = self._settings.policy == "fetch" or STORED in (
                request.kv_transfer_params or {}
            )
            question = sequence, computed, must_fetch
            tracked.found = (
                self._pool.submit(self._find, *question)
                if self._settings.has_pool
                else self._find(*question)
            )
        if isinstance(tracked.found, Future):
            if not tracked.found.done():
                return None
            tracked.found = tracked.found.result()
        tracked.first = computed
        # One token is left for the logits. Its block is loaded all the same.
        return max(min(tracked.found, int(request.num_tokens) - 1) - computed, 0)

    def allocated(self, request: Any, blocks: list[int], loaded: int) -> None:
        if (tracked := self._track(request)) is None:
            return
        tracked.blocks, tracked.found = list(blocks), None
        tracked.is_loading = tracked.has_loaded = loaded > 0
        size = self._settings.block_tokens
        count = -(-(tracked.first + loaded) // size)
        if loaded and (sequence := self._sequence_of(tracked, count * size)) is not None:
            self._orders.loads.append(
                Transfer(request.request_id, sequence, blocks[:count], tracked.first)
            )

    def orders_for(self, step: Any) -> Orders:
        for name in step.preempted_req_ids or ():
            if tracked := self._requests.get(name):
                self._orders.preempted.append(name)
                tracked.is_prefilled, tracked.saved = False, 0
        cached = step.scheduled_cached_reqs
        for name, more in zip(cached.req_ids, cached.new_block_ids, strict=True):
            if more and (tracked := self._requests.get(name)):
                is_resumed = name in getattr(cached, "resumed_req_ids", ())
                tracked.blocks = ([] if is_resumed else tracked.blocks) + more[0]
        total = depth = 0
        for name, count in step.num_scheduled_tokens.items():
            if tracked := self._requests.get(name):
                request = tracked.request
                total, depth = total + count, depth + count * request.num_computed_tokens
                reached = request.num_computed_tokens + count
                if not tracked.is_prefilled and reached >= request.num_prompt_tokens:
                    self._save(tracked, request.num_prompt_tokens, _is_awaited(request))
                    tracked.is_prefilled = True
        if total >= _LEAST_TIMED_TOKENS:
            self._orders.timed = depth // total, depth // total + total
        orders, self._orders = self._orders, Orders()
        return orders

    def hear(self, output: Any) -> None:
        for name in output.finished_recving or ():
            if tracked := self._requests.get(name):
                tracked.is_loading = False
        if isinstance(news := output.kv_connector_worker_meta, News):
            for each in news.of_stores:
                self.store._store.learn(each)
            stages = self._settings.config.parallel_config.pipeline_parallel_size
            for first, last, seconds in news.timings:
                self._speed.observe(first, last, seconds * stages)

    def finish(self, request: Any, blocks: list[int]) -> tuple[bool, dict[str, Any] | None]:
        """Whether its blocks must be held, and what its answer is to carry."""
        tracked = self._requests.pop(request.request_id, None)
        # vLLM itself holds the blocks of a load.
        if tracked is None or tracked.is_loading or not tracked.is_prefilled or not blocks:
            return False, None
        stored = {STORED: tracked.saved} if _is_awaited(request) else None
        tracked.blocks = blocks
        self._save(tracked, min(request.num_computed_tokens, request.num_tokens - 1))
        if tracked.saved:
            self._orders.finished.append(request.request_id)
        return tracked.saved > 0, stored

    def forget(self) -> None:
        """After the weights have changed in memory, nothing that was stored is theirs."""
        self._epoch = secrets.token_hex(16)
        for tracked in self._requests.values():
            tracked.found = None

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        self.store.close()

    def _whole(self, tokens: int) -> int:
        return tokens - tokens % self._settings.block_tokens

    def _track(self, request: Any) -> _Tracked | None:
        # Embeddings have no ids, and a streamed prompt may be cut and continued.
        if request.prompt_embeds is not None or getattr(request, "resumable", False):
            return None
        return self._requests.get(request.request_id) or self._requests.setdefault(
            request.request_id, _Tracked(request)
        )

    def _adapter_of(self, request: Any) -> "Future[str]":
        lora = request.lora_request
        key = (lora.lora_int_id, lora.lora_path) if lora else (0, "")
        if key not in self._adapters:
            self._adapters[key] = self._pool.submit(_identify_adapter, key[1])
        return self._adapters[key]

    def _sequence_of(self, tracked: _Tracked, count: int) -> Sequence | None:
        request, adapter = tracked.request, self._adapter_of(tracked.request)
        lora = request.lora_request
        if not adapter.done() or adapter.exception() or getattr(lora, "load_inplace", False):
            return None
        # A slice of such a prompt would make an object of each id, which takes most of a lookup.
        if isinstance(prompt := request.prompt_token_ids, array.array):
            ids = numpy.frombuffer(prompt, prompt.typecode)[len(tracked.tokens) // 8 : count]
            tracked.tokens += ids.astype(numpy.int64).tobytes()
        if more := request.all_token_ids[len(tracked.tokens) // 8 : count]:
            tracked.tokens += _native.packed_ids(more)
        media = [(each.mm_position.offset, each.identifier) for each in request.mm_features or ()]
        variant = json.dumps([adapter.result(), self._epoch])
        return Sequence(tracked.tokens[: 8 * count], variant, request.cache_salt or "", media)

    def _find(self, sequence: Sequence, computed: int, must_fetch: bool) -> int:
        """The least over the ranks."""
        last = len(sequence)
        with self.store._logging() as store:
            for layout in self._layouts:
                if last > computed:
                    hit = store.find(sequence.prefix(self._settings, layout), last)
                    last = (
                        hit.tokens
                        if must_fetch
                        else store.worth_fetching(hit, computed, self._speed)
                    )
        return self._whole(last)

    def _save(self, tracked: _Tracked, tokens: int, awaited: bool = False) -> None:
        tokens = self._whole(tokens)
        if (
            self._settings.saves
            and tokens > tracked.saved
            and (sequence := self._sequence_of(tracked, tokens))
        ):
            blocks = tracked.blocks[: tokens // self._settings.block_tokens]
            self._orders.saves.append(
                Transfer(tracked.request.request_id, sequence, blocks, is_awaited=awaited)
            )
            tracked.saved = tokens


def _must_compute(request: Any) -> bool:
    """As it does for the log-probabilities of its prompt."""
    parameters = request.sampling_params or request.pooling_params
    is_kept_out = getattr(request, "skip_reading_external_kv", False)
    return bool(is_kept_out or parameters.skip_reading_prefix_cache)


def _is_awaited(request: Any) -> bool:
    return bool((request.kv_transfer_params or {}).get(AWAIT))


def _identify_adapter(path: str) -> str:
    try:
        return digest_of(folder_of(path), "adapter_config.json")
    except (_native.Error, OSError) as error:
        _log.warning("Widelane leaves the requests of an adapter alone: %s", error)
        raise


def _guess_speed(config: Any) -> _native.PrefillSpeed:
    model = config.model_config
    layers, hidden = model.hf_text_config.num_hidden_layers, model.get_hidden_size()
    peak = _GPU_FLOPS if config.device_config.device_type == "cuda" else _CPU_FLOPS
    return _native.PrefillSpeed(
        24 * layers * hidden**2 / peak / config.parallel_config.tensor_parallel_size, 6 * hidden
    )
