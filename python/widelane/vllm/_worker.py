"""A worker's side: it owns the store, and queues the transfers that the scheduler orders."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

import torch
from vllm.distributed import parallel_state
from vllm.logger import init_logger

from .. import _native, _torch
from .._store import Store
from . import _collectives
from ._caller import caller_with
from ._gpu_tier import check_room
from ._messages import BlockRange, Greeting, Load, News, Orders, Save
from ._packing import other_backends
from ._pages import Pages
from ._settings import Settings
from ._weights import Weights

_log = init_logger("vllm.widelane")


class Worker:
    def __init__(self, settings: Settings, caches: dict[str, torch.Tensor]) -> None:
        self._settings = settings
        self._place = _place_of(settings.config.parallel_config)
        self._pages = Pages(settings, caches, self._place[1])
        device = self._pages.device
        self._is_on_gpu = device.type == "cuda"
        if self._is_on_gpu:
            owner = caller_with("peak_activation_memory")
            check_room(device, settings.tiers, owner.peak_activation_memory if owner else 0)
        self.store = settings.open_store(Store, device.index)
        self.store._store.take_news()
        self._warn_of_exact_layers()
        #: The saves under way, in order, each with the blocks that it reads. Here and in `_loads`,
        #: None is a transfer that could not be queued.
        self._saves: deque[tuple[set[int], _native.Transfer | None]] = deque()
        self._saves_done = 0
        self._loads: list[tuple[Load, _native.QueuedLoad | None]] = []
        self._bad_blocks: set[int] = set()
        self._weights = Weights(caller_with("get_model"))
        self._check, self._weights_version = 0, ""
        self._began: Any = None
        self._timings: list[tuple[tuple[int, int], Any, Any]] = []

    def greeting(self) -> Greeting:
        config, can_read = self._settings.config, self._weights.note_as_loaded()
        # Balancing the experts moves weights all the time, and changes no KV.
        can_check = can_read and not config.parallel_config.enable_eplb
        return Greeting(other_backends(config, self._settings.specs), can_check)

    def before_step(self, orders: Orders) -> None:
        self._start_saves(orders.saves_before)
        reused = set(orders.reused)
        needed = [i for i, (blocks, _) in enumerate(self._saves) if not blocks.isdisjoint(reused)]
        if needed:
            self._retire_saves(needed[-1] + 1)
        if orders.check:
            self._check, self._weights_version = orders.check, self._weights.version()
        self._began = self._mark() if orders.timed and self._place == (0, 0) else None

    def start_loads(self, orders: Orders) -> None:
        self._loads += [(load, self._load(load)) for load in orders.loads]

    def after_step(self, orders: Orders) -> None:
        if orders.timed and self._began is not None:
            self._timings.append((orders.timed, self._began, self._mark()))
        self._start_saves(orders.saves_after)
        if any(save.is_awaited for save in orders.saves_after):
            with _forgiving("save"):
                self.store.flush()

    def take_loaded(self) -> tuple[set[str], set[str]]:
        """The requests whose loads are over, and those among them that must start again."""
        loaded, failed = set(), set()
        under_way, self._loads = self._loads, []
        for load, transfer in under_way:
            if transfer and not transfer.done():
                self._loads.append((load, transfer))
                continue
            reached = load.first
            with _forgiving("load"):
                reached += transfer.tokens() if transfer else 0
            loaded.add(load.request)
            if load.may_stop_short:
                self._bad_blocks.update(load.blocks[reached // self._settings.block_tokens :])
            elif reached < load.last:
                failed.add(load.request)
        return loaded, failed

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def take_news(self) -> News:
        while self._saves and (not self._saves[0][1] or self._saves[0][1].done()):
            self._retire_saves(1)
        timings = []
        while self._timings and (not self._is_on_gpu or self._timings[0][2].query()):
            tokens, began, ended = self._timings.pop(0)
            seconds = began.elapsed_time(ended) / 1000 if self._is_on_gpu else ended - began
            timings.append((*tokens, seconds))
        news = self.store._store.take_news()
        return News([news], timings, self._saves_done, self._check, {self._weights_version})

    def drain(self) -> None:
        for _, transfer in self._loads:
            if transfer:
                with contextlib.suppress(Exception):  # take_loaded logs it.
                    transfer.result()
        self._retire_saves(len(self._saves))

    def close(self) -> None:
        self.store.close()

    def _start_saves(self, saves: list[Save]) -> None:
        if saves and _collectives.active:
            # A failed sum writes NaN, and KV that was computed from that must never be stored.
            if self._is_on_gpu:
                torch.cuda.current_stream(self._pages.device).synchronize()
            _collectives.check()
        for save in saves:
            blocks = set(save.blocks[save.first // self._settings.block_tokens :])
            self._saves.append((blocks, self._save(save)))

    def _retire_saves(self, count: int) -> None:
        """Waits for the oldest saves. They end in order."""
        for _ in range(count):
            if transfer := self._saves.popleft()[1]:
                with _forgiving("save"):
                    transfer.result()
            self._saves_done += 1

    def _mark(self) -> Any:
        """The moment at which the work queued so far is done."""
        if not self._is_on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._pages.device))
        return event

    def _save(self, save: Save) -> _native.Transfer | None:
        with _forgiving("save"):
            return self.store._store.save_async(*self._pages_of(save))
        return None

    def _load(self, load: Load) -> _native.QueuedLoad | None:
        with _forgiving("load"):
            return self.store._store.load_async(*self._pages_of(load))
        return None

    def _pages_of(self, wanted: BlockRange) -> tuple[_native.Pools, list[Any], int]:
        """The pools, the stored prefixes with their blocks and tokens, and the engine's stream."""
        size, parts = self._settings.block_tokens, []
        for part in wanted.sequence.parts(wanted.first, wanted.last):
            blocks = self._pages.blocks_of(wanted.blocks[part.start // size : part.end // size])
            tokens = max(wanted.first - part.start, 0), min(wanted.last, part.end) - part.start
            parts.append((part.prefix(self._settings, *self._place), blocks, tokens))
        stream = _torch.current_stream(self._pages.device.index) if self._is_on_gpu else 0
        return self._pages.pools, parts, stream

    def _warn_of_exact_layers(self) -> None:
        exact, codec = dict(self._pages.exact), self._settings.codec
        if codec.is_calibrated and self.store._profile:
            modelled = {layer for group in self.store._profile._notes["groups"] for layer in group}
            if left := sorted(set(self._pages.layers).difference(modelled, *exact.values())):
                exact["the profile leaves them out"] = left
        for reason, layers in exact.items() if codec.is_lossy else ():
            _log.warning(
                "Widelane keeps layers %s lossless, and not %s: %s", layers, codec.spec, reason
            )


@contextlib.contextmanager
def _forgiving(verb: str) -> Iterator[None]:
    """Only logs a failure, since the engine can always recompute."""
    try:
        yield
    except Exception:
        _log.exception("Widelane could not %s a request's KV", verb)


def _place_of(parallel: Any) -> tuple[int, int]:
    """This worker's pipeline stage, and its tensor-parallel rank."""
    if parallel_state.model_parallel_is_initialized():
        return (
            parallel_state.get_pp_group().rank_in_group,
            parallel_state.get_tp_group().rank_in_group,
        )
    stage, rank = divmod(parallel.rank, parallel.tensor_parallel_size)
    return stage % parallel.pipeline_parallel_size, rank
