"""A worker's side: it owns the store, and moves blocks on threads of its own."""

import contextlib
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch
from vllm.distributed import parallel_state
from vllm.logger import init_logger

from .._store import Store
from ._caller import caller_with
from ._gpu_tier import check_room
from ._messages import BlockRange, Greeting, Load, News, Orders, Save
from ._packing import other_backends
from ._pages import Pages
from ._sequence import Sequence
from ._settings import Settings
from ._weights import Weights

_log = init_logger("vllm.widelane")
_LOADS_AT_ONCE = 4
_Transfer = TypeVar("_Transfer", bound=BlockRange)
_Result = TypeVar("_Result")


class Worker:
    def __init__(self, settings: Settings, caches: dict[str, torch.Tensor]) -> None:
        self._settings = settings
        self._place = _place_of(settings.config.parallel_config)
        self._pages = Pages(settings, caches, self._place[1])
        device = self._pages.device
        self._stream = None
        if device.type == "cuda":
            owner = caller_with("peak_activation_memory")
            check_room(device, settings.tiers, owner.peak_activation_memory if owner else 0)
            self._stream = torch.cuda.Stream(device)
        self.store = settings.open_store(Store, device.index)
        self.store._store.take_news()
        self._warn_of_exact_layers()
        self._saver = ThreadPoolExecutor(1, initializer=self._select_gpu)
        self._loader = ThreadPoolExecutor(_LOADS_AT_ONCE, initializer=self._select_gpu)
        #: The saves under way, in order, each with the blocks that it reads.
        self._saves: deque[tuple[set[int], Future[None]]] = deque()
        self._saves_done = 0
        self._loads: dict[Future[int], Load] = {}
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
        wait([save for blocks, save in self._saves if not blocks.isdisjoint(reused)])
        if orders.check:
            self._check, self._weights_version = orders.check, self._weights.version()
        self._began = self._mark() if orders.timed and self._place == (0, 0) else None

    def start_loads(self, orders: Orders) -> None:
        for load in orders.loads:
            self._loads[self._submit(self._loader, self._load, load)] = load

    def after_step(self, orders: Orders) -> None:
        if orders.timed and self._began is not None:
            self._timings.append((orders.timed, self._began, self._mark()))
        self._start_saves(orders.saves_after)
        if any(save.is_awaited for save in orders.saves_after):
            wait([self._saves[-1][1]])

    def take_loaded(self) -> tuple[set[str], set[str]]:
        """The requests whose loads are over, and those among them that must start again."""
        loaded, failed = set(), set()
        for future in [future for future in self._loads if future.done()]:
            load, reached = self._loads.pop(future), future.result()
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
        while self._saves and self._saves[0][1].done():
            self._saves.popleft()
            self._saves_done += 1
        timings = []
        while self._timings and (self._stream is None or self._timings[0][2].query()):
            tokens, began, ended = self._timings.pop(0)
            seconds = ended - began if self._stream is None else began.elapsed_time(ended) / 1000
            timings.append((*tokens, seconds))
        news = self.store._store.take_news()
        return News([news], timings, self._saves_done, self._check, {self._weights_version})

    def drain(self) -> None:
        wait(self._loads)
        wait([save for _, save in self._saves])

    def close(self) -> None:
        self._loader.shutdown()
        self._saver.shutdown()
        self.store.close()

    def _select_gpu(self) -> None:
        """A new thread starts on card 0, where its first CUDA call would make a context."""
        if self._stream is not None:
            torch.cuda.set_device(self._pages.device)

    def _start_saves(self, saves: list[Save]) -> None:
        for save in saves:
            blocks = set(save.blocks[save.first // self._settings.block_tokens :])
            self._saves.append((blocks, self._submit(self._saver, self._save, save)))

    def _mark(self) -> Any:
        """The moment at which the work queued so far is done."""
        if self._stream is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._pages.device))
        return event

    def _submit(
        self, pool: ThreadPoolExecutor, work: Callable[[_Transfer], _Result], transfer: _Transfer
    ) -> Future[_Result]:
        mark = self._mark()

        def run() -> _Result:
            if self._stream is not None:
                mark.synchronize()
            return work(transfer)

        return pool.submit(run)

    @contextlib.contextmanager
    def _forgiving(self, what: str) -> Iterator[Any]:
        """The engine can always recompute."""
        try:
            with self.store._logging() as store:
                yield store
        except Exception:
            _log.exception("Widelane could not %s a request's KV", what)

    def _save(self, save: Save) -> None:
        with self._forgiving("save") as store:
            for part in save.sequence.parts(save.first, save.last):
                prefix = part.prefix(self._settings, *self._place)
                store.save(prefix, *self._pages_of(save, part), [])
            if save.is_awaited:
                store.flush()

    def _load(self, load: Load) -> int:
        """Returns the token up to which it has filled the blocks."""
        reached = load.first
        with self._forgiving("load") as store:
            for part in load.sequence.parts(load.first, load.last):
                first, last = reached - part.start, min(load.last, part.end) - part.start
                hit = store.find(part.prefix(self._settings, *self._place), last)
                done, _ = store.load(
                    hit, (first, last), *self._pages_of(load, part), [], None, None
                )
                reached = part.start + done
                if done < last:
                    break
        return reached

    def _pages_of(self, transfer: BlockRange, part: Sequence) -> tuple[Any, list[int], int]:
        """The pools, the blocks and the stream, as the store takes them."""
        size = self._settings.block_tokens
        blocks = self._pages.blocks_of(transfer.blocks[part.start // size : part.end // size])
        return self._pages.pools, blocks, int(self._stream.cuda_stream) if self._stream else 0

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


def _place_of(parallel: Any) -> tuple[int, int]:
    """This worker's pipeline stage, and its tensor-parallel rank."""
    if parallel_state.model_parallel_is_initialized():
        return (
            parallel_state.get_pp_group().rank_in_group,
            parallel_state.get_tp_group().rank_in_group,
        )
    stage, rank = divmod(parallel.rank, parallel.tensor_parallel_size)
    return stage % parallel.pipeline_parallel_size, rank
