"""A communication hook for DistributedDataParallel."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket

from .._arguments import parse_codec
from .._errors import raises_error
from ._collectives import reduce


class CompressionState:
    """For `model.register_comm_hook(CompressionState("fixed:4"), compression_hook)`.

    With `error_feedback`, what a lossy codec lost is added to the next step's gradients. That keeps
    one more copy of them on each rank.
    """

    @raises_error
    def __init__(
        self, codec: str = "lossless", group: Any = None, *, error_feedback: bool = False
    ) -> None:
        self._feeds_back = error_feedback and parse_codec(codec, -1).is_lossy
        self._codec, self._group = parse_codec(codec, -1).spec, group
        # Each parameter's coding error. It is not kept by bucket, because DDP rebuilds its buckets.
        self._lost: dict[torch.Tensor, torch.Tensor] = {}

    def _average(self, bucket: GradBucket) -> torch.Tensor:
        buffer: torch.Tensor = bucket.buffer().div_(dist.get_world_size(self._group))
        if not self._feeds_back:
            reduce(buffer, self._codec, self._group, None)
            return buffer
        parameters = bucket.parameters()
        sizes = [parameter.numel() for parameter in parameters]
        for parameter, part in zip(parameters, buffer.split(sizes), strict=True):
            if parameter in self._lost:
                part.add_(self._lost.pop(parameter))
        lost = torch.zeros_like(buffer)
        reduce(buffer, self._codec, self._group, lost)
        # After an overflow, drop the error, so that infinities do not carry into later steps.
        lost.masked_fill_(~buffer.isfinite().all(), 0)
        self._lost.update(zip(parameters, lost.split(sizes), strict=True))
        return buffer


def compression_hook(
    state: CompressionState, bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket's gradients before it returns."""
    averaged = state._average(bucket)
    future: torch.futures.Future[torch.Tensor] = torch.futures.Future(
        devices=[averaged.device] if averaged.is_cuda else None
    )
    future.set_result(averaged)
    return future
