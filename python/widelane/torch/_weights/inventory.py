"""Lists a model's tensors, says which are worth coding, and refuses what cannot work."""

import enum
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch

from ... import _torch
from ..._errors import wrong_type
from ..._load import some_of
from ..._native import Codec, Error
from .._accelerate import accelerate_hooks
from .frames import LOSSLESS, THIN_VECTORS, Form
from .tensor import CodedTensor

# Each use of a coded weight costs the host time, whatever its size. A tensor stays plain if it has
# less than this, unless that is a sizeable part of its model.
_SMALL_BYTES, _LEAST_BYTES, _SIZEABLE_PART = 1 << 20, 1 << 10, 4096
# The parts of a pipeline that run at every step. The others run once for each picture.
_DENOISERS = ("transformer", "unet", "controlnet", "prior")


class Rank(enum.IntEnum):
    """The order in which weights get room on the GPU: by how much of them a step reads."""

    DENSE = 0
    EXPERTS = 1
    RUNS_ONCE = 2
    LOOKUP_TABLE = 3


@dataclass(eq=False)
class Entry:
    """One parameter or buffer. A tied one has several places."""

    tensor: torch.Tensor
    component: str
    #: Each module that has it, with that module's path and the tensor's name there.
    places: list[tuple[torch.nn.Module, str, str]] = field(default_factory=list)
    #: None if it stays a plain tensor.
    form: Form | None = None
    rank: Rank = Rank.DENSE
    #: Whether a lossy codec may change it.
    is_matrix: bool = False
    #: Whether it is the weight of an nn.Linear that torch never fuses with its neighbours.
    is_linear: bool = False
    #: Whether it is a large embedding table that no layer can be expected to read whole.
    is_only_looked_up: bool = False

    @property
    def keys(self) -> list[str]:
        """Its names within its component."""
        return [f"{path}.{name}" if path else name for _, path, name in self.places]

    @property
    def name(self) -> str:
        return f"{self.component}.{self.keys[0]}" if self.component else self.keys[0]

    def codec(self, requested: Codec) -> Codec:
        return LOSSLESS if requested.is_lossy and not self.is_matrix else requested

    @property
    def is_saved(self) -> bool:
        return any(n not in module._non_persistent_buffers_set for module, _, n in self.places)


def components_of(model: Any) -> dict[str, torch.nn.Module]:
    """A module under the name "", or the modules of a pipeline under theirs."""
    if isinstance(model, torch.nn.Module):
        return {"": getattr(model, "_orig_mod", model)}
    parts = getattr(model, "components", None)
    if not isinstance(parts, dict):
        raise wrong_type("model", "a torch.nn.Module or a pipeline with `components`", model)
    modules = {name: part for name, part in parts.items() if isinstance(part, torch.nn.Module)}
    return {name: getattr(module, "_orig_mod", module) for name, module in modules.items()}


def entries_of(components: dict[str, torch.nn.Module]) -> list[Entry]:
    """Every tensor once, in the model's order."""
    entries: dict[int, Entry] = {}
    for component, root in components.items():
        for path, module in root.named_modules(remove_duplicate=False):
            for name, tensor in (module._parameters | module._buffers).items():
                if tensor is not None:
                    entry = entries.setdefault(id(tensor), Entry(tensor, component))
                    if entry.component == component:
                        entry.places.append((module, path, name))
    return list(entries.values())


def choose_forms(components: dict[str, torch.nn.Module], entries: list[Entry]) -> None:
    """Sets the form, rank and kind of each tensor that is worth coding."""
    least = sum(entry.tensor.nbytes for entry in entries) // _SIZEABLE_PART
    least = min(max(least, _LEAST_BYTES), _SMALL_BYTES)
    candidates = [entry for entry in entries if _can_be_coded(entry, least)]
    # Such a layer would leave its fused path if a weight overrode torch's functions.
    fused = {
        child
        for root in components.values()
        for module in root.modules()
        if isinstance(module, torch.nn.TransformerEncoderLayer)
        for child in module.children()
    }
    frozen: Counter[str] = Counter()
    trained: Counter[str] = Counter()
    for entry in candidates:
        if isinstance(entry.tensor, torch.nn.Parameter):
            (trained if entry.tensor.requires_grad else frozen)[entry.component] += (
                entry.tensor.nbytes
            )
    for entry in candidates:
        tensor = entry.tensor
        # In a model that is mostly frozen, the rest are adapters, which change at every step.
        if tensor.requires_grad and frozen[entry.component] > trained[entry.component]:
            continue
        modules = [module for module, _, _ in entry.places]
        in_embeddings = [isinstance(module, torch.nn.Embedding) for module in modules]
        entry.form = Form(tensor, is_lookup_table=any(in_embeddings))
        runs_once = entry.component and not any(word in entry.component for word in _DENOISERS)
        if all(in_embeddings):
            entry.rank = Rank.LOOKUP_TABLE
        elif runs_once:
            entry.rank = Rank.RUNS_ONCE
        elif entry.form.has_experts:
            entry.rank = Rank.EXPERTS
        entry.is_matrix = _is_matrix(tensor, modules)
        entry.is_linear = fused.isdisjoint(modules) and all(
            type(m) is torch.nn.Linear for m in modules
        )
    # A model may multiply by its table to get logits, without any module that shows it. One that
    # has an output head of its own, in the table's shape, has no reason to.
    heads = {(entry.component, entry.tensor.shape) for entry in candidates if entry.is_linear}
    for entry in candidates:
        if entry.rank is Rank.LOOKUP_TABLE and entry.form and entry.form.is_read_in_segments:
            entry.is_only_looked_up = (entry.component, entry.tensor.shape) in heads


def _can_be_coded(entry: Entry, least: int) -> bool:
    tensor = entry.tensor
    is_vector = tensor.numel() in (1, *tensor.shape)
    return (
        tensor.nbytes >= (_SMALL_BYTES if is_vector else least)
        and entry.is_saved
        and tensor.dtype in _torch.DTYPES
        and not tensor.is_complex()
        and tensor.permute(_torch.memory_order(tensor)).is_contiguous()
        # cuDNN takes a recurrent layer's weights by their addresses.
        and not any(isinstance(module, torch.nn.RNNBase) for module, _, _ in entry.places)
    )


def _is_matrix(tensor: torch.Tensor, modules: list[torch.nn.Module]) -> bool:
    """Embeddings and a quantised layer's scales are not."""
    siblings = (own for module in modules for own in module.parameters(recurse=False))
    return (
        isinstance(tensor, torch.nn.Parameter)
        and tensor.numel() // max(tensor.shape) > THIN_VECTORS
        and not any(isinstance(module, torch.nn.Embedding) for module in modules)
        and all(own.dtype in _torch.LOSSY_DTYPES for own in siblings)
    )


def refuse_what_cannot_work(components: dict[str, torch.nn.Module], entries: list[Entry]) -> None:
    for component, root in components.items():
        for path, module in root.named_modules(prefix=component):
            if reason := _fault_of_module(module):
                raise Error(
                    f"cannot offload the weights of {path or type(root).__name__}: {reason}"
                )
    for entry in entries:
        if reason := _fault_of_tensor(entry.tensor):
            raise Error(f"cannot offload {entry.name}: {reason}")
    gpus = {entry.tensor.device: entry.name for entry in entries if entry.tensor.is_cuda}
    if len(gpus) > 1:
        spread = some_of(f"{name} is on {device}" for device, name in gpus.items())
        raise Error(f"cannot offload a model that is split over GPUs: {spread}")


def _fault_of_module(module: torch.nn.Module) -> str | None:
    if isinstance(module, torch.jit.ScriptModule):
        return "TorchScript keeps its parameters outside Python"
    if isinstance(module, (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)):
        return f"{type(module).__name__} has hold of its parameters; offload before wrapping"
    for hook in accelerate_hooks(module):
        if getattr(hook, "offload", False) or type(hook).__name__ == "CpuOffload":
            return "accelerate already offloads it; load it without that"
    for name in getattr(vars(module).get("_diffusers_hook"), "hooks", ()):
        if "offloading" in name or name == "layerwise_casting":
            return f"diffusers' {name} already moves or casts its weights; load it without that"
    return None


def _fault_of_tensor(tensor: torch.Tensor) -> str | None:
    if isinstance(tensor, CodedTensor):
        return "it is offloaded already; detach() the earlier handle first"
    if torch.nn.parameter.is_lazy(tensor):
        return "it is not initialised; call the model once first"
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return f"it is a {type(tensor).__name__}, which keeps its values in its own way"
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
        return "it is sparse, nested or quantized by torch"
    if tensor.device.type not in ("cpu", "cuda", "meta"):
        return f"it is on the {tensor.device.type} device"
    return None


def refuse_shared_memory(entries: list[Entry]) -> None:
    """A weight is coded apart from what overlaps it, so a write to one would miss the other."""
    by_device: dict[torch.device, list[Entry]] = defaultdict(list)
    for entry in entries:
        if entry.tensor.numel() and not entry.tensor.is_meta:
            by_device[entry.tensor.device].append(entry)
    for found in by_device.values():
        open_spans: list[tuple[int, Entry]] = []
        for entry in sorted(found, key=lambda entry: entry.tensor.data_ptr()):
            start = entry.tensor.data_ptr()
            open_spans = [(end, other) for end, other in open_spans if end > start]
            for _, other in open_spans:
                if entry.form or other.form:
                    raise Error(
                        f"cannot offload {other.name} and {entry.name}: they are separate tensors "
                        "that share memory; tie them by assigning one parameter to both modules"
                    )
            open_spans.append((start + entry.tensor.nbytes, entry))
