"""Queues the decoding of one model's weights, wherever their frames are, and verifies it later."""

import ctypes
import itertools
from collections.abc import Sequence

import torch

from ... import _native, _torch
from ..._arguments import CPU
from ..._native import View
from .frames import Coded, Form, aligned, bytes_view


class Decoder:
    def __init__(self, device: torch.device, frames: int) -> None:
        """`frames` is the number of frames in all weights."""
        self._device = device
        self._index = CPU if device.index is None else device.index
        # A decoder writes here only when it fails.
        pinned = self._index != CPU
        self._statuses = torch.zeros(frames, dtype=torch.int32, device="cpu", pin_memory=pinned)
        self._claimed = self._workspace_bytes = 0
        #: By stream, since launches on one stream can share it.
        self._workspaces: dict[int, View] = {}
        self._unverified_streams: set[int] = set()
        self.decoded_bytes = self.selected_bytes = 0

    def admit(self, form: Form) -> tuple[slice, View]:
        """Returns a new weight's place among the statuses, and a view of those."""
        own = slice(self._claimed, self._claimed + form.frames)
        self._claimed = own.stop
        assert self._claimed <= len(self._statuses)
        return own, _torch.view_in_place(self._statuses[own])

    def make_room_for(self, form: Form, coded: Coded) -> None:
        size = form.workspace_bytes(coded.codec, self._index)
        if size > self._workspace_bytes:
            self._workspace_bytes = size
            self._workspaces.clear()

    def sources_in_place(self, coded: Coded, frames: Sequence[int]) -> list[View]:
        return coded.views(
            frames, coded.data.data_ptr() + coded.extents[frames[0]].start, self._index
        )

    def decode_copy(
        self,
        form: Form,
        coded: Coded,
        statuses: View,
        target: int,
        frames: Sequence[int],
        address: int,
    ) -> None:
        """Like decode(), for consecutive frames that have been copied to `address`."""
        self.decode(
            form, coded, statuses, target, frames, coded.views(frames, address, self._index)
        )

    def fetch_and_decode(
        self, form: Form, coded: Coded, statuses: View, target: int, frames: Sequence[int]
    ) -> None:
        """Like decode(), for chosen frames on the host. They are copied first."""
        extents = [coded.extents[frame] for frame in frames]
        *offsets, size = itertools.accumulate((aligned(e - s) for s, e in extents), initial=0)
        staging = torch.empty(size, dtype=torch.uint8, device=self._device)
        sources = []
        for offset, (start, end) in zip(offsets, extents, strict=True):
            staging[offset : offset + end - start].copy_(coded.data[start:end], non_blocking=True)
            sources.append(bytes_view(staging.data_ptr() + offset, end - start, self._index))
        self.decode(form, coded, statuses, target, frames, sources)
        self.selected_bytes += size

    def failures(self) -> list[int]:
        """Waits for what has been queued. Returns the statuses and clears them, if any is set."""
        while self._unverified_streams:
            handle = self._unverified_streams.pop()
            if handle != 0:
                torch.cuda.ExternalStream(handle, self._device).synchronize()
            elif self._index != CPU:
                torch.cuda.default_stream(self._device).synchronize()
        # No torch operator is used, since a tracer or another dispatch mode would see it.
        address, size = self._statuses.data_ptr(), self._statuses.nbytes
        found = ctypes.string_at(address, size) if size else b""
        if found == bytes(size):
            return []
        ctypes.memset(address, 0, size)
        return memoryview(found).cast("i").tolist()

    def decode(
        self,
        form: Form,
        coded: Coded,
        statuses: View,
        target: int,
        frames: Sequence[int],
        sources: list[View],
    ) -> None:
        """Queues the decoding of these frames, for the weight that starts at `target`."""
        stream = _torch.current_stream(self._index)
        if stream not in self._workspaces:
            memory = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._device)
            self._workspaces[stream] = _torch.view_in_place(memory)
        targets = form.views(frames, target, self._index)
        _native.decode_into(
            sources, targets, statuses, self._workspaces[stream], coded.codec, stream
        )
        self._unverified_streams.add(stream)
        self.decoded_bytes += form.bytes_in(frames)
