"""The operator by which a compiled graph reads a coded weight.

It is registered directly, because `torch.library.custom_op` adds more to each call than the
decoding costs the host.
"""

import torch

from .residency import WEIGHTS


def _read(
    key: torch.Tensor, size: int, dtype: torch.dtype, _device: torch.device, _backward: bool
) -> torch.Tensor:
    """The result is always new memory, since the graph may reuse it."""
    weight = WEIGHTS[int(key.item())]
    if weight.coded is not None and size % dtype.itemsize == 0:
        return weight.residency.read_whole(weight, (size // dtype.itemsize,), (1,), dtype)
    data, _ = weight.residency.read(weight)
    return data[: size - size % dtype.itemsize].view(dtype).clone()


def _blank(
    _key: torch.Tensor, size: int, dtype: torch.dtype, device: torch.device, _backward: bool
) -> torch.Tensor:
    return torch.empty(size // dtype.itemsize, dtype=dtype, device=device)


_library = torch.library.Library("widelane", "FRAGMENT")
_library.define(
    "read_weight(Tensor key, int size, ScalarType dtype, Device device, bool backward) -> Tensor",
    tags=(torch.Tag.pt2_compliant_tag, torch.Tag.cudagraph_unsafe),
)
_library.impl("read_weight", _read, "CPU")
torch.library.register_fake("widelane::read_weight", _blank, lib=_library)

#: Takes the weight's number in a tensor on the CPU, and returns all its values in memory order.
read_weight = torch.ops.widelane.read_weight.default
