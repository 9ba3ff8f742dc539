"""Where one model's coded weights are, and reading and rewriting them there."""

import dataclasses
import functools
import itertools
import threading
import weakref
from collections.abc import Sequence

import torch
from torch.utils.dlpack import from_dlpack

from ... import _native, _torch
from ..._load import some_of
from ..._native import Codec, Error, FormatError
from . import calls, loans
from .arena import Arena
from .budget import Budget
from .frames import ALIGNMENT, RAW, Coded, Form, aligned, decode, encode
from .prefetch import CopyEngine, Prefetcher

# A weight that shrinks by less than this is not worth decoding.
_LEAST_SAVING = 1 / 16

_numbers = itertools.count()
#: Every weight that is alive, by its number, which is all that a compiled graph knows of it.
WEIGHTS: "weakref.WeakValueDictionary[int, Weight]" = weakref.WeakValueDictionary()


class Weight:
    """The values of one parameter or buffer. They are in `coded`, or else in `raw`."""

    def __init__(self, residency: "Residency", name: str, form: Form, coded: Coded) -> None:
        self.residency, self.name, self.form = residency, name, form
        self.coded: Coded | None = coded
        self.raw: torch.Tensor | None = None
        self.number = next(_numbers)
        self.writes = 0
        self.first_status = residency.claim_statuses(form.frames)
        WEIGHTS[self.number] = residency.weights[self.number] = self

    @property
    def coded_bytes(self) -> int:
        return 0 if self.coded is None else len(self.coded.data)

    @property
    def is_streamed(self) -> bool:
        return self.coded is not None and self.coded.data.device != self.residency.device


class Residency:
    """It holds no weight alive, so a model's memory is freed with the model."""

    def __init__(self, device: torch.device, codec: Codec, budget: Budget, frames: int) -> None:
        self.device, self.codec, self.budget = device, codec, budget
        self.weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
        self.prefetcher: Prefetcher | None = None
        self.decoded_bytes = self.selected_bytes = 0
        #: What the weights take that could have been coded, and had room to stay raw.
        self.raw_bytes = 0
        self._is_cuda = device.type == "cuda"
        self._arena = Arena(device) if self._is_cuda else None
        # Decoders write here only when they fail.
        self._statuses = torch.zeros(
            frames, dtype=torch.int32, device="cpu", pin_memory=self._is_cuda
        )
        self._claimed = 0
        self._unverified_streams: set[int] = set()
        self.lock = threading.RLock()

    def claim_statuses(self, count: int) -> int:
        self._claimed += count
        assert self._claimed <= len(self._statuses)
        return self._claimed - count

    def encode(self, form: Form, data: torch.Tensor, codec: Codec) -> Coded:
        """The result is in scratch memory on the device, until place() moves it."""
        coded = encode(form, data, codec)
        if not codec.is_raw and len(coded.data) > form.nbytes * (1 - _LEAST_SAVING):
            del coded
            coded = encode(form, data, RAW)
        return coded

    def place(self, coded: Coded, streamed: bool, coming: int = 0) -> Coded:
        return dataclasses.replace(coded, data=self.keep(coded.data, streamed, coming))

    def keep(self, data: torch.Tensor, streamed: bool, coming: int = 0) -> torch.Tensor:
        """Copies bytes to lasting memory. `coming` is how much more is going to stay on the GPU."""
        if streamed:
            kept = from_dlpack(_native.pinned_bytes(len(data), self.device.index))
        elif self._arena is not None:
            kept = self._arena.allocate(len(data), coming)
        else:
            kept = torch.empty_like(data)
        kept.copy_(data)
        self._wait()
        return kept

    def move(self, weight: Weight, streamed: bool) -> None:
        assert weight.coded is not None
        weight.coded = self.place(weight.coded, streamed)

    def spare_bytes(self) -> int:
        """What is left of the budget. It is negative if that is exceeded."""
        weights = list(self.weights.values())
        ring = self.budget.ring_bytes if any(w.is_streamed for w in weights) else 0
        held = sum(w.coded_bytes for w in weights if not w.is_streamed)
        return self.budget.room - self.raw_bytes - ring - held

    def keep_within_budget(self) -> None:
        """Streams the last weights if need be, and keeps a ring only while any is streamed."""
        if not self._is_cuda:
            return
        for weight in reversed(list(self.weights.values())):
            if weight.coded is not None and not weight.is_streamed:
                if self.spare_bytes() >= 0:
                    break
                self.move(weight, streamed=True)
        if not any(weight.is_streamed for weight in self.weights.values()):
            self.prefetcher = None
        elif self.prefetcher is None:
            self.prefetcher = Prefetcher(CopyEngine(self.budget.ring_bytes, self.device), _streamed)

    def read(self, weight: Weight, frames: Sequence[int] | None = None) -> tuple[torch.Tensor, int]:
        """Decodes a weight into new memory. Returns that, and where in it the weight would start.

        With `frames`, which are in order, the rest of the weight is left unwritten. If they are a
        range, the memory holds only those, so the start is negative.
        """
        with self.lock:
            form, coded = weight.form, weight.coded
            if coded is None:
                assert weight.raw is not None
                return weight.raw, 0
            if self._is_cuda and torch.cuda.is_current_stream_capturing():
                raise Error(f"a CUDA graph cannot capture the offloaded weight {weight.name}")
            first, end = 0, form.nbytes
            if isinstance(frames, range):
                # The address keeps its alignment, by which libraries choose their kernels.
                first = frames.start * form.frame_bytes // ALIGNMENT * ALIGNMENT
                end = min(aligned(frames.stop * form.frame_bytes), end)
            out = torch.empty(end - first, dtype=torch.uint8, device=self.device)
            self._decode(weight, coded, frames, out.data_ptr() - first)
            if self._is_cuda:
                self._unverified_streams.add(_torch.current_stream(self.device.index))
        calls.before_returning(self.verify)
        return out, -first

    def _decode(
        self, weight: Weight, coded: Coded, frames: Sequence[int] | None, target: int
    ) -> None:
        form = weight.form
        statuses = self._statuses.data_ptr() + weight.first_status * self._statuses.itemsize

        def decode_from(batch: Sequence[int], sources: Sequence[int]) -> None:
            decode(form, coded, batch, sources, target, statuses, self.device)
            self.decoded_bytes += min(
                len(batch) * form.frame_bytes, form.nbytes - batch[0] * form.frame_bytes
            )

        def decode_run(batch: Sequence[int], address: int) -> None:
            base = address - coded.extents[batch[0]].start
            decode_from(batch, [base + coded.extents[frame].start for frame in batch])

        if not weight.is_streamed:
            for batch in form.segments if frames is None else form.batches(frames):
                decode_run(batch, coded.data.data_ptr() + coded.extents[batch[0]].start)
        elif frames is None:
            assert self.prefetcher is not None
            self.prefetcher.fetch(weight.number, form, coded, decode_run)
        else:
            # Nothing can foresee which frames are chosen, so they are copied in line.
            for batch in form.batches(frames):
                sources = [coded.data[slice(*coded.extents[frame])] for frame in batch]
                staging = torch.empty(
                    sum(aligned(len(s)) for s in sources), dtype=torch.uint8, device=self.device
                )
                offsets = list(itertools.accumulate((aligned(len(s)) for s in sources), initial=0))
                for offset, source in zip(offsets, sources, strict=False):
                    staging[offset : offset + len(source)].copy_(source, non_blocking=True)
                decode_from(batch, [staging.data_ptr() + offset for offset in offsets[:-1]])
                self.selected_bytes += len(staging)
                del staging

    def read_verified(self, weight: Weight) -> torch.Tensor:
        data, _ = self.read(weight)
        self.verify()
        return data

    def write(self, weight: Weight, data: torch.Tensor) -> None:
        """Codes a weight anew. If that fails, the weight keeps its values."""
        with self.lock:
            assert weight.coded is not None
            was_streamed = weight.is_streamed
            # place() waits for the device, so nothing still reads the frames that are dropped.
            weight.coded = self.place(self.encode(weight.form, data, self.codec), was_streamed)
            weight.writes += 1
            loans.recall()
            if was_streamed and self.prefetcher is not None:
                self.prefetcher.forget_copies()
            self.keep_within_budget()

    def make_raw(self, weight: Weight, device: torch.device) -> torch.Tensor:
        """Decodes a weight for good, and returns it as a tensor on that device."""
        with self.lock:
            data = self.read_verified(weight).to(device)
            self._wait()
            weight.raw, weight.coded = data, None
            return weight.form.tensor_in(data)

    def verify(self) -> None:
        """Waits for the decoders that have been queued, and raises if one has failed."""
        with self.lock:
            while self._unverified_streams:
                _stream_of(self._unverified_streams.pop(), self.device).synchronize()
            if not self._statuses.numpy().any():
                return
            statuses = self._statuses.tolist()
            self._statuses.zero_()
        damaged = [
            weight.name
            for weight in self.weights.values()
            if any(statuses[weight.first_status : weight.first_status + weight.form.frames])
        ]
        raise FormatError(
            f"the coded weights {some_of(damaged)} are damaged in memory; load them again"
        )

    def _wait(self) -> None:
        if self._is_cuda:
            torch.cuda.synchronize(self.device)


def _streamed(number: int) -> tuple[Form, Coded] | None:
    weight = WEIGHTS.get(number)
    if weight is None or weight.coded is None or not weight.is_streamed:
        return None
    return weight.form, weight.coded


@functools.lru_cache(maxsize=64)
def _stream_of(handle: int, device: torch.device) -> torch.cuda.Stream:
    if handle == 0:
        return torch.cuda.default_stream(device)
    return torch.cuda.ExternalStream(handle, device)
