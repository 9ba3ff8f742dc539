"""`offload_weights`, and its handle."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from tqdm.auto import tqdm  # type: ignore[import-untyped]

from ... import _native
from ..._arguments import Device, parse_codec, parse_device, parse_size
from ..._errors import raises_error
from ..._load import some_of
from ..._native import Codec, Error
from . import calls
from .budget import Budget, Claim, Placer, default_budget
from .checkpoint import Checkpoint
from .frames import aligned, bytes_of, decode_whole
from .inventory import (
    Entry,
    choose_forms,
    components_of,
    entries_of,
    refuse_shared_memory,
    refuse_what_cannot_work,
)
from .recipes import restore_ties
from .residency import Residency, Weight
from .tensor import CodedTensor, exchange

_LOSSLESS = Codec.parse("lossless", -1)
_HOST = torch.device("cpu")
# This part of the budget is left free, so that a weight can grow a little when it is rewritten.
_HEADROOM = 1 / 512


@dataclass(frozen=True)
class WeightStatistics:
    """Sizes in bytes. Without a GPU, "resident" means in RAM."""

    #: All parameters and buffers, uncoded.
    model_bytes: int
    resident_raw_bytes: int
    resident_coded_bytes: int
    #: The streamed weights, as they lie in pinned memory.
    host_bytes: int
    #: GPU memory for the weight in use, and for those on their way.
    buffer_bytes: int
    gpu_budget: int | None
    #: These three count up from the end of offload_weights.
    decoded_bytes: int
    transferred_bytes: int
    #: Uses of a streamed weight that was not already on its way.
    prefetch_misses: int


class OffloadedWeights:
    """The handle of `offload_weights`. The weights stay offloaded if it is dropped."""

    def __init__(
        self,
        components: dict[str, torch.nn.Module],
        homes: dict[str, torch.device],
        residency: Residency,
    ) -> None:
        self._components, self._homes, self._residency = components, homes, residency
        self._hooks = [hook for root in components.values() for hook in calls.watch(root)]
        residency.decoded_bytes = 0

    @property
    def statistics(self) -> WeightStatistics:
        """Where the weights are now, and what has been decoded and has crossed the link."""
        residency, prefetcher = self._residency, self._residency.prefetcher
        tensors = [entry.tensor for entry in entries_of(self._components)]
        weights = [weight for weight in residency.weights.values() if weight.coded is not None]
        budget, is_cuda = residency.budget, residency.device.type == "cuda"
        return WeightStatistics(
            model_bytes=sum(tensor.nbytes for tensor in tensors),
            resident_raw_bytes=sum(t.nbytes for t in tensors if not isinstance(t, CodedTensor)),
            resident_coded_bytes=sum(w.coded_bytes for w in weights if not w.is_streamed),
            host_bytes=sum(w.coded_bytes for w in weights if w.is_streamed),
            buffer_bytes=(budget.working_bytes if is_cuda and weights else 0)
            + (budget.ring_bytes if prefetcher else 0),
            gpu_budget=budget.total if is_cuda else None,
            decoded_bytes=residency.decoded_bytes,
            transferred_bytes=residency.selected_bytes
            + (prefetcher.copied_bytes if prefetcher else 0),
            prefetch_misses=prefetcher.misses if prefetcher else 0,
        )

    @raises_error
    def detach(self) -> None:
        """Makes the weights ordinary tensors again: on the GPU if they came from it, else in RAM."""
        if not self._hooks:
            return
        residency = self._residency
        with torch.inference_mode(False), torch.no_grad():
            coded = [
                (entry, weight)
                for entry in entries_of(self._components)
                if (weight := getattr(entry.tensor, "_weight", None)) is not None
                and weight.residency is residency
            ]
            # A damaged weight is found before any has left the GPU.
            for _, weight in coded:
                residency.read_verified(weight)
            for entry, weight in coded:
                exchange(entry.tensor, residency.make_raw(weight, self._homes[entry.component]))
            for component, root in self._components.items():
                torch.nn.Module.to(root, self._homes[component])
        residency.keep_within_budget()
        while self._hooks:
            self._hooks.pop().remove()

    def __enter__(self) -> "OffloadedWeights":
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()


@raises_error
def offload_weights(
    model: Any,
    gpu_budget: int | str | None = None,
    codec: str = "lossless",
    checkpoint: "str | os.PathLike[str] | None" = None,
    *,
    device: "Device | None" = None,
) -> OffloadedWeights:
    """Runs a module or a diffusers pipeline on a GPU with at most `gpu_budget` for its weights.

    Weights stay coded on the GPU as far as they fit, and raw if there is room to spare. The rest
    stream from pinned memory ahead of their use. By default the budget is the GPU's free memory,
    less a fifth of the card for activations. Without a GPU, the weights stay coded in RAM.

    `codec` is "lossless", "raw", or the lossy "fixed:BITS". With `checkpoint`, which is a hub name,
    a folder or a pack, a model on the meta device is filled one weight at a time. `device` is by
    default the model's GPU, or else the current one. If the call fails, the model is as it was.
    """
    chosen = parse_weight_codec(codec)
    total = None if gpu_budget is None else parse_size("gpu_budget", gpu_budget)
    components = components_of(model)
    if checkpoint is not None:
        for root in components.values():
            restore_ties(root)
    with torch.inference_mode(False), torch.no_grad():
        entries = entries_of(components)
        refuse_what_cannot_work(components, entries)
        choose_forms(entries)
        refuse_shared_memory(entries)
        target = _choose_device(device, entries)
        homes = dict.fromkeys(components, _HOST)
        homes |= {entry.component: target for entry in entries if entry.tensor.is_cuda}
        budget = _divide_budget(total, entries, chosen, target)
        value_of = _values(checkpoint, components, entries, target)
        frames = sum(entry.form.frames for entry in entries if entry.form is not None)
        residency = Residency(target, chosen, budget, frames)
        loader = _Loader(residency, value_of)
        try:
            loader.load(entries)
        except BaseException:
            loader.undo()
            raise
        return OffloadedWeights(components, homes, residency)


def parse_weight_codec(spec: str) -> Codec:
    codec = parse_codec(spec, -1)
    if codec.is_auto:
        return _LOSSLESS
    if not (codec.knows_size or codec.spec == _LOSSLESS.spec):
        raise Error(f"weights take lossless, raw or fixed:BITS, not {codec.spec}")
    return codec


def _codec_for(entry: Entry, codec: Codec) -> Codec:
    return _LOSSLESS if codec.is_lossy and not entry.is_matrix else codec


def _choose_device(device: "Device | None", entries: list[Entry]) -> torch.device:
    if device is None:
        own = next((entry.tensor.device for entry in entries if entry.tensor.is_cuda), None)
        device = own or ("cuda" if torch.cuda.is_available() else "cpu")
    return torch.device(_native.device_name(parse_device(device)))


def _divide_budget(
    total: int | None, entries: list[Entry], codec: Codec, device: torch.device
) -> Budget:
    if device.type != "cuda":
        return Budget(total=0, working_bytes=0, ring_bytes=0, room=0)
    if total is None:
        total = default_budget(device, sum(e.tensor.nbytes for e in entries if e.tensor.is_cuda))
    plain = large = working = segment = 0
    for entry in entries:
        form, own = entry.form, _codec_for(entry, codec)
        if form is None:
            plain += aligned(entry.tensor.nbytes)
            continue
        large += aligned(form.nbytes)
        own_segment = form.most_segment_bytes(own)
        segment = max(segment, own_segment)
        staging = own_segment if form.frames > 1 else 0
        working = max(working, form.nbytes + form.workspace_bytes(own, device.index) + staging)
    return Budget.divide(total, plain, large, aligned(working), segment)


def _values(
    checkpoint: "str | os.PathLike[str] | None",
    components: dict[str, torch.nn.Module],
    entries: list[Entry],
    device: torch.device,
) -> Callable[[Entry], torch.Tensor]:
    empty = [entry for entry in entries if entry.tensor.is_meta]
    if checkpoint is None and empty:
        names = some_of(entry.name for entry in empty)
        raise Error(f"{names} are on the meta device; pass checkpoint= to load their values")
    sources = {}
    # Where some components of a pipeline are on the meta device, the others are loaded already.
    for component in dict.fromkeys(entry.component for entry in empty or entries):
        if checkpoint is not None:
            own = [entry for entry in entries if entry.component == component]
            sources[component] = Checkpoint(
                checkpoint, component, components[component], own, device
            )

    def value_of(entry: Entry) -> torch.Tensor:
        source = sources.get(entry.component)
        return entry.tensor if source is None else source.value_of(entry)

    return value_of


class _Loader:
    """Replaces a model's tensors one at a time, and can put them all back."""

    def __init__(self, residency: Residency, value_of: Callable[[Entry], torch.Tensor]) -> None:
        self._residency, self._value_of = residency, value_of
        self._is_cuda = residency.device.type == "cuda"
        #: Each tensor that has been replaced, its device then, and its old contents if they are kept.
        self._replaced: list[tuple[torch.Tensor, torch.device, torch.Tensor | None]] = []

    def load(self, entries: list[Entry]) -> None:
        residency, budget = self._residency, self._residency.budget
        large = sorted((e for e in entries if e.form is not None), key=lambda entry: entry.rank)
        raw_bytes = sum(aligned(entry.tensor.nbytes) for entry in large)
        all_fit_raw = self._is_cuda and raw_bytes <= budget.room + budget.working_bytes
        if not residency.codec.is_lossy and all_fit_raw:
            large = []
        claims = {
            e: Claim(e.rank, (e.tensor.dtype, _codec_for(e, residency.codec).spec), e.tensor.nbytes)
            for e in large
        }
        placer = Placer(budget, list(claims.values()))
        weights: dict[Entry, Weight] = {}
        size = sum(entry.tensor.nbytes for entry in entries)
        options = {"unit": "B", "unit_scale": True, "disable": None, "leave": False}
        with tqdm(desc="Loading weights", total=size, **options) as bar:
            for entry in [*(entry for entry in entries if entry not in claims), *large]:
                if entry in claims:
                    weights[entry] = self._code(entry, claims[entry], placer)
                else:
                    self._keep_plain(entry)
                bar.update(entry.tensor.nbytes)
        if self._is_cuda:
            self._fill_budget(list(weights.values()))
        self._decode_where_there_is_room(weights)

    def undo(self) -> None:
        residency = self._residency
        # Those whose old contents were kept go first, which frees GPU memory for the others.
        for tensor, _, old in self._replaced:
            if old is not None:
                exchange(tensor, old)
        for tensor, _, _ in self._replaced:
            if (weight := getattr(tensor, "_weight", None)) is not None:
                # The CPU decodes it, since the GPU may just have run out of memory.
                exchange(tensor, decode_whole(weight.form, weight.coded, _HOST))
        residency.prefetcher = None
        for tensor, device, _ in self._replaced:
            if tensor.device != device:
                exchange(tensor, tensor.detach().to(device))
        self._replaced.clear()

    def _keep_plain(self, entry: Entry) -> None:
        value = self._value_of(entry).to(self._residency.device)
        if value is not entry.tensor:
            self._replace(entry.tensor, value.detach(), can_be_decoded=False)

    def _code(self, entry: Entry, claim: Claim, placer: Placer) -> Weight:
        residency, form = self._residency, entry.form
        assert form is not None
        value = self._value_of(entry)
        codec = _codec_for(entry, residency.codec)
        can_be_decoded = value is entry.tensor and not codec.is_lossy
        coded = residency.encode(form, bytes_of(value).to(residency.device), codec)
        del value
        is_streamed = self._is_cuda and placer.is_streamed(claim, len(coded.data))
        weight = Weight(residency, entry.name, form, residency.place(coded, is_streamed))
        self._replace(entry.tensor, CodedTensor.of(weight), can_be_decoded)
        return weight

    def _replace(self, tensor: torch.Tensor, new: torch.Tensor, can_be_decoded: bool) -> None:
        """Old contents that would take room from the new are dropped, or else moved to the host."""
        device = tensor.device
        if device == self._residency.device and can_be_decoded:
            self._replaced.append((tensor, device, None))
            exchange(tensor, new)
        elif tensor.is_cuda:
            self._replaced.append((tensor, device, tensor.detach().to(_HOST)))
            exchange(tensor, new)
        else:
            self._replaced.append((tensor, device, exchange(tensor, new)))

    def _fill_budget(self, weights: list[Weight]) -> None:
        """Corrects what the placer got wrong by estimating."""
        residency = self._residency
        streamed = [weight for weight in weights if weight.is_streamed]
        spare = residency.spare_bytes() - int(residency.budget.room * _HEADROOM)
        if sum(weight.coded_bytes for weight in streamed) <= spare + residency.budget.ring_bytes:
            spare += residency.budget.ring_bytes
        for weight in streamed:
            if weight.coded_bytes <= spare:
                spare -= weight.coded_bytes
                residency.move(weight, streamed=False)
        residency.keep_within_budget()

    def _decode_where_there_is_room(self, weights: dict[Entry, Weight]) -> None:
        """Small weights go first, because they cost the most time for each byte that they save."""
        residency = self._residency
        spare = 0
        if self._is_cuda and residency.prefetcher is None:
            spare = max(0, residency.spare_bytes() - int(residency.budget.room * _HEADROOM))
        for entry in sorted(weights, key=lambda entry: (entry.rank, entry.tensor.nbytes)):
            weight = weights[entry]
            growth = aligned(weight.form.nbytes) - weight.coded_bytes
            if not weight.is_streamed and growth <= spare:
                spare -= max(growth, 0)
                exchange(entry.tensor, residency.make_raw(weight, residency.device))
                residency.decoded_for_good += aligned(weight.form.nbytes)
