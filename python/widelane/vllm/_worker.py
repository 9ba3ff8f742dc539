"""A worker's side: it owns the store, and queues the transfers that the scheduler orders."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed import parallel_state
from vllm.logger import init_logger

from ..engine import Queued
from . import _collectives, _lockstep, _memory
from ._caller import caller_with
from ._gpu_tier import check_room
from ._messages import Greeting, Load, News, Orders, Part, Progress
from ._packing import other_backends
from ._pages import Pages, is_float8
from ._sequence import Place
from ._settings import Settings
from ._weights import Weights

_log = init_logger("vllm.widelane")
#: How long a step with nothing else to do waits for its loads.
_IDLE_SECONDS = 0.005


@dataclass
class _Loading:
    load: Load
    #: A transfer for each kind of layer, with the tokens that it should write. None is one that
    #: could not be queued.
    transfers: list[tuple[Queued[int] | None, int]]

    def is_done(self) -> bool:
        return all(not transfer or transfer.done() for transfer, _ in self.transfers)

    def missing_tokens(self) -> int:
        """Waits for the transfers."""
        missing = 0
        for transfer, wanted in self.transfers:
            missing += wanted
            with _forgiving("load"):
                missing -= transfer.result() if transfer else 0
        return missing


class Worker:
    def __init__(self, settings: Settings, caches: dict[str, torch.Tensor]) -> None:
        self._settings = settings
        self._place = _place_of(settings.config.parallel_config)
        self._pages = Pages(settings, caches, self._place)
        device = self._pages.device
        self._is_on_gpu = device.type == "cuda"
        if self._is_on_gpu:
            owner = caller_with("peak_activation_memory")
            check_room(device, settings.tiers, owner.peak_activation_memory if owner else 0)
        self.store = settings.open_store(device.index)
        self.store.take_tier_updates()
        self._warn_of_exact_layers()
        if self._is_on_gpu:
            _memory.prepare(settings, self.store, self._pages)
        #: The saves under way, in order, each with the blocks that it reads. None is one that could
        #: not be queued.
        self._saves: deque[tuple[set[int], Queued[None] | None]] = deque()
        self._saves_done = 0
        self._loads: list[_Loading] = []
        self._bad_blocks: set[int] = set()
        self._weights = Weights(caller_with("get_model"))
        self._check, self._weights_version = 0, ""
        self._orders: Orders | None = None
        self._began: Any = None
        self._timings: list[tuple[tuple[int, int], Any, Any]] = []

    def greeting(self) -> Greeting:
        config, can_read = self._settings.config, self._weights.note_as_loaded()
        # Balancing the experts moves weights all the time, and changes no KV.
        can_check = can_read and not config.parallel_config.enable_eplb
        backends = other_backends(config, self._settings.attention_specs)
        return Greeting(self._place, self._pages.kinds, backends, can_check)

    def before_step(self, orders: Orders) -> None:
        """It must run before the step writes any block. A second call for a step does nothing."""
        if orders is self._orders:
            return
        self._orders = orders
        self._start_saves(orders.saves_before)
        if self._saves and (reused := set(orders.reused)):
            needed = [i for i, save in enumerate(self._saves) if not save[0].isdisjoint(reused)]
            self._retire_saves(needed[-1] + 1 if needed else 0)
        if orders.check:
            self._check, self._weights_version = orders.check, self._weights.version()
        self._began = self._mark() if orders.timed and self._place == (0, 0) else None

    def start_loads(self, orders: Orders) -> None:
        for load in orders.loads:
            transfers = [
                (self._load(parts, is_counted=i == 0), sum(p.last - p.first for p in parts))
                for i, parts in enumerate(load.kinds)
                if parts and self._pages.has(parts[0])
            ]
            self._loads.append(_Loading(load, transfers))

    def after_step(self, orders: Orders) -> None:
        if orders.timed and self._began is not None:
            self._timings.append((orders.timed, self._began, self._mark()))
        self._start_saves(orders.saves_after)
        if orders.is_awaited:
            with _forgiving("save"):
                self.store.flush()
        if orders.is_idle:
            # vLLM would otherwise notice a load's end only after a pause and more empty steps.
            deadline = time.perf_counter() + _IDLE_SECONDS
            while self._loads and time.perf_counter() < deadline:
                if any(each.is_done() for each in self._loads):
                    break
                os.sched_yield()

    def take_loaded(self) -> tuple[set[str], set[str]]:
        """The requests whose loads are over, and those among them that must start again."""
        # Ranks in lockstep have the same loads in the same order, under request ids of their own.
        ranks = [[each.missing_tokens() if each.is_done() else None for each in self._loads]]
        if self._loads and self._settings.is_in_lockstep:
            ranks = _lockstep.gather(ranks[0])
        loaded, failed = set(), set()
        under_way, self._loads = self._loads, []
        for each, *results in zip(under_way, *ranks, strict=True):
            if None in results:
                self._loads.append(each)
                continue
            loaded.add(each.load.request)
            if (missing := max(results)) and each.load.may_stop_short:
                [[part]] = each.load.kinds
                reached = (part.last - missing) // self._settings.block_sizes[0]
                self._bad_blocks.update(part.blocks[0][reached:])
            elif missing:
                failed.add(each.load.request)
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
        progress = Progress(self._saves_done, self._check, self._weights_version)
        return News([self.store.take_tier_updates()], timings, {self._place: progress})

    def drain(self) -> None:
        for each in self._loads:
            each.missing_tokens()
        self._retire_saves(len(self._saves))

    def close(self) -> None:
        self.store.close()

    def _start_saves(self, saves: list[list[Part]]) -> None:
        if saves and _collectives.active:
            # A failed sum writes NaN, and KV that was computed from that must never be stored.
            if self._is_on_gpu:
                torch.cuda.current_stream(self._pages.device).synchronize()
            _collectives.check()
        for parts in saves:
            blocks = set().union(*(table for part in parts for table in part.blocks))
            self._saves.append((blocks, self._save(parts) if self._pages.has(parts[0]) else None))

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

    def _save(self, parts: list[Part]) -> Queued[None] | None:
        with _forgiving("save"):
            return self.store.save_async([self._pages.paged(part) for part in parts])
        return None

    def _load(self, parts: list[Part], is_counted: bool) -> Queued[int] | None:
        with _forgiving("load"):
            return self.store.load_async([self._pages.paged(part, is_counted) for part in parts])
        return None

    def _warn_of_exact_layers(self) -> None:
        if not self.store.is_lossy:
            return
        exact, codec, profile = dict(self._pages.exact), self.store.codec, self.store.profile
        others = [layer for layer in self._pages.layers if not layer.is_exact]
        if codec not in ("fixed:2", "fixed:3", "fixed:4", "fixed:5"):
            reason = "their pages are fp8, which only fixed:2 to fixed:5 make smaller"
            exact[reason] = [layer.number for layer in others if is_float8(layer)]
        if codec.startswith("calibrated") and profile:
            exact["the profile leaves them out"] = [
                layer.number for layer in others if layer.number not in profile.layers
            ]
        for reason, layers in exact.items():
            if layers:
                _log.warning(
                    "Widelane keeps layers %s lossless, and not %s: %s", layers, codec, reason
                )


@contextlib.contextmanager
def _forgiving(verb: str) -> Iterator[None]:
    """Only logs a failure, since the engine can always recompute."""
    try:
        yield
    except Exception:
        _log.exception("Widelane could not %s a request's KV", verb)


def _place_of(parallel: Any) -> Place:
    if parallel_state.model_parallel_is_initialized():
        return (
            parallel_state.get_pp_group().rank_in_group,
            parallel_state.get_tp_group().rank_in_group,
        )
    stage, rank = divmod(parallel.rank, parallel.tensor_parallel_size)
    return stage % parallel.pipeline_parallel_size, rank
