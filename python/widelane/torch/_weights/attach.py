"""`offload_weights`, and its handle."""

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ... import _torch
from ..._arguments import Device, parse_codec, parse_device, parse_size
from ..._errors import raises_error
from ..._load import some_of
from ..._native import Codec, Error
from . import calls
from .budget import Budget, default_budget, usable_bytes
from .checkpoint import Checkpoint
from .frames import LOSSLESS
from .inventory import (
    Entry,
    choose_forms,
    components_of,
    entries_of,
    refuse_shared_memory,
    refuse_what_cannot_work,
)
from .loader import Loader
from .recipes import restore_ties
from .residency import Residency
from .tensor import CodedTensor, exchange
from .working_memory import divide_budget

_HOST = torch.device("cpu")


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
    #: These three only count up.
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
        self._is_detached = False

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
            decoded_bytes=residency.decoder.decoded_bytes,
            transferred_bytes=residency.decoder.selected_bytes
            + (prefetcher.copied_bytes if prefetcher else 0),
            prefetch_misses=prefetcher.misses if prefetcher else 0,
        )

    @raises_error
    def detach(self) -> None:
        """Makes the weights ordinary tensors: on the GPU if they came from it, else in RAM."""
        if self._is_detached:
            return
        residency = self._residency
        with torch.inference_mode(False), torch.no_grad():
            own = [e for e in entries_of(self._components) if self._is_held(e.tensor)]
            coded = [entry.tensor for entry in own if isinstance(entry.tensor, CodedTensor)]
            # A damaged weight is found before any has left the GPU.
            for tensor in coded:
                tensor.plain()
            # The arena is freed only at the end, so a GPU without room for both goes by the host.
            size = sum(entry.tensor.nbytes for entry in own) + residency.budget.working_bytes
            has_room = residency.device.type == "cuda" and 1.1 * size < usable_bytes(
                residency.device
            )
            for entry in own:
                device = self._homes[entry.component] if has_room else _HOST
                if (weight := getattr(entry.tensor, "_weight", None)) is not None:
                    exchange(entry.tensor, residency.make_raw(weight, device))
                else:
                    exchange(entry.tensor, entry.tensor.detach().to(device, copy=True))
            residency.keep_within_budget()
            for component, root in self._components.items():
                torch.nn.Module.to(root, self._homes[component])
        for hook in self._hooks:
            hook.remove()
        self._is_detached = True
        _forget_compiled_code()

    def _is_held(self, tensor: torch.Tensor) -> bool:
        if isinstance(tensor, CodedTensor):
            return tensor._weight is not None and tensor._weight.residency is self._residency
        return self._residency.is_in_arena(tensor)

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
        choose_forms(components, entries)
        refuse_shared_memory(entries)
        target = _choose_device(device, entries)
        homes = dict.fromkeys(components, _HOST)
        homes |= {entry.component: target for entry in entries if entry.tensor.is_cuda}
        budget, uncoded = _settle_budget(total, entries, chosen, target)
        for entry in uncoded:
            entry.form = None
        value_of = _values(checkpoint, components, entries, target)
        frames = sum(entry.form.frames for entry in entries if entry.form is not None)
        residency = Residency(target, chosen, budget, frames)
        loader = Loader(residency, value_of)
        try:
            loader.load(entries)
        except BaseException:
            loader.undo()
            raise
        for root in components.values():
            for module in root.modules():
                if isinstance(module, torch.nn.RNNBase):
                    module.flatten_parameters()
        _forget_compiled_code()
        return OffloadedWeights(components, homes, residency)


def parse_weight_codec(spec: str) -> Codec:
    codec = parse_codec(spec, -1)
    if codec.is_auto:
        return LOSSLESS
    if not (codec.knows_size or codec.spec == LOSSLESS.spec):
        raise Error(f"weights take lossless, raw or fixed:BITS, not {codec.spec}")
    return codec


def _forget_compiled_code() -> None:
    """Its guards do not notice that a parameter, which is the same object, has another class."""
    if "torch._dynamo" in sys.modules:
        torch._dynamo.reset_code_caches()


def _choose_device(device: "Device | None", entries: list[Entry]) -> torch.device:
    if device is None:
        own = next((entry.tensor.device for entry in entries if entry.tensor.is_cuda), None)
        device = own or ("cuda" if torch.cuda.is_available() else "cpu")
    return _torch.torch_device(parse_device(device))


def _settle_budget(
    total: int | None, entries: list[Entry], codec: Codec, device: torch.device
) -> tuple[Budget, list[Entry]]:
    """As `divide_budget`, for the default total and for the CPU too."""
    if device.type != "cuda":
        return Budget(total=0, working_bytes=0, ring_bytes=0, room=0), []
    if total is None:
        total = default_budget(device, sum(e.tensor.nbytes for e in entries if e.tensor.is_cuda))
    return divide_budget(total, entries, codec, device)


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
