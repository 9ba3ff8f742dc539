"""Copies streamed weights into a ring buffer on the GPU, ahead of their use.

The host never waits. The copy stream waits for the kernel that last read a part of the ring, and
that kernel's stream waits for the copy.
"""

import collections
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from . import calls
from .frames import Coded, Form, aligned
from .order import Order, Use


@dataclass
class _Slot:
    coded: Coded
    segment: int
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
        self._stream.wait_stream(torch.cuda.current_stream(device))
        self._ring.record_stream(self._stream)
        self.address, self.size = self._ring.data_ptr(), size

    def copy(self, source: torch.Tensor, offset: int, readers: list[Any]) -> Any:
        """Queues a copy after these events, and returns the event of its end."""
        for event in readers:
            self._stream.wait_event(event)
        with torch.cuda.stream(self._stream):
            self._ring[offset : offset + len(source)].copy_(source, non_blocking=True)
        return self._stream.record_event()

    def read(self, copied: Any, queue_reader: Callable[[], None]) -> Any:
        """Queues a reader on the current stream after a copy, and returns the event of its end."""
        stream = torch.cuda.current_stream(self._device)
        stream.wait_event(copied)
        queue_reader()
        return stream.record_event()


class Prefetcher:
    def __init__(
        self, engine: CopyEngine, find: Callable[[int], tuple[Form, Coded] | None]
    ) -> None:
        """`find` gives a weight's frames by its number, or None if it is no longer streamed."""
        self._engine, self._find = engine, find
        self._order = Order()
        self._waiting: collections.deque[_Slot] = collections.deque()
        self._used: collections.deque[_Slot] = collections.deque()
        self._end = 0
        #: The next segment to copy, if one is expected.
        self._next: tuple[Use, int] | None = None
        self.copied_bytes = self.misses = 0

    def fetch(
        self, number: int, form: Form, coded: Coded, decode: Callable[[Sequence[int], int], None]
    ) -> None:
        """Calls decode(frames, address of the first) for each segment of the weight."""
        use = self._order.observe(number, calls.call_number())
        while self._waiting and (self._waiting[0].coded, self._waiting[0].segment) != (coded, 0):
            self._waiting.popleft()  # Its block was skipped, or the guess was wrong.
        if not self._waiting:
            self.misses += 1
            self._next = use, 0
            self._fill()
        try:
            for frames in form.segments:
                self._read(frames, decode)
        except BaseException:
            self.forget_copies()
            raise

    def forget_copies(self) -> None:
        self._waiting.clear()
        self._next = None

    def _read(self, frames: Sequence[int], decode: Callable[[Sequence[int], int], None]) -> None:
        slot = self._waiting[0]
        address = self._engine.address + slot.position % self._engine.size
        slot.event = self._engine.read(slot.event, lambda: decode(frames, address))
        self._used.append(self._waiting.popleft())
        self._fill()

    def _fill(self) -> None:
        size = self._engine.size
        for coded, segment, source in self._expected():
            position = self._end
            if position % size + len(source) > size:
                position += -position % size
            end = position + aligned(len(source))
            if self._waiting and end - size > self._waiting[0].position:
                return
            readers = []
            while self._used and self._used[0].position < end - size:
                readers.append(self._used.popleft().event)
            event = self._engine.copy(source, position % size, readers)
            self._waiting.append(_Slot(coded, segment, position, event))
            self._end = end
            self.copied_bytes += len(source)

    def _expected(self) -> Iterator[tuple[Coded, int, torch.Tensor]]:
        """The segments to copy. Each counts as taken once the one after it is asked for."""
        while self._next is not None and (found := self._find(self._next[0].weight)) is not None:
            (use, segment), (form, coded) = self._next, found
            start, end = coded.extent_of(form.segments[segment])
            yield coded, segment, coded.data[start:end]
            if segment + 1 < len(form.segments):
                self._next = use, segment + 1
            else:
                later = self._order.after(use)
                self._next = None if later is None else (later, 0)
