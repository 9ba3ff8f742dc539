"""The transport between ranks on one host: frames in shared memory, and signals over pipes.

A peer opens both through /proc/PID/fd, so they have no name that could outlive a process, and need
no room in /dev/shm.
"""

import mmap
import os
import secrets
import select
import stat
import struct
import weakref
from pathlib import Path

import torch

from .. import _native, _torch
from .._native import Codec, Error

#: What one round sends at most, to all ranks together.
ROUND_BYTES = 16 << 20
# The outbox is a ring of three slots, one per round, because a round is written while the two
# before it may still be read.
_SLOTS, _SLOT_BYTES = 3, ROUND_BYTES + (1 << 20)
_ALIGNMENT = 256
_ADDRESS = struct.Struct("<16sqqq")
_PORTABLE = 1  # cudaHostRegisterPortable


class _Region:
    def __init__(self, descriptor: int) -> None:
        self.memory = mmap.mmap(descriptor, _SLOTS * _SLOT_BYTES)
        self.tensor = torch.frombuffer(self.memory, dtype=torch.uint8)
        self._is_pinned = False

    def pin(self) -> None:
        if self._is_pinned:
            return
        runtime, tensor = torch.cuda.cudart(), self.tensor
        if int(runtime.cudaHostRegister(tensor.data_ptr(), tensor.nbytes, _PORTABLE)):
            raise Error(f"the system refused to pin {tensor.nbytes >> 20} MiB that ranks share")
        self._is_pinned = True
        weakref.finalize(self, lambda: runtime.cudaHostUnregister(tensor.data_ptr())).atexit = False

    def frame(self, offset: int, size: int) -> _native.Frame:
        return _native.Frame.view(memoryview(self.memory)[offset : offset + size])


class Outbox:
    """The shared memory for this rank's frames. Each is overwritten three rounds later."""

    def __init__(self) -> None:
        self.token = secrets.token_bytes(16)
        self.descriptor = os.memfd_create(_name(self.token))
        weakref.finalize(self, os.close, self.descriptor)
        os.ftruncate(self.descriptor, _SLOTS * _SLOT_BYTES)
        self._region = _Region(self.descriptor)
        self._slot = self._used = 0
        #: The offset in shared memory of each frame of this round.
        self.offsets: dict[_native.Frame, int] = {}

    def next_round(self) -> None:
        self._slot, self._used, self.offsets = (self._slot + 1) % _SLOTS, 0, {}

    def encode(
        self, piece: torch.Tensor, codec: Codec, restored: torch.Tensor | None
    ) -> _native.Frame | None:
        """Encodes a piece into this round's slot, or returns None if the slot has no room left.

        `restored` receives what the frame decodes to.
        """
        device = _torch.device_of(piece)
        stream = _torch.current_stream(device)

        def view(tensor: torch.Tensor) -> _native.View:
            return _torch.view(tensor, _torch.device_of(tensor), stream, True)

        source = view(piece)
        room = _native.max_frame_bytes(source, codec)
        if self._used + room > _SLOT_BYTES:
            return None
        if piece.is_cuda:
            self._region.pin()
        offset = self._slot * _SLOT_BYTES + self._used
        place = self._region.tensor[offset : offset + room]
        # On a GPU, encode into device memory and then copy the frame out, so that the copy engine
        # waits for the link instead of the SMs.
        coded = piece.new_empty(room, dtype=torch.uint8) if piece.is_cuda else place
        length = piece.new_empty(1, dtype=torch.int64)
        frames = [view(coded)]
        workspace = view(coded.new_empty(_native.workspace_bytes([source], codec)))
        _native.encode_into([source], frames, view(length), workspace, codec, stream)
        if restored is not None:
            # The status is never read, because nothing can have damaged the frame.
            status = view(piece.new_empty(1, dtype=torch.int32))
            _native.decode_into(frames, [view(restored)], status, workspace, codec, stream)
        size = room if codec.knows_size else int(length)
        if piece.is_cuda:
            place[:size].copy_(coded[:size])
        self._used += size + -size % _ALIGNMENT
        frame = self._region.frame(offset, size)
        self.offsets[frame] = offset
        return frame


class Neighbour:
    """A connection to another rank on this host.

    Each of the two ranks makes one, and passes its `address` to the other's `connect`.
    """

    def __init__(self, rank: int, outbox: Outbox) -> None:
        self._rank = rank
        self._descriptors = list(os.pipe())
        weakref.finalize(self, _close, self._descriptors)
        self.address = _ADDRESS.pack(
            outbox.token, os.getpid(), outbox.descriptor, self._descriptors[0]
        )

    def connect(self, address: bytes) -> bool:
        token, process, memory, pipe = _ADDRESS.unpack(address)
        memory, pipe = (Path(f"/proc/{process}/fd/{number}") for number in (memory, pipe))
        try:
            # If the peer is on another host, this pid and these descriptors belong to an unrelated
            # process. The random token in the memfd's name shows which it is.
            if _name(token) not in str(memory.readlink()) or not stat.S_ISFIFO(pipe.stat().st_mode):
                return False
            with memory.open("r+b") as file:
                self._region = _Region(file.fileno())
            self._descriptors.append(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK))
        except OSError:
            return False
        self._poller = select.poll()
        self._poller.register(self._descriptors[2], select.POLLIN)
        return True

    def send(self, message: bytes) -> None:
        os.write(self._descriptors[1], message)

    def receive(self, size: int, seconds: float) -> bytes:
        if not self._poller.poll(min(1000 * seconds, 2**31 - 1)):
            raise Error(f"rank {self._rank} has not answered for {seconds:g} s")
        message = os.read(self._descriptors[2], size)
        if len(message) != size:
            raise Error(f"rank {self._rank} has ended, or has left the call")
        return message

    def frame(self, offset: int, size: int, for_gpu: bool) -> _native.Frame:
        if for_gpu:
            self._region.pin()
        return self._region.frame(offset, size)


def _name(token: bytes) -> str:
    return f"widelane-{token.hex()}"


def _close(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)
