"""Queues the decoding of one model's weights, wherever their frames are, and verifies it later."""

import ctypes
import itertools
from collections.abc import Sequence

import torch

from ... import _torch
from ..._arguments import CPU
from ..._native import DecodePlan, View
from .frames import Coded, Extent, Form, Segment, aligned, plan_decoding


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

    def prepare(self, form: Form, coded: Coded, statuses: View) -> list[Segment]:
        """Plans the decoding of a whole weight, and makes room for that."""
        size = form.workspace_bytes(coded.codec, self._index)
        if size > self._workspace_bytes:
            self._workspace_bytes = size
            self._workspaces.clear()
        return [Segment(form, coded, frames, statuses, self._index) for frames in form.segments]

    def decode(self, plan: DecodePlan, source: int, target: int) -> None:
        """Queues the decoding of the frames at `source`, for the weight that starts at `target`."""
        stream = _torch.current_stream(self._index)
        if stream not in self._workspaces:
            memory = torch.empty(self._workspace_bytes, dtype=torch.uint8, device=self._device)
            self._workspaces[stream] = _torch.view_in_place(memory)
        self._unverified_streams.add(stream)
        self.decoded_bytes += plan.queue(source, target, self._workspaces[stream], stream)

    def decode_chosen(
        self, form: Form, coded: Coded, statuses: View, target: int, frames: Sequence[int]
    ) -> None:
        """Like decode(), for any of a weight's frames. Those on the host are copied first."""
        data, extents = coded.data, [coded.extents[frame] for frame in frames]
        if data.device != self._device:
            *offsets, size = itertools.accumulate((aligned(e - s) for s, e in extents), initial=0)
            data = torch.empty(size, dtype=torch.uint8, device=self._device)
            copies = [Extent(at, at + e - s) for at, (s, e) in zip(offsets, extents, strict=True)]
            for copy, (start, end) in zip(copies, extents, strict=True):
                data[copy.start : copy.end].copy_(coded.data[start:end], non_blocking=True)
            extents = copies
            self.selected_bytes += size
        plan = plan_decoding(form, coded.codec, frames, extents, statuses, self._index)
        self.decode(plan, data.data_ptr(), target)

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
