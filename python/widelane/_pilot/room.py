"""Whether `offload_weights` would take a model, and how much memory there is for it."""

from collections.abc import Sequence
from pathlib import Path

import torch

from .._memory import pinned_memory
from .._native import Error
from ..torch._weights import attach, budget, inventory, working_memory
from ..torch._weights.inventory import Entry

_MIB = 1 << 20


def inspect_model(model: object, devices: Sequence[torch.device]) -> list[Entry]:
    """Lists the model's tensors. It raises what `offload_weights` would, and changes nothing."""
    if len({device for device in devices if device.type != "cpu"}) > 1:
        raise Error("cannot offload a model that is split over GPUs")
    if devices[0].type not in ("cpu", "cuda"):
        raise Error(f"cannot run a model on the {devices[0].type} device")
    components = inventory.components_of(model)
    entries = inventory.entries_of(components)
    inventory.refuse_what_cannot_work(components, entries)
    inventory.choose_forms(components, entries)
    inventory.refuse_shared_memory(entries)
    return entries


def measure_room(entries: list[Entry], device: torch.device, codecs: list[str]) -> dict[str, int]:
    """Sizes in bytes, taken before the program offloads the model."""
    if device.type != "cuda":
        held = sum(entry.tensor.nbytes for entry in entries if not entry.tensor.is_meta)
        return {"host_room": _available_ram() + held}
    held = sum(entry.tensor.nbytes for entry in entries if entry.tensor.device == device)
    return {
        "host_room": pinned_memory().limit,
        "gpu_capacity": budget.usable_bytes(device) + torch.cuda.memory_allocated(device),
        "default_budget": budget.default_budget(device, held),
        "least_budget": _least_budget(entries, device, codecs),
    }


def takes_codec(codec: str) -> bool:
    try:
        attach.parse_weight_codec(codec)
    except Error:
        return False
    return True


def _least_budget(entries: list[Entry], device: torch.device, codecs: list[str]) -> int:
    parsed = [attach.parse_weight_codec(codec) for codec in filter(takes_codec, codecs)]
    least = max((working_memory.least_budget(entries, c, device) for c in parsed), default=0)
    return -(-least // _MIB) * _MIB


def _available_ram() -> int:
    lines = Path("/proc/meminfo").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith("MemAvailable:"))
