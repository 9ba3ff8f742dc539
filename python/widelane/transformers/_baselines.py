"""Common quantisers to compare against. Each returns the restored tensor and its size in bytes."""

from collections.abc import Callable

import torch

Shrink = Callable[[torch.Tensor], tuple[torch.Tensor, int]]


def _fp8(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """E4M3, with one float32 scale that the largest value sets."""
    scale = tensor.float().abs().amax().clamp_min(1e-30) / 448
    return (tensor.float() / scale).to(torch.float8_e4m3fn).float() * scale, tensor.numel() + 4


def _int4(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Blocks of 32, each with a 16-bit scale."""
    blocks = torch.nn.functional.pad(tensor.float().flatten(), (0, -tensor.numel() % 32)).view(
        -1, 32
    )
    scale = blocks.abs().amax(1, keepdim=True).clamp_min(1e-30) / 7
    rounded = ((blocks / scale).round() * scale).flatten()[: tensor.numel()]
    return rounded.view(tensor.shape), 18 * len(blocks)


BASELINES: dict[str, Shrink] = {"fp8": _fp8, "int4": _int4}
