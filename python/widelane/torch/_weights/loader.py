"""Replaces a model's tensors one at a time, and can put them all back."""

from collections.abc import Callable

import torch

from ..._progress import progress
from .frames import aligned, bytes_of, decode_whole
from .inventory import Entry
from .placement import HEADROOM, Claim, Place, Placer
from .residency import Residency, Weight
from .tensor import CodedTensor, LinearWeight, exchange

_HOST = torch.device("cpu")


class Loader:
    def __init__(self, residency: Residency, value_of: Callable[[Entry], torch.Tensor]) -> None:
        self._residency, self._value_of = residency, value_of
        self._is_cuda = residency.device.type == "cuda"
        #: Each tensor that has been replaced, its device then, and its old contents if kept.
        self._replaced: list[tuple[torch.Tensor, torch.device, torch.Tensor | None]] = []

    def load(self, entries: list[Entry]) -> None:
        residency, budget = self._residency, self._residency.budget
        large = [entry for entry in entries if entry.form is not None]
        raw_bytes = sum(aligned(entry.tensor.nbytes) for entry in large)
        all_fit_raw = self._is_cuda and raw_bytes <= budget.room + budget.working_bytes
        # A lossy codec applies even then, so that results do not depend on the budget.
        if all_fit_raw and not residency.codec.is_lossy:
            large = []
        claims = [
            Claim(
                entry.rank,
                (entry.tensor.dtype, entry.codec(residency.codec).spec),
                aligned(entry.tensor.nbytes),
                goes_first=entry.is_only_looked_up,
            )
            for entry in large
        ]
        placer = Placer(budget, claims)
        size = sum(entry.tensor.nbytes for entry in entries)
        with progress("Loading weights", size, in_bytes=True) as advance:
            for entry in entries:
                if entry.form is None or not large:
                    self._keep_plain(entry)
                    advance(entry.tensor.nbytes)
            for index in placer.order():
                self._code(large[index], claims[index], placer, all_fit_raw)
                advance(large[index].tensor.nbytes)
        if self._is_cuda:
            self._fill_budget()

    def undo(self) -> None:
        # Those whose old contents were kept go first, which frees GPU memory for the others.
        for tensor, _, old in self._replaced:
            if old is not None:
                exchange(tensor, old)
        self._replaced = [(tensor, device, None) for tensor, device, _ in self._replaced]
        for tensor, _, _ in self._replaced:
            if (weight := getattr(tensor, "_weight", None)) is not None:
                # The CPU decodes it, since the GPU may just have run out of memory.
                exchange(tensor, decode_whole(weight.form, weight.coded, _HOST))
            elif self._residency.is_in_arena(tensor):
                exchange(tensor, tensor.detach().to(_HOST))
        self._residency.prefetcher = weight = old = None
        for tensor, device, _ in self._replaced:
            if tensor.device != device:
                exchange(tensor, tensor.detach().to(device))

    def _keep_plain(self, entry: Entry) -> None:
        value = self._value_of(entry).to(self._residency.device)
        if value is not entry.tensor:
            self._replace(entry.tensor, value.detach(), keeps_values=False)

    def _code(self, entry: Entry, claim: Claim, placer: Placer, stays_raw: bool) -> None:
        residency, form = self._residency, entry.form
        assert form is not None
        value = self._value_of(entry)
        codec = entry.codec(residency.codec)
        keeps_values = value is entry.tensor and not codec.is_lossy
        data = bytes_of(value).to(residency.device)
        del value
        coded = residency.encode(form, data, codec)
        if stays_raw or (coded.codec.is_raw and not self._is_cuda):
            place = Place.RAW
        else:
            place = placer.place(claim, len(coded.data)) if self._is_cuda else Place.CODED
        coming = 0 if stays_raw else placer.coming_bytes
        if place is Place.RAW:
            if coded.codec.is_lossy:
                data = bytes_of(decode_whole(form, coded, residency.device))
            del coded
            residency.raw_bytes += claim.raw_bytes * (not stays_raw)
            new = form.tensor_in(residency.keep(data, False, coming))
        else:
            del data
            coded = residency.place(coded, place is Place.STREAMED, coming)
            kind = LinearWeight if entry.is_linear else CodedTensor
            new = kind.of(Weight(residency, entry.name, form, coded))
        self._replace(entry.tensor, new, keeps_values)

    def _replace(self, tensor: torch.Tensor, new: torch.Tensor, keeps_values: bool) -> None:
        """Old contents that would take room from the new are dropped, or else moved to the host."""
        device = tensor.device
        if device == self._residency.device and keeps_values:
            self._replaced.append((tensor, device, None))
            exchange(tensor, new)
        elif tensor.is_cuda:
            self._replaced.append((tensor, device, tensor.detach().to(_HOST)))
            exchange(tensor, new)
        else:
            self._replaced.append((tensor, device, exchange(tensor, new)))

    def _fill_budget(self) -> None:
        """Corrects what the placer got wrong by estimating."""
        residency, budget = self._residency, self._residency.budget
        streamed = [weight for weight in residency.weights.values() if weight.is_streamed]
        spare = residency.spare_bytes() - int(budget.room * HEADROOM)
        if sum(weight.coded_bytes for weight in streamed) <= spare + budget.ring_bytes:
            spare += budget.ring_bytes
        for weight in streamed:
            if weight.coded_bytes <= spare:
                spare -= weight.coded_bytes
                residency.move(weight, streamed=False)
        residency.keep_within_budget()
