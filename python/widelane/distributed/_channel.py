"""Carries frames between the ranks of a process group."""

import hashlib
import os
import struct
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist

from .. import _native, _torch
from .._fetch import to_host
from .._native import Codec, Error
from ._neighbours import ROUND_BYTES, Neighbour, Outbox

_DESCRIPTION_BYTES, _DIGEST_BYTES = 256, 16
_NETWORK_PIECE_BYTES, _LEAST_PIECE_BYTES = 4 << 20, 1 << 20
# Announces a frame: its size, and its offset in the sender's outbox. The offset is _NOT_THERE if
# the frame is sent through the process group instead.
_NOTICE, _NOT_THERE = struct.Struct("<qq"), -1
#: One frame for each rank.
Frames = dict[int, _native.Frame]


@dataclass
class PeerState:
    outbox: Outbox = field(default_factory=Outbox)
    handshaken: set[int] = field(default_factory=set)
    near: dict[int, Neighbour] = field(default_factory=dict)


_by_group: "weakref.WeakKeyDictionary[Any, PeerState]" = weakref.WeakKeyDictionary()


class Channel:
    """A connection to one `peer`, or to the whole group. Ranks are global, as in torch's calls.

    A peer is "near" if it is on this host and its frames can be read from shared memory.
    """

    def __init__(self, group: Any, device: torch.device, peer: int | None) -> None:
        if not dist.is_initialized():
            raise Error(
                "there is no process group: call torch.distributed.init_process_group first"
            )
        self.rank = dist.get_rank()
        if dist.get_rank(group) < 0:
            raise Error(f"rank {self.rank} is not in the group")
        self._group = cast(Any, group or dist.group.WORLD)
        self.ranks: list[int] = dist.get_process_group_ranks(self._group)
        others = [rank for rank in self.ranks if rank != self.rank]
        if peer is not None and peer not in others:
            raise Error(f"rank {peer!r} is not another rank of the group")
        self.peers = others if peer is None else [peer]
        self._on_gpu = device.type == "cuda"
        takes_host = "cpu:" in dist.get_backend_config(group)
        self._wire_device = torch.device("cpu") if takes_host else device
        options = getattr(self._group._get_backend(self._wire_device), "options", None)
        self._timeout_seconds = getattr(
            options, "_timeout", dist.default_pg_timeout
        ).total_seconds()

        if self._group not in _by_group:
            _by_group[self._group] = PeerState()
        known = _by_group[self._group]
        self._outbox, self._near = known.outbox, known.near
        self._handshake([rank for rank in self.peers if rank not in known.handshaken])
        known.handshaken.update(self.peers)
        self.is_near = bool(self.peers) and all(rank in self._near for rank in self.peers)
        self.piece_bytes = _NETWORK_PIECE_BYTES
        if self.is_near:
            self.piece_bytes = max(ROUND_BYTES // len(self.peers), _LEAST_PIECE_BYTES)

    def agree(self, description: str) -> None:
        """Checks that all ranks describe the same call, and raises on every rank if they do not.

        Mismatched calls would otherwise hang.
        """
        way = "shared pieces" if self.is_near else "pieces"
        text = f"{description}, in {way} of {self.piece_bytes >> 10} KiB".encode()
        digest = hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest()
        mine = (digest + text).ljust(_DESCRIPTION_BYTES)[:_DESCRIPTION_BYTES]
        for peer, found in self._exchange(dict.fromkeys(self.peers, mine)).items():
            if found != mine:
                theirs = found[_DIGEST_BYTES:].decode(errors="replace").strip()
                raise Error(
                    f"the ranks disagree: rank {self.rank} has {text.decode()}, and rank {peer} "
                    f"has {theirs}"
                )

    def encode(
        self,
        piece: torch.Tensor,
        codec: Codec,
        readers: Sequence[int],
        restored: torch.Tensor | None,
    ) -> _native.Frame:
        """Encodes a piece, for a `produce` callback. The frame lasts until its round is consumed.

        `restored`, which may be the piece itself, receives what the readers will decode.
        """
        is_shared = codec.runs_in_graph and any(rank in self._near for rank in readers)
        frame = self._outbox.encode(piece, codec, restored) if is_shared else None
        if frame is None:
            frame = to_host(piece, codec)
            if restored is not None:
                decode(frame, restored)
        return frame

    def rounds(
        self,
        count: int,
        produce: Callable[[int], Frames],
        sources: Sequence[int],
        consume: Callable[[int, Frames], object],
    ) -> None:
        """Runs `count` rounds, each of which sends `produce`'s frames and receives one per source.

        The rounds are pipelined: the previous round goes to `consume` while this one is in flight.
        """
        under_way: Callable[[], Frames] | None = None
        for number in range(count + 1):
            before, under_way = under_way, None
            if number < count:
                self._outbox.next_round()
                under_way = self._start(produce(number), sources)
            if before is not None:
                consume(number - 1, before())
        # A barrier with the near peers. The next call may involve other ranks, and would overwrite
        # frames in the outbox that these peers are still reading.
        self._exchange({rank: b"." for rank in self.peers if rank in self._near})

    def _handshake(self, new_peers: Sequence[int]) -> None:
        if not new_peers:
            return
        may_share = os.environ.get("WIDELANE_SHARED_MEMORY") != "0"
        candidates = {rank: Neighbour(rank, self._outbox) for rank in new_peers}
        addresses = self._exchange(
            {rank: candidate.address for rank, candidate in candidates.items()}
        )
        mine = {
            rank: bytes([may_share and candidates[rank].connect(addresses[rank])])
            for rank in new_peers
        }
        theirs = self._exchange(mine)
        self._near.update({r: candidates[r] for r in new_peers if any(mine[r]) and any(theirs[r])})

    def _start(self, frames: Frames, sources: Sequence[int]) -> Callable[[], Frames]:
        """Starts a round's sends and receives. Returns a function that waits for its frames."""
        notices, copies, outgoing = dict.fromkeys(self.peers, bytes(_NOTICE.size)), {}, {}
        for rank, frame in frames.items():
            offset = self._outbox.offsets.get(frame) if rank in self._near else None
            notices[rank] = _NOTICE.pack(frame.nbytes, _NOT_THERE if offset is None else offset)
            if offset is None:
                if frame not in copies:
                    copies[frame] = self._tensor_of(frame.borrow())
                outgoing[rank] = copies[frame]
        received = self._exchange(notices)
        places = {rank: _NOTICE.unpack(received[rank]) for rank in sources}
        pinned = self._on_gpu and self._wire_device.type == "cpu"
        incoming = {
            rank: torch.empty(size, dtype=torch.uint8, device=self._wire_device, pin_memory=pinned)
            for rank, (size, offset) in places.items()
            if offset == _NOT_THERE
        }
        works = self._post(outgoing, incoming)

        def finish() -> Frames:
            for work in works:
                work.wait()
            return {
                rank: _native.Frame.view(incoming[rank].cpu().numpy().data)
                if rank in incoming
                else self._near[rank].frame(offset, size, self._on_gpu)
                for rank, (size, offset) in places.items()
            }

        return finish

    def _exchange(self, messages: dict[int, bytes]) -> dict[int, bytes]:
        """Exchanges one small message with each rank. A reply is as long as the message sent."""
        near = [rank for rank in messages if rank in self._near]
        for rank in near:
            self._near[rank].send(messages[rank])
        outgoing = {r: self._tensor_of(text) for r, text in messages.items() if r not in near}
        incoming = {rank: torch.empty_like(tensor) for rank, tensor in outgoing.items()}
        for work in self._post(outgoing, incoming):
            work.wait()
        received = {
            rank: self._near[rank].receive(len(messages[rank]), self._timeout_seconds)
            for rank in near
        }
        return received | {rank: bytes(tensor.tolist()) for rank, tensor in incoming.items()}

    def _tensor_of(self, data: bytes | memoryview) -> torch.Tensor:
        return torch.frombuffer(bytearray(data), dtype=torch.uint8).to(self._wire_device)

    def _post(self, outgoing: dict[int, torch.Tensor], incoming: dict[int, torch.Tensor]) -> Any:
        operations = [
            dist.P2POp(call, tensor, rank, self._group)
            for call, tensors in ((dist.irecv, incoming), (dist.isend, outgoing))
            for rank, tensor in tensors.items()
        ]
        return dist.batch_isend_irecv(operations) if operations else []


def decode(frame: _native.Frame, out: torch.Tensor) -> torch.Tensor:
    device = _torch.device_of(out)
    stream = _torch.current_stream(device)
    view = _torch.view(out, device, stream, False)
    if (frame.dtype, frame.shape) != (view.dtype, view.shape):
        raise Error("another rank sent a frame that belongs to another call")
    _native.decode(frame, out.data_ptr(), device, stream)
    return out
