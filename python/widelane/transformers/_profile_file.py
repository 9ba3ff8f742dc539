"""Writes a profile, which docs/kv-formats.md describes."""

import json
import struct
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from .._profile import Profile

_VERSION = 2
_TYPES = {
    torch.int32: "I32",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.int8: "I8",
    torch.uint8: "U8",
}
_SLOTS = 1024


@dataclass
class ProfileParts:
    notes: dict[str, Any]
    features: torch.Tensor
    emphasis: torch.Tensor
    groups: list[dict[str, torch.Tensor]]

    def assemble(self, steps: list[float], rates: list[float]) -> Profile:
        tensors = {
            "version": torch.tensor([_VERSION], dtype=torch.int32),
            "notes": torch.tensor(list(json.dumps(self.notes).encode()), dtype=torch.uint8),
            "features": self.features,
            "emphasis": self.emphasis,
            "tables": _tables(),
            "steps": torch.tensor(steps, dtype=torch.float32),
            "rates": torch.tensor(rates, dtype=torch.float32),
        }
        for index, group in enumerate(self.groups):
            tensors |= {f"{index}.{name}": tensor for name, tensor in group.items()}
        return Profile(_safetensors(tensors))


def _safetensors(tensors: dict[str, torch.Tensor]) -> bytearray:
    """Writes a safetensors file.

    The safetensors library would not keep the format's name first and the checksum last.
    """
    header: dict[str, Any] = {"__metadata__": {"format": "widelane-profile"}}
    ordered = sorted(tensors.items(), key=lambda item: -item[1].itemsize)
    end = 0
    for name, tensor in ordered:
        offsets = [end, end := end + tensor.nbytes]
        header[name] = {
            "dtype": _TYPES[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": offsets,
        }
    header["checksum"] = {"dtype": "U8", "shape": [8], "data_offsets": [end, end + 8]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file = bytearray(8 + len(text) + end + 8)
    file[: 8 + len(text)] = struct.pack("<Q", len(text)) + text
    data = torch.frombuffer(file, dtype=torch.uint8)[8 + len(text) : -8]
    torch.cat([tensor.contiguous().flatten().view(torch.uint8) for _, tensor in ordered], out=data)
    struct.pack_into("<Q", file, len(file) - 8, _native.checksum(memoryview(file)[:-8]))
    return file


def _tables() -> torch.Tensor:
    """The entropy coder's frequency tables, one for each level of variance.

    Each gives the slots of the symbols -31 to 31 and of the escape, under a mixture of two normals.
    """
    levels = torch.arange(16, dtype=torch.float64)
    spreads = (2 ** (levels // 2 - 5) * (1.25 + 0.5 * (levels % 2))).sqrt()
    spreads[0] = 0.17  # The first table also serves every level below its own.
    edges = torch.arange(-32, 32, dtype=torch.float64) + 0.5
    edges += 0.04 * edges.sign()  # The encoder's rounding leans towards zero.
    scaled = edges / spreads[:, None]
    below = sum(w * torch.special.ndtr(scaled / s) for w, s in ((0.8, 0.92), (0.2, 1.3)))
    wanted = torch.as_tensor(below).diff() * _SLOTS
    slots = torch.where(wanted < 0.15, 0, wanted.round().clamp_min(1))
    slots = torch.nn.functional.pad(slots, (0, 1), value=1)
    for table in slots:
        while excess := int(table.sum()) - _SLOTS:
            table[table.topk(min(abs(excess), int((table > 40).sum()))).indices] -= excess / abs(
                excess
            )
    return slots.int()
