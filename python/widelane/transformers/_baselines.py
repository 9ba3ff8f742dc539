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


def _scaled_blocks(
    tensor: torch.Tensor, size: int, largest: int, rounded: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[torch.Tensor, int]:
    """A byte for each value, and a float16 scale that takes each block's maximum to `largest`."""
    padded = torch.nn.functional.pad(tensor.float().flatten(), (0, -tensor.numel() % size))
    blocks = padded.view(-1, size)
    # The bounds are the least and the greatest positive float16.
    scale = (blocks.abs().amax(1, keepdim=True) / largest).clamp(2**-24, 65504).half().float()
    restored = rounded((blocks / scale).clamp(-largest, largest)) * scale
    return restored.flatten()[: tensor.numel()].view(tensor.shape), (size + 2) * len(blocks)


def _fp8_block64(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return _scaled_blocks(tensor, 64, 448, lambda x: x.to(torch.float8_e4m3fn).float())


def _int8_block32(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return _scaled_blocks(tensor, 32, 127, torch.round)


#: For KV caches and the hidden state at a split.
BASELINES: dict[str, Shrink] = {"fp8": _fp8, "int4": _int4}
#: For the sums of tensor parallelism.
SUM_BASELINES: dict[str, Shrink] = {"fp8-block64": _fp8_block64, "int8-block32": _int8_block32}
