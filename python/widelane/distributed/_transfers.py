"""The back end's sends and receives between GPUs.

Each direction with each rank has a thread and a path of its own. So they may be started in any
order, as `batch_isend_irecv` does, and none holds up a stream while it waits.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from .._wire import Wire
from ._communicator import Communicator
from ._dense import flat_if_exact, readable, writing
from ._meeting import Meeting
from ._table import NCCL, OURS, Table, route_for
from ._work import Worker


class Transfers:
    """One direction between this rank and `peer`. In its meeting the sender is rank 0."""

    def __init__(
        self,
        meet: Callable[[], Meeting],
        peer: int,
        communicator: Communicator | None,
        wire: Wire,
        table: Table | None,
    ) -> None:
        self._meet, self._peer, self._communicator = meet, peer, communicator
        self._wire, self._table = wire, table
        self._meeting: Meeting | None = None
        self._nccl: Any = None
        self.worker = Worker()

    def start(self, tensor: torch.Tensor) -> dist.Work:
        return self.worker.submit(lambda: self._carry(tensor), tensor.device, [tensor])

    def close(self) -> None:
        if self._nccl is not None:
            self._nccl.shutdown()

    def _carry(self, tensor: torch.Tensor) -> None:
        meeting = self._meeting = self._meeting or self._meet()
        if self._table is None:
            self._table = Table.parse(OURS if _lack_peer_path(meeting, tensor.device) else NCCL)
        way = self._table.way_for("send", tensor.nbytes)
        if self._communicator is None or way == NCCL:
            # A broadcast, as torch would make yet another NCCL communicator for a send.
            self._nccl = self._nccl or meeting.new_nccl()
            own = readable(tensor) if meeting.rank == 0 else tensor
            with writing([own], tensor.device) as outs:
                self._nccl.broadcast(outs, dist.BroadcastOptions()).wait()
            return
        route = route_for(way, self._wire, "send", tensor.nbytes)
        route = dataclasses.replace(route, blocking=True)
        if meeting.rank == 0:
            self._communicator.send(flat_if_exact(readable(tensor), route), self._peer, route)
            return
        with writing([tensor], tensor.device) as (out,):
            self._communicator.receive(flat_if_exact(out, route), self._peer, route)


def _lack_peer_path(meeting: Meeting, device: torch.device) -> bool:
    """Whether NCCL would have to go through host memory too. A transfer cannot be timed first."""
    cards = [
        str(torch.cuda.get_device_properties(i).uuid) for i in range(torch.cuda.device_count())
    ]
    other = meeting.exchange(cards[device.index])[1 - meeting.rank]
    is_known_to_lack = other == cards[device.index] or (
        other in cards and not torch.cuda.can_device_access_peer(device.index, cards.index(other))
    )
    return any(meeting.vote(is_known_to_lack))
