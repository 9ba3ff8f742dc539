"""Carries frames between the ranks of a process group."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _native
from .._native import Error

_DESCRIPTION_BYTES, _DIGEST_BYTES = 256, 16
#: By rank.
Frames = dict[int, _native.Frame]


class Channel:
    """Ranks are those of the whole world, as in torch's calls."""

    def __init__(self, group: Any, device: torch.device) -> None:
        if not dist.is_initialized():
            raise Error(
                "there is no process group: call torch.distributed.init_process_group first"
            )
        self.group, self.rank = group, dist.get_rank()
        if dist.get_rank(group) < 0:
            raise Error(f"rank {self.rank} is not in the group")
        self.ranks: list[int] = dist.get_process_group_ranks(group or dist.group.WORLD)
        self.others = [rank for rank in self.ranks if rank != self.rank]
        self._pins = device.type == "cuda"
        takes_host = "cpu:" in dist.get_backend_config(group)
        self._carrier = torch.device("cpu") if takes_host else device

    def agree(self, description: str, peers: Sequence[int]) -> None:
        """Raises on every rank unless all describe the same call, which would otherwise hang."""
        text = description.encode()
        digest = hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest()
        mine = (digest + text).ljust(_DESCRIPTION_BYTES)[:_DESCRIPTION_BYTES]
        sent = torch.frombuffer(bytearray(mine), dtype=torch.uint8)
        for peer, found in self._swap(dict.fromkeys(peers, sent), peers, sent).items():
            if not torch.equal(found, sent):
                theirs = bytes(found[_DIGEST_BYTES:].tolist()).decode(errors="replace").strip()
                raise Error(
                    f"the ranks disagree: rank {self.rank} has {description}, and rank {peer} has "
                    f"{theirs}"
                )

    def rounds(
        self,
        count: int,
        produce: Callable[[int], Frames],
        sources: Sequence[int],
        consume: Callable[[int, Frames], object],
    ) -> None:
        """In each round, sends what `produce` gives, and hands a frame of each source to `consume`.

        While one round is under way, the one before is consumed and the next produced.
        """
        under_way: tuple[list[Any], dict[int, torch.Tensor]] | None = None
        for number in range(count + 1):
            before, under_way = under_way, None
            if number < count:
                under_way = self._start(produce(number), sources)
            if before is not None:
                for work in before[0]:
                    work.wait()
                buffers = {rank: t.cpu().numpy().data for rank, t in before[1].items()}
                consume(number - 1, {rank: _native.Frame.view(b) for rank, b in buffers.items()})

    def _start(
        self, frames: Frames, sources: Sequence[int]
    ) -> tuple[list[Any], dict[int, torch.Tensor]]:
        sizes = {rank: torch.tensor([frame.nbytes], device="cpu") for rank, frame in frames.items()}
        found = self._swap(sizes, sources, torch.zeros(1, dtype=torch.int64, device="cpu"))
        pinned = self._pins and self._carrier.type == "cpu"
        incoming = {
            rank: torch.empty(int(size), dtype=torch.uint8, device=self._carrier, pin_memory=pinned)
            for rank, size in found.items()
        }
        copies = {
            frame: torch.frombuffer(bytearray(frame.borrow()), dtype=torch.uint8).to(self._carrier)
            for frame in set(frames.values())
        }
        return self._post(
            {rank: copies[frame] for rank, frame in frames.items()}, incoming
        ), incoming

    def _swap(
        self, outgoing: dict[int, torch.Tensor], sources: Sequence[int], like: torch.Tensor
    ) -> dict[int, torch.Tensor]:
        incoming = {rank: torch.empty_like(like, device=self._carrier) for rank in sources}
        for work in self._post({r: t.to(self._carrier) for r, t in outgoing.items()}, incoming):
            work.wait()
        return {rank: t.cpu() for rank, t in incoming.items()}

    def _post(self, outgoing: dict[int, torch.Tensor], incoming: dict[int, torch.Tensor]) -> Any:
        operations = [
            dist.P2POp(call, tensor, rank, self.group)
            for call, tensors in ((dist.irecv, incoming), (dist.isend, outgoing))
            for rank, tensor in tensors.items()
        ]
        return dist.batch_isend_irecv(operations) if operations else []
