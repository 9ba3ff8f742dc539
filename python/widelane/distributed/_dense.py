"""The transports take contiguous tensors on one device. Users pass any."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from ._communicator import Route


def readable(tensor: torch.Tensor, outputs: Sequence[torch.Tensor] = ()) -> torch.Tensor:
    """The tensor's values, in memory that none of `outputs` starts at."""
    dense = tensor.detach().resolve_conj().resolve_neg().contiguous()
    is_overwritten = any(output.data_ptr() == dense.data_ptr() for output in outputs)
    return dense.clone() if is_overwritten else dense


def flat_if_exact(dense: torch.Tensor, route: Route) -> torch.Tensor:
    """torch lets a receiver's shape differ from its sender's. Only a lossy codec needs the rows."""
    return dense if route.codec.is_lossy else dense.view(-1)


@contextlib.contextmanager
def writing(tensors: Sequence[torch.Tensor], device: torch.device) -> Iterator[list[torch.Tensor]]:
    """Yields the tensors, or copies on `device` that are written back if the block succeeds."""
    dense = [readable(tensor).to(device) for tensor in tensors]
    yield dense
    for tensor, written in zip(tensors, dense, strict=True):
        if written.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(written)
