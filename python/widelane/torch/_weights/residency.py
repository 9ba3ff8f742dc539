"""Where one model's coded weights are, and reading and rewriting them there."""

import dataclasses
import itertools
import threading
import weakref
from collections.abc import Sequence

import torch
from torch.utils.dlpack import from_dlpack

from ... import _native
from ..._load import some_of
from ..._native import Codec, Error, FormatError, View
from . import calls, loans
from .arena import Arena
from .budget import Budget
from .decoder import Decoder
from .frames import ALIGNMENT, LOSSLESS, RAW, Coded, Form, Segment, aligned, encode
from .prefetch import CopyEngine, Prefetcher

# A weight that shrinks by less than this is not worth decoding.
_LEAST_SAVING = 1 / 16

_numbers = itertools.count()
#: Every weight that is alive, by its number, which is all that a compiled graph knows of it.
WEIGHTS: "weakref.WeakValueDictionary[int, Weight]" = weakref.WeakValueDictionary()


class Weight:
    """The values of one parameter or buffer. They are in `coded`, or after detach() in `raw`."""

    def __init__(
        self,
        residency: "Residency",
        name: str,
        form: Form,
        coded: Coded,
        statuses: tuple[slice, View] | None = None,
    ) -> None:
        self.residency, self.name, self.form = residency, name, form
        self.raw: torch.Tensor | None = None
        self.number = next(_numbers)
        self.writes = 0
        self.own_statuses, self.statuses = statuses or residency.decoder.admit(form)
        self.hold(coded)
        WEIGHTS[self.number] = residency.weights[self.number] = self

    def hold(self, coded: Coded | None) -> None:
        self.segments: list[Segment] = (
            [] if coded is None else self.residency.decoder.prepare(self.form, coded, self.statuses)
        )
        self.coded = coded
        self.coded_bytes = 0 if coded is None else len(coded.data)
        self.is_streamed = coded is not None and coded.data.device != self.residency.device


class Residency:
    """It holds no weight alive, so a model's memory is freed with the model."""

    def __init__(self, device: torch.device, codec: Codec, budget: Budget, frames: int) -> None:
        self.device, self.codec, self.budget = device, codec, budget
        self.weights: weakref.WeakValueDictionary[int, Weight] = weakref.WeakValueDictionary()
        self.prefetcher: Prefetcher | None = None
        #: What the weights take that could have been coded, and had room to stay raw.
        self.raw_bytes = 0
        self._is_cuda = device.type == "cuda"
        self._arena = Arena(device) if self._is_cuda else None
        self.decoder = Decoder(device, frames)
        self.lock = threading.RLock()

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

    def is_in_arena(self, tensor: torch.Tensor) -> bool:
        return self._arena is not None and self._arena.holds(tensor)

    def move(self, weight: Weight, streamed: bool) -> None:
        assert weight.coded is not None
        weight.hold(self.place(weight.coded, streamed))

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
            engine = CopyEngine(self.budget.ring_bytes, self.device)
            self.prefetcher = Prefetcher(engine, _streamed, self.decoder.decode)

    def read(
        self, weight: Weight, span: range | None = None, only: Sequence[int] | None = None
    ) -> tuple[torch.Tensor, int]:
        """Decodes a weight into new memory. Returns that, and where in it the weight would start.

        With a `span` of frames, the memory holds just those, so the start is negative. With `only`,
        which lists frames in order, the rest of the memory is left unwritten.
        """
        with self.lock:
            form, coded = weight.form, weight.coded
            if coded is None:
                assert weight.raw is not None
                return weight.raw, 0
            first, end = 0, form.nbytes
            if span is not None:
                # The address keeps its alignment, by which libraries choose their kernels.
                first = span.start * form.frame_bytes // ALIGNMENT * ALIGNMENT
                end = min(aligned(span.stop * form.frame_bytes), end)
            out = torch.empty(end - first, dtype=torch.uint8, device=self.device)
            self._decode(weight, out.data_ptr() - first, span if only is None else only)
            return out, -first

    def read_whole(
        self, weight: Weight, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor:
        """A faster read() for a coded weight, into a tensor of exactly its size."""
        values = torch.empty_strided(shape, stride, dtype=dtype, device=self.device)
        self._decode(weight, values.data_ptr())
        return values

    def _decode(self, weight: Weight, target: int, frames: Sequence[int] | None = None) -> None:
        """Queues the decoding of a coded weight, or of some of its frames, to the address given."""
        if self._is_cuda and torch._C._cuda_isCurrentStreamCapturing():
            raise Error(f"a CUDA graph cannot capture the offloaded weight {weight.name}")
        with self.lock:
            assert weight.coded is not None
            if frames is not None:
                form, coded = weight.form, weight.coded
                for batch in form.batches(frames):
                    self.decoder.decode_chosen(form, coded, weight.statuses, target, batch)
            elif weight.is_streamed:
                assert self.prefetcher is not None
                self.prefetcher.fetch(weight.number, weight.segments, target)
            else:
                for segment in weight.segments:
                    self.decoder.decode(segment.plan, segment.address, target)
        calls.before_returning(self.verify)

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
            weight.hold(self._recode(weight, data))
            weight.writes += 1
            loans.recall()
            if was_streamed and self.prefetcher is not None:
                self.prefetcher.forget_copies()
            self.keep_within_budget()

    def successor(self, weight: Weight, data: torch.Tensor) -> Weight:
        """A new weight of the same name and form, with these bytes."""
        with self.lock:
            statuses = weight.own_statuses, weight.statuses
            return Weight(self, weight.name, weight.form, self._recode(weight, data), statuses)

    def _recode(self, weight: Weight, data: torch.Tensor) -> Coded:
        codec = LOSSLESS if self.codec.is_lossy else self.codec
        return self.place(self.encode(weight.form, data, codec), weight.is_streamed)

    def make_raw(self, weight: Weight, device: torch.device) -> torch.Tensor:
        """Decodes a weight for good, and returns it as a tensor on that device."""
        with self.lock:
            data = self.read_verified(weight).to(device)
            self._wait()
            weight.raw = data
            weight.hold(None)
            return weight.form.tensor_in(data)

    def verify(self) -> None:
        """Waits for the decoders that have been queued, and raises if one has failed."""
        with self.lock:
            statuses = self.decoder.failures()
        if statuses:
            names = some_of(w.name for w in self.weights.values() if any(statuses[w.own_statuses]))
            raise FormatError(f"the coded weights {names} are damaged in memory; load them again")

    def _wait(self) -> None:
        if self._is_cuda:
            torch.cuda.synchronize(self.device)


def _streamed(number: int) -> list[Segment] | None:
    weight = WEIGHTS.get(number)
    return weight.segments if weight is not None and weight.is_streamed else None
