"""A pool of attention workers, which divide a layer's heads or a batch's requests among them."""

import collections
import contextlib
import itertools
import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from queue import SimpleQueue
from typing import Any

import torch

from .._arguments import parse_device
from .._native import Codec, Error
from ._ranks import RankWorker
from ._worker import Answer, Call, Edit, LocalWorker


class WorkerQueue:
    """The queue of calls to one worker.

    Calls run in order, on the queue's own thread or on a caller's thread that would only wait.
    """

    def __init__(self, name: str, worker: LocalWorker | RankWorker) -> None:
        self.name, self.worker = name, worker
        #: The bytes of the tensors exchanged. For a worker in another process, all bytes on the
        #: wire.
        self.bytes = 0
        self._failure = ""
        # Lease.__del__ queues calls. A deque and a SimpleQueue are safe to use from a finaliser,
        # and an executor is not.
        self._calls: collections.deque[tuple[Call, Future[Answer] | None]] = collections.deque()
        self._wakeups: SimpleQueue[bool] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    def submit(self, call: Call, waits: bool = False) -> Future[Answer]:
        future: Future[Answer] = Future()
        if not self._thread.is_alive():
            raise Error(f"the worker {self.name} has been detached")
        self._calls.append((call, future))
        # A round trip to another thread takes a good part of a layer's time, so a caller that would
        # only wait runs the call itself.
        if waits and isinstance(self.worker, LocalWorker):
            self._run_queued()
        else:
            self._wakeups.put(True)
        return future

    def post_edit(self, edit: Edit, sequence: int, number: int) -> None:
        self._calls.append((Call([(edit, sequence, number)]), None))
        self._wakeups.put(True)

    def close(self) -> None:
        self._wakeups.put(False)
        self._thread.join()

    def _serve(self) -> None:
        while self._wakeups.get():
            self._run_queued()
        with contextlib.suppress(RuntimeError, ValueError):
            if not self._failure:
                self.worker.close()

    def _run_queued(self) -> None:
        with self._lock:
            # Edits that nobody waits for are merged into the next call, or sent alone if there is
            # none.
            edits: list[tuple[int, int, int]] = []
            while self._calls:
                call, future = self._calls.popleft()
                edits += call.edits
                if future is None and self._calls:
                    continue
                call.edits, edits, future = edits, [], future or Future()
                try:
                    future.set_result(self._answer(call))
                except Error as error:
                    future.set_exception(Error(f"the worker {self.name}: {error}"))

    def _answer(self, call: Call) -> Answer:
        if self._failure:
            raise Error(self._failure)
        try:
            answer = self.worker.answer(call)
        except Error:
            raise
        except Exception as cause:
            # A late reply could be taken for the next call's, so the worker is not used again.
            self._failure = f"it has died or stalled ({str(cause).partition(chr(10))[0]})"
            raise Error(self._failure) from cause
        if isinstance(self.worker, RankWorker):
            self.bytes = self.worker.wire.bytes
        else:
            self.bytes += sum(
                t.nbytes for t in (call.tokens, call.queries, *(answer or ())) if t is not None
            )
        return answer


class Lease:
    """A handle to one request's KV in one layer. Dropping it frees that KV on the workers."""

    _numbers = itertools.count()

    def __init__(self, queues: Sequence[WorkerQueue]) -> None:
        self.queues, self.number = queues, next(self._numbers)

    def edit(self, edit: Edit, number: int) -> None:
        for queue in self.queues:
            queue.post_edit(edit, self.number, number)

    def copy(self) -> "Lease":
        twin = Lease(self.queues)
        self.edit(Edit.COPY, twin.number)
        return twin

    def __del__(self) -> None:
        self.edit(Edit.RELEASE, 0)


class WorkerPool:
    def __init__(
        self,
        names: Sequence[str],
        codec: Codec,
        by_heads: bool,
        capacity: int | str | None,
        timeout: float,
        group: Any,
    ) -> None:
        workers = [_open(name, codec, capacity, timeout, group) for name in names]
        self.queues = [
            WorkerQueue(name, worker) for name, worker in zip(names, workers, strict=True)
        ]
        self._by_heads = by_heads
        self._leases_made: dict[int, int] = collections.defaultdict(int)
        try:
            self.drain()
        except Error:
            self.close()
            raise

    def lease(self, layer: int) -> Lease:
        self._leases_made[layer] += 1
        return Lease(
            self.queues
            if self._by_heads
            else [self.queues[self._leases_made[layer] % len(self.queues)]]
        )

    def start(
        self,
        leases: list[Lease],
        leaving: torch.Tensor | None,
        is_real: torch.Tensor | None,
        queries: torch.Tensor | None,
        firsts: list[list[int]],
        scale: float,
        waits: bool = False,
    ) -> Callable[[], Answer]:
        """Sends new KV and queries to the workers. Returns a function that waits for the answer.

        `leaving` is the KV that moves to the workers, as [keys and values, rows, heads, tokens,
        channels]. Only the tokens marked in `is_real`, [rows, tokens], are appended. `queries` is
        [rows, reaches per row, heads, queries per head, channels], and `firsts` has the first token
        of each reach (see `Call.reaches`). `waits` says that the caller will wait at once.
        """
        leaving, queries = (None if t is None else t.detach().cpu() for t in (leaving, queries))
        heads = next(t.shape[2] for t in (leaving, queries) if t is not None)
        asked = []
        for index, queue in enumerate(self.queues):
            rows = [row for row, lease in enumerate(leases) if queue in lease.queues]
            edges = (
                [heads * (index + i) // len(self.queues) for i in (0, 1)]
                if self._by_heads
                else [0, heads]
            )
            if not rows or edges[0] == edges[1]:
                continue
            chosen, own = slice(None) if len(rows) == len(leases) else rows, slice(*edges)
            call = Call(scale=scale)
            if leaving is not None:
                tokens = leaving[:, chosen, own].transpose(1, 2)
                counts = (
                    [tokens.shape[3]] * len(rows)
                    if is_real is None
                    else is_real[chosen].sum(1).tolist()
                )
                call.tokens = (
                    tokens.flatten(2, 3) if is_real is None else tokens[:, :, is_real[chosen]]
                )
                call.edits = [
                    (Edit.APPEND, leases[r].number, n)
                    for r, n in zip(rows, counts, strict=True)
                    if n
                ]
            if queries is not None:
                call.queries = queries[chosen, :, own].flatten(0, 1).contiguous()
                call.reaches = [
                    (leases[row].number, first) for row in rows for first in firsts[row]
                ]
            asked.append((chosen, own, queue.submit(call, waits and queue is self.queues[-1])))
        return lambda: _gathered(
            queries, [(chosen, own, future.result()) for chosen, own, future in asked]
        )

    def drain(self) -> None:
        for future in [queue.submit(Call()) for queue in self.queues]:
            future.result()

    def close(self) -> None:
        for queue in self.queues:
            queue.close()


def _gathered(queries: torch.Tensor | None, parts: list[tuple[Any, slice, Answer]]) -> Answer:
    if queries is None:
        return None
    if len(parts) == 1 and (answer := parts[0][2]) is not None:
        return answer[0].view(queries.shape), answer[1].view(queries.shape[:-1])
    whole = torch.empty_like(queries), queries.new_empty(queries.shape[:-1], dtype=torch.float32)
    for rows, heads, answer in parts:
        for tensor, part in zip(whole, answer or (), strict=True):
            tensor[rows, :, heads] = part.unflatten(0, (-1, queries.shape[1]))
    return whole


def _open(
    name: str, codec: Codec, capacity: int | str | None, timeout: float, group: Any
) -> LocalWorker | RankWorker:
    if name == "cpu" or name.startswith("cuda"):
        return LocalWorker(codec, capacity, parse_device(name))
    if rank := re.fullmatch("rank:([0-9]{1,9})", name):
        return RankWorker(int(rank[1]), group, codec, timeout)
    raise Error(f'a worker is "cpu", "cuda:N" or "rank:N", not {name!r}')
