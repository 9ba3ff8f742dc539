"""What widelane.distributed keeps for each of the program's process groups, of any back end."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any, cast

import torch
import torch.distributed as dist

from .._arguments import parse_codec
from .._native import Codec, CollectivePath, Error
from ._communicator import Communicator, Route
from ._connect import Transport, share_memory, use_network
from ._meeting import Meeting
from ._network import Network
from ._work import Worker

_DESCRIPTION_BYTES = 1024
_HOST = torch.device("cpu")
_RAW = Route(parse_codec("raw", -1), CollectivePath.PIECES, blocking=True)

_lock = threading.Lock()
_by_group: "weakref.WeakKeyDictionary[Any, dict[str, Peers]]" = weakref.WeakKeyDictionary()


class Peers:
    """The whole of a group, or two of its ranks. A thread holds `lock` while it makes a call."""

    def __init__(self, group: Any, name: str, members: list[int]) -> None:
        self.members, self.rank = members, members.index(dist.get_rank())
        self.lock, self.worker = threading.Lock(), Worker()
        self._name, self._store = name, group.get_group_store()
        backends = str(dist.get_backend_config(group))
        self._has_nccl = "cuda:nccl" in backends or "cuda:widelane" in backends
        self._takes_host = "cpu:" in backends
        backend = group._get_backend(_HOST if self._takes_host else torch.device("cuda"))
        options = getattr(backend, "options", None)
        self._timeout: float = getattr(options, "_timeout", dist.default_pg_timeout).total_seconds()
        self._has_met = False
        self._failure: Error | None = None
        self._communicator: Communicator | None = None
        self._networks: dict[torch.device, Network] = {}

    @staticmethod
    def of(group: Any, peer: int | None = None, purpose: str = "calls") -> "Peers":
        """Ranks are global, as in torch's calls. Each `purpose` has transports of its own."""
        if not dist.is_initialized():
            raise Error(
                "there is no process group: call torch.distributed.init_process_group first"
            )
        rank = dist.get_rank()
        if dist.get_rank(group) < 0:
            raise Error(f"rank {rank} is not in the group")
        group = cast(Any, group or dist.group.WORLD)
        members = dist.get_process_group_ranks(group)
        if peer is not None:
            if peer == rank or peer not in members:
                raise Error(f"rank {peer!r} is not another rank of the group")
            members = sorted([rank, int(peer)])
            purpose = f"between {members[0]} and {members[1]}"
        with _lock:
            known = _by_group.setdefault(group, {})
            if purpose not in known:
                known[purpose] = Peers(group, purpose, members)
            return known[purpose]

    def transport(self, device: torch.device, codec: Codec) -> Transport:
        """All ranks ask at the same point, since it may have to be set up."""
        if self._failure is not None:
            raise self._failure
        try:
            if not self._has_met:
                self._communicator, self._has_met = share_memory(self._meet("memory")), True
            if self._communicator is not None and codec.runs_in_graph:
                return self._communicator
            wire = self._wire_for(device)
            if wire not in self._networks:
                self._networks[wire] = use_network(self._meet(wire.type), wire)
            return self._networks[wire]
        except BaseException as cause:
            # A rank that tried again would meet the others at another of their calls.
            self._failure = Error(f"the ranks could not connect: {cause}")
            raise

    def agree(self, description: str, device: torch.device) -> None:
        """Raises on every rank unless all describe the same call. They may go on afterwards."""
        if len(self.members) == 1:
            return
        place = _HOST if self._takes_host else self._wire_for(device)
        transport = self.transport(place, _RAW.codec)
        if isinstance(transport, Communicator):
            place = _HOST
        elif self._takes_host and self._has_nccl:
            description += f" on {'a GPU' if device.type == 'cuda' else 'the CPU'}"
        text = description.encode()[:_DESCRIPTION_BYTES].ljust(_DESCRIPTION_BYTES)
        own = torch.frombuffer(bytearray(text), dtype=torch.uint8).to(place)
        found = own.new_empty(len(self.members), _DESCRIPTION_BYTES)
        with self.naming_ranks():
            transport.all_gather(own, found.unbind(), _RAW)
        for member, theirs in zip(self.members, found.cpu(), strict=True):
            if not torch.equal(theirs, own.cpu()):
                raise Error(
                    f"the ranks disagree: rank {self.members[self.rank]} has {description}, and "
                    f"rank {member} has {bytes(theirs.tolist()).decode(errors='replace').strip()}"
                )

    @contextlib.contextmanager
    def naming_ranks(self) -> Iterator[None]:
        """A transport counts its ranks from 0, so its errors are given the global ones."""
        try:
            yield
        except Error as error:
            if self.members != list(range(len(self.members))):
                error.args = (f"{error} (counting from 0 among the ranks {self.members})",)
            raise

    def _wire_for(self, device: torch.device) -> torch.device:
        if not self._has_nccl or (self._takes_host and device.type != "cuda"):
            return _HOST
        return (
            device if device.type == "cuda" else torch.device("cuda", torch.cuda.current_device())
        )

    def _meet(self, topic: str) -> Meeting:
        name = f"{self._name}/{topic}"
        return Meeting(self._store, name, self.rank, len(self.members), self._timeout)
