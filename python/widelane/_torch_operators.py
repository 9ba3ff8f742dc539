"""encode_into and decode_into as operators, which torch.compile can keep in its graph."""

import torch

from . import _batch


@torch.library.custom_op("widelane::encode_into", mutates_args=("frames", "sizes", "workspace"))
def encode_into(
    tensors: list[torch.Tensor],
    frames: list[torch.Tensor],
    sizes: torch.Tensor,
    workspace: torch.Tensor,
    codec: str,
    channel_axis: int,
) -> None:
    _batch.encode_into(tensors, frames, sizes, workspace, codec, channel_axis=channel_axis)


@torch.library.custom_op("widelane::decode_into", mutates_args=("tensors", "statuses", "workspace"))
def decode_into(
    frames: list[torch.Tensor],
    tensors: list[torch.Tensor],
    statuses: torch.Tensor,
    workspace: torch.Tensor,
    codec: str,
    channel_axis: int,
) -> None:
    _batch.decode_into(frames, tensors, statuses, workspace, codec, channel_axis=channel_axis)
