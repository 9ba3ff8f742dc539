"""Decides, for a group of the back end, what carries each call, and runs it there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from .. import _native, _torch
from .._native import Error, Reduction
from .._wire import Wire
from ._communicator import Communicator, Route
from ._connect import Transport, share_memory, use_network
from ._contest import agreed_setting, contest, rivals_in, settle_table
from ._meeting import Meeting
from ._network import Network
from ._table import NCCL, Table, route_for
from ._work import StreamQueue, Worker

HOST = torch.device("cpu")
_NETWORK_OPERATIONS = ("all_reduce", "reduce_scatter", "all_gather")
_SUMS = (None, Reduction.SUM, Reduction.AVERAGE)

#: One of our operations, waiting to be told its transport and route.
Call: TypeAlias = Callable[[Any, Route], None]


@dataclass
class Lane:
    """What carries the collectives on one kind of device. Its calls run in order."""

    transport: Transport
    table: Table
    #: A communicator only queues work on a GPU. Everything else blocks, and so needs a thread.
    runner: StreamQueue | Worker


class Router:
    def __init__(self, meet: Callable[[str], Meeting], wire: Wire, fallback: Any) -> None:
        self.wire, self._meet, self._fallback = wire, meet, fallback
        meeting = meet("host")
        self.setting = agreed_setting(meeting, wire)
        self._ranks = meeting.ranks
        #: It also carries the transfers between pairs of ranks.
        self.host = share_memory(meeting)
        self._votes = share_memory(meeting) if self.host else None
        self._lanes: dict[str, Lane | None] = {}
        if self.host is not None:
            # A CPU codes more slowly than it copies.
            self._lanes["cpu"] = Lane(self.host, self._host_table("raw"), Worker())

    def lane(self, device: torch.device) -> Lane | None:
        """All ranks ask at the same collective. The first on GPUs makes the table."""
        if device.type not in self._lanes:
            self._lanes[device.type] = self._open(device)
        return self._lanes[device.type]

    def may_take(self, operation: str, tensor: torch.Tensor) -> bool:
        """Whether we carry the operation at any size, on the tensor's kind of device."""
        lane = self.lane(tensor.device) if tensor.is_cuda or tensor.is_cpu else None
        return lane is not None and lane.table.row_for(operation).ways != (NCCL,)

    def route(
        self, operation: str, like: torch.Tensor, reduction: Reduction | None = None
    ) -> Route | None:
        """None if the call stays with NCCL or gloo. It depends only on what all ranks agree on."""
        lane = self.lane(like.device)
        if lane is None or (way := lane.table.way_for(operation, like.nbytes)) == NCCL:
            return None
        is_network = isinstance(lane.transport, Network)
        if is_network and (operation not in _NETWORK_OPERATIONS or reduction not in _SUMS):
            return None
        is_exact = like.dtype not in _torch.LOSSY_DTYPES or reduction not in _SUMS
        if is_exact and not like.is_cuda and self.wire.codec.is_lossy:
            return None if is_network else route_for("raw", self.wire, operation, like.nbytes)
        wire = Wire() if is_exact and self.wire.codec.is_lossy else self.wire
        return route_for(way, wire, operation, like.nbytes)

    def start(
        self,
        calls: Sequence[tuple[Call, Route]],
        outputs: list[torch.Tensor],
        inputs: Sequence[torch.Tensor],
        is_async: bool,
    ) -> dist.Work:
        lane = self.lane(outputs[0].device)
        assert lane is not None

        def run() -> None:
            for call, route in calls:
                call(lane.transport, route)

        if isinstance(lane.runner, StreamQueue):
            return lane.runner.submit(run, [*outputs, *inputs], outputs, is_async)
        return lane.runner.submit(run, outputs[0].device, outputs)

    def is_true_on_all(self, claim: bool) -> bool:
        """Asks the other ranks' hosts, and waits for no GPU. Between hosts it is always False."""
        if self._votes is None:
            return False
        vote = torch.tensor([claim], device=HOST)
        self._votes.all_reduce(vote, vote, Route(), Reduction.MIN)
        return bool(vote)

    def drain(self) -> None:
        """Waits for all calls, and raises if one that was queued on a GPU has failed."""
        for lane in filter(None, self._lanes.values()):
            lane.runner.drain()
            if isinstance(lane.runner, StreamQueue):
                torch.cuda.current_stream().synchronize()
                lane.transport.check()

    def close(self) -> None:
        """Frees the shared memory, and what the GPU holds."""
        self._lanes = dict.fromkeys(("cpu", "cuda"))
        self.host = self._votes = None

    def abort(self) -> None:
        transports = [lane.transport for lane in self._lanes.values() if lane]
        for transport in (*transports, self._votes):
            if isinstance(transport, Communicator):
                transport.abort("its process group was aborted")

    def counts(self, device_type: str) -> dict[str, int]:
        lane = self._lanes.get(device_type)
        return lane.transport.counts() if lane and isinstance(lane.transport, Communicator) else {}

    def _host_table(self, exact: str) -> Table:
        """On the CPU nothing is timed, and only a lossy codec is worth its time."""
        least = _native.LEAST_CODED_COLLECTIVE_BYTES - 1
        lossy = filter(self.wire.may_lose, (*_NETWORK_OPERATIONS, "all_to_all", "broadcast"))
        return Table.parse("/".join([*(f"{name}={exact},{least}B,coded" for name in lossy), exact]))

    def _open(self, device: torch.device) -> Lane | None:
        if self._ranks == 1:
            return None
        meeting = self._meet(device.type)
        if device.type != "cuda":
            table = self._host_table(NCCL)
            return None if table.is_all_nccl else Lane(use_network(meeting, HOST), table, Worker())
        if self.setting.table is not None and self.setting.table.is_all_nccl:
            return None
        with torch.cuda.device(device), torch.inference_mode():
            if torch.cuda.is_current_stream_capturing():
                raise Error("a group's first collective on GPUs cannot be captured in a graph")
            transport: Transport = share_memory(meeting, device) or use_network(meeting, device)
            rivals = rivals_in(self._fallback)
            if isinstance(transport, Network):
                rivals = {name: rivals[name] for name in _NETWORK_OPERATIONS}
            table = settle_table(
                meeting,
                self.setting,
                device,
                lambda: contest(meeting, transport, self.wire, rivals, device),
            )
        if table.is_all_nccl:
            return None
        is_queued = isinstance(transport, Communicator)
        return Lane(transport, table, StreamQueue(transport.check) if is_queued else Worker())
