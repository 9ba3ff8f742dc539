"""Checks our results against NCCL's on the ranks' real cards, times both, and makes the table."""

import functools
import json
import logging
import os
import statistics
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

from .. import _native
from .._wire import Wire
from ._communicator import Communicator, Route
from ._connect import Transport
from ._meeting import Meeting
from ._table import NCCL, OURS, VARIABLE, Row, Setting, Table, route_for

#: The bytes of one rank's tensor, or of each of its tensors if it has one for every rank.
SIZES = tuple(8 << 10 << 2 * step for step in range(7))
#: Runs an operation from the first tensor to the second, on the current stream, and may return
#: another tensor in place of the second. Where an operation has a tensor for each rank, those are
#: stacked. A broadcast is from rank 0.
Rival: TypeAlias = Callable[[torch.Tensor, torch.Tensor], torch.Tensor | None]

_WIDTH = 4096
_MOST_BYTES_IN_ALL = 64 << 20
_ROUNDS, _CALLS_IN_ROUND = 3, 4
# NCCL keeps a size unless we are faster by more than two timings of one way differ.
_MARGIN = 1.05
# About 2 ms, in which the host queues a round's calls.
_HEAD_START_CYCLES = 4_000_000

log = logging.getLogger("widelane.distributed")


@dataclass
class Results:
    """The same on every rank."""

    #: By operation, size and way: the slowest rank's seconds for one call.
    seconds: dict[str, dict[int, dict[str, float]]] = field(default_factory=dict)
    #: The calls in which one of our exact ways did not give NCCL's bits.
    differences: list[str] = field(default_factory=list)

    def table(self) -> Table:
        def winner(times: dict[str, float]) -> str:
            return min(times, key=lambda way: times[way] * (1 if way == NCCL else _MARGIN))

        if self.differences:
            return Table({})
        return Table(
            {
                operation: Row.of_winners({size: winner(times) for size, times in sizes.items()})
                for operation, sizes in self.seconds.items()
            }
        )


def agreed_setting(meeting: Meeting, wire: Wire) -> Setting:
    """Reads the table's variable. Raises on every rank unless all have that and the wire alike."""
    setting = Setting.from_variable()
    meeting.agree("the codec of collectives", str(wire))
    meeting.agree("the table of collectives", str(setting))
    return setting


def settle_table(
    meeting: Meeting,
    setting: Setting,
    device: torch.device,
    measure: Callable[[], Results],
    logger: logging.Logger = log,
) -> Table:
    """Returns the pinned table, or else the one that `measure` gives, and logs it on rank 0."""
    cards = meeting.exchange(str(torch.cuda.get_device_properties(device).uuid))
    if setting.table is not None:
        table, reason = setting.table, "as pinned"
    elif len(set(cards)) < len(cards) and not setting.always_measures:
        table, reason = Table.parse(OURS), "as ranks share a card, which NCCL refuses"
    else:
        results = measure()
        table, reason = results.table(), "by timing both"
        if results.differences:
            warnings.warn(
                f"widelane and NCCL gave different results in {results.differences[0]}, so NCCL "
                "carries everything. One of them is at fault: try NCCL_P2P_DISABLE=1",
                stacklevel=1,
            )
    if meeting.rank == 0:
        # Python shows no INFO record unless the program has set logging up.
        level = (
            logging.INFO if os.environ.get("WIDELANE_DEBUG", "") in ("", "0") else logging.WARNING
        )
        logger.log(level, "Widelane's collectives, %s: %s=%s", reason, VARIABLE, table)
    return table


def contest(
    meeting: Meeting,
    transport: Transport,
    wire: Wire,
    rivals: Mapping[str, Rival],
    device: torch.device,
    *,
    in_graphs: bool = False,
    sizes: Sequence[int] = SIZES,
) -> Results:
    """All ranks call it together. `in_graphs` leaves out the host's time, as a CUDA graph does."""
    seconds: dict[str, float] = {}
    differences = []
    random = torch.Generator(device).manual_seed(meeting.rank)
    for operation, rival in rivals.items():
        for size in sizes:
            shapes = _shapes(operation, size, meeting.ranks)
            if max(map(torch.Size.numel, shapes)) * 2 > _MOST_BYTES_IN_ALL:
                continue
            # Such values compress as hidden states do. Rounded, they sum exactly in any order.
            values = torch.randn(shapes[0], generator=random, device=device, dtype=torch.bfloat16)
            whole = (8 * values).round_().clamp_(-31, 31).add_(0.0)
            out = values.new_empty(shapes[1])
            wanted = _result(rival, whole, out).clone()
            calls = {NCCL: rival}
            for way in _ways(transport, operation, size):
                ours = functools.partial(_ours, transport, operation)
                exact = functools.partial(ours, route_for(way, Wire(), operation, size))
                if not torch.equal(_result(exact, whole, out), wanted):
                    differences.append(f"{operation} of {size >> 10} KiB, {way}")
                calls[way] = functools.partial(ours, route_for(way, wire, operation, size))
            for way, time in _race(calls, values, out, in_graphs).items():
                seconds[f"{operation} {size} {way}"] = time
            transport.check()

    reports = list(map(json.loads, meeting.exchange(json.dumps([seconds, differences]))))
    results = Results(differences=[call for _, calls in reports for call in calls])
    for key in seconds:
        operation, count, way = key.split()
        times = results.seconds.setdefault(operation, {}).setdefault(int(count), {})
        times[way] = max(report[key] for report, _ in reports)
    return results


def rivals_in(nccl: Any) -> dict[str, Rival]:
    """The operations of a process group, or of its NCCL back end."""
    dist = torch.distributed

    def all_reduce(source: torch.Tensor, out: torch.Tensor) -> None:
        nccl.allreduce([out], dist.AllreduceOptions()).wait()

    def broadcast(source: torch.Tensor, out: torch.Tensor) -> None:
        nccl.broadcast([out], dist.BroadcastOptions()).wait()

    def reduce_scatter(source: torch.Tensor, out: torch.Tensor) -> None:
        nccl._reduce_scatter_base(out, source.flatten(0, 1), dist.ReduceScatterOptions()).wait()

    def all_gather(source: torch.Tensor, out: torch.Tensor) -> None:
        nccl._allgather_base(out.flatten(0, 1), source).wait()

    def all_to_all(source: torch.Tensor, out: torch.Tensor) -> None:
        nccl.alltoall_base(out, source, [], [], dist.AllToAllOptions()).wait()

    return {
        call.__name__: call
        for call in (all_reduce, reduce_scatter, all_gather, all_to_all, broadcast)
    }


def _shapes(operation: str, size: int, ranks: int) -> tuple[torch.Size, torch.Size]:
    one = torch.Size([size // 2 // _WIDTH, _WIDTH])
    stacked = torch.Size([ranks, *one])
    return (
        stacked if operation in ("reduce_scatter", "all_to_all") else one,
        stacked if operation in ("all_gather", "all_to_all") else one,
    )


def _ways(transport: Transport, operation: str, size: int) -> list[str]:
    if not isinstance(transport, Communicator):
        return ["coded"]
    is_direct = operation in ("all_reduce", "all_gather") and size <= _native.MAX_DIRECT_BYTES
    return ["direct", "raw", "coded"] if is_direct else ["raw", "coded"]


def _ours(
    transport: Any, operation: str, route: Route, source: torch.Tensor, out: torch.Tensor
) -> None:
    if operation == "all_reduce":
        transport.all_reduce(source, out, route)
    elif operation == "reduce_scatter":
        transport.reduce_scatter(source.unbind(), out, route)
    elif operation == "all_gather":
        transport.all_gather(source, out.unbind(), route)
    elif operation == "all_to_all":
        transport.all_to_all(source.unbind(), out.unbind(), route)
    else:
        transport.broadcast(out, 0, route)


def _prepare(source: torch.Tensor, out: torch.Tensor) -> None:
    """An operation that works in place finds its input in `out`."""
    if out.shape == source.shape:
        out.copy_(source)
    else:
        out.fill_(torch.nan)


def _result(call: Rival, source: torch.Tensor, out: torch.Tensor) -> torch.Tensor:
    _prepare(source, out)
    found = call(source, out)
    return out if found is None else found.view_as(out)


def _race(
    calls: Mapping[str, Rival], source: torch.Tensor, out: torch.Tensor, in_graphs: bool
) -> dict[str, float]:
    times: dict[str, list[float]] = {way: [] for way in calls}
    for _ in range(_ROUNDS):
        for way, call in calls.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            _prepare(source, out)
            if in_graphs:
                torch.cuda._sleep(_HEAD_START_CYCLES)
            call(source, out)  # The ranks leave it together.
            start.record()
            for _ in range(_CALLS_IN_ROUND):
                call(source, out)
            end.record()
            end.synchronize()
            times[way].append(start.elapsed_time(end) / 1e3 / _CALLS_IN_ROUND)
    return {way: statistics.median(found) for way, found in times.items()}
