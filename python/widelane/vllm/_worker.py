"""A worker's side: it owns the store, and moves blocks on threads of its own."""

import contextlib
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch
from vllm.distributed import parallel_state
from vllm.logger import init_logger

from .._store import Store
from ._messages import News, Orders, Transfer
from ._pages import Pages
from ._settings import Settings

_log = init_logger("vllm.widelane")
_LOADS_AT_ONCE = 4
_Result = TypeVar("_Result")


class Worker:
    def __init__(self, settings: Settings, caches: dict[str, torch.Tensor]) -> None:
        self._settings = settings
        stage, rank = _place_of(settings.config.parallel_config)
        self._layout = settings.layout_of(stage, rank % settings.shards)
        self._pages = Pages(settings, caches, rank)
        self._is_timekeeper = (stage, rank) == (0, 0)
        device = self._pages.device
        self.store = settings.open_store(Store, device.index)
        self.store._store.take_news()
        self._warn_of_exact_layers()
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._saver, self._loader = ThreadPoolExecutor(1), ThreadPoolExecutor(_LOADS_AT_ONCE)
        self._saves: dict[str, list[Future[None]]] = {}
        self._loads: dict[str, Future[list[int]]] = {}
        self._finished: set[str] = set()
        self._bad_blocks: set[int] = set()
        self._began: Any = None
        self._timings: list[tuple[tuple[int, int], Any, Any]] = []

    def before_step(self, orders: Orders) -> None:
        for request in orders.preempted:
            saves = self._saves.pop(request, [])
            wait([save for save in saves if not save.cancel()])
        self._began = self._mark() if orders.timed and self._is_timekeeper else None

    def start_loads(self, orders: Orders) -> None:
        for load in orders.loads:
            self._loads[load.request] = self._submit(self._loader, self._load, load)

    def after_step(self, orders: Orders) -> None:
        if orders.timed and self._began is not None:
            self._timings.append((orders.timed, self._began, self._mark()))
        for save in orders.saves:
            self._saves.setdefault(save.request, []).append(
                self._submit(self._saver, self._save, save)
            )
        wait([self._saves[save.request][-1] for save in orders.saves if save.is_awaited])
        self._finished.update(orders.finished)

    def take_finished(self) -> tuple[set[str], set[str]]:
        """The requests whose blocks are no longer read, and those whose loads are over."""
        for request in [r for r, saves in self._saves.items() if saves[-1].done()]:
            del self._saves[request]
        saved = self._finished - self._saves.keys()
        self._finished -= saved
        loaded = {request for request, load in self._loads.items() if load.done()}
        for request in loaded:
            self._bad_blocks.update(self._loads.pop(request).result())
        return saved, loaded

    def take_bad_blocks(self) -> set[int]:
        blocks, self._bad_blocks = self._bad_blocks, set()
        return blocks

    def take_news(self) -> News | None:
        timings = []
        while self._timings and (self._stream is None or self._timings[0][2].query()):
            tokens, began, ended = self._timings.pop(0)
            seconds = ended - began if self._stream is None else began.elapsed_time(ended) / 1000
            timings.append((*tokens, seconds))
        news = self.store._store.take_news()
        return News([news], timings) if news or timings else None

    def drain(self) -> None:
        wait(self._loads.values())
        wait([saves[-1] for saves in self._saves.values()])

    def close(self) -> None:
        self._loader.shutdown()
        self._saver.shutdown()
        self.store.close()

    def _mark(self) -> Any:
        """The moment at which the work queued so far is done."""
        if self._stream is None:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._pages.device))
        return event

    def _submit(
        self, pool: ThreadPoolExecutor, work: Callable[[Transfer], _Result], transfer: Transfer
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

    def _save(self, save: Transfer) -> None:
        with self._forgiving("save") as store:
            prefix = save.sequence.prefix(self._settings, self._layout)
            store.save(
                prefix, self._pages.pools, self._pages.blocks_of(save.blocks), self._handle(), []
            )
            if save.is_awaited:
                store.flush()

    def _load(self, load: Transfer) -> list[int]:
        """Returns the blocks that it could not fill."""
        tokens, size = load.first, len(load.sequence)
        with self._forgiving("load") as store:
            hit = store.find(load.sequence.prefix(self._settings, self._layout), size)
            blocks = self._pages.blocks_of(load.blocks)
            tokens, _ = store.load(
                hit, (load.first, size), self._pages.pools, blocks, self._handle(), [], None, None
            )
        return load.blocks[tokens // self._settings.block_tokens :]

    def _handle(self) -> int:
        return 0 if self._stream is None else int(self._stream.cuda_stream)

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
