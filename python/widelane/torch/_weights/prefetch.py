"""Copies streamed weights into a ring buffer on the GPU, ahead of their use.

The host never waits. The copy stream waits for the kernel that last read a part of the ring, and
that kernel's stream waits for the copy.
"""

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ... import _torch
from ..._native import DecodePlan
from . import calls
from .frames import Segment, aligned
from .order import Order, Use


@dataclass(slots=True)
class _Slot:
    segment: Segment
    #: Positions only grow. The offset in the ring is this modulo its size.
    position: int
    #: The event after the slot's copy, and then the one after its decoding.
    event: Any


class CopyEngine:
    """The ring's memory, and the stream that fills it."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._device = device
        with torch.inference_mode(False):
            self._ring = torch.empty(size, dtype=torch.uint8, device=device)
        self._stream = torch.cuda.Stream(device)
        self._reading = torch.cuda.current_stream(device)
        self._idle_events: list[Any] = []
        self._stream.wait_stream(self._reading)
        self._ring.record_stream(self._stream)
        self.address, self.size = self._ring.data_ptr(), size

    # These two run for each streamed weight, so they avoid the helpers of torch.cuda, which take
    # longer than all the rest.

    def copy(self, source: torch.Tensor, offset: int, readers: list[Any]) -> Any:
        """Queues a copy after these events, which it takes over. Returns the event of its end."""
        stream = self._stream
        for reader in readers:
            reader.wait(stream)
        self._idle_events += readers
        with stream:
            self._ring[offset : offset + source.numel()].copy_(source, non_blocking=True)
        event = self._idle_events.pop() if self._idle_events else torch.cuda.Event()
        event.record(stream)
        return event

    def read(self, copied: Any, queue_reader: Callable[..., None], *arguments: Any) -> Any:
        """Queues a reader on the current stream after a copy, and returns the event of its end."""
        handle = _torch.current_stream(self._device.index)
        if handle != self._reading.cuda_stream:
            self._reading = torch.cuda.current_stream(self._device)
        copied.wait(self._reading)
        queue_reader(*arguments)
        copied.record(self._reading)
        return copied


class Prefetcher:
    def __init__(
        self,
        engine: CopyEngine,
        find: Callable[[int], list[Segment] | None],
        decode: Callable[[DecodePlan, int, int], None],
    ) -> None:
        """`find` gives a weight's segments by its number, or None if it is no longer streamed."""
        self._engine, self._find, self._decode = engine, find, decode
        self._order = Order()
        self._waiting: collections.deque[_Slot] = collections.deque()
        self._used: collections.deque[_Slot] = collections.deque()
        self._end = 0
        #: The next segment to copy, if one is expected.
        self._next: tuple[Use, int] | None = None
        self.copied_bytes = self.misses = 0

    def fetch(self, number: int, segments: list[Segment], target: int) -> None:
        """Calls decode(plan, address in the ring, target) for each segment of the weight."""
        use = self._order.observe(number, calls.call_number())
        while self._waiting and self._waiting[0].segment is not segments[0]:
            self._waiting.popleft()  # Its block was skipped, or the guess was wrong.
        if not self._waiting:
            self.misses += 1
            self._next = use, 0
            self._fill()
        try:
            for _ in segments:
                self._read(target)
        except BaseException:
            self.forget_copies()
            raise

    def forget_copies(self) -> None:
        self._waiting.clear()
        self._next = None

    def _read(self, target: int) -> None:
        slot = self._waiting[0]
        address = self._engine.address + slot.position % self._engine.size
        slot.event = self._engine.read(slot.event, self._decode, slot.segment.plan, address, target)
        self._used.append(self._waiting.popleft())
        self._fill()

    def _fill(self) -> None:
        """Copies the segments that are expected next, for as long as the ring has room."""
        ring = self._engine.size
        while self._next is not None and (segments := self._find(self._next[0].weight)):
            use, index = self._next
            segment, position = segments[index], self._end
            if position % ring + segment.size > ring:
                position += -position % ring
            end = position + aligned(segment.size)
            if self._waiting and end - ring > self._waiting[0].position:
                return
            readers = []
            while self._used and self._used[0].position < end - ring:
                readers.append(self._used.popleft().event)
            event = self._engine.copy(segment.data, position % ring, readers)
            self._waiting.append(_Slot(segment, position, event))
            self._end = end
            self.copied_bytes += segment.size
            if index + 1 < len(segments):
                self._next = use, index + 1
            else:
                later = self._order.after(use)
                self._next = None if later is None else (later, 0)
