"""A row-parallel product whose first rows are summed over the ranks while the rest are computed."""

import torch

from ._communicator import Communicator, Route

# A product of fewer rows leaves SMs idle, and reads the weight once more for too little work.
_SLICE_ROWS = 512


def is_worth_slicing(x: torch.Tensor) -> bool:
    return x.shape[:-1].numel() >= 2 * _SLICE_ROWS


def summed_product(
    communicator: Communicator,
    route: Route,
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """The sum over all ranks of `linear(x, weight, bias)`. Autograd knows nothing of it."""
    rows = x.reshape(-1, x.shape[-1])
    out = rows.new_empty(len(rows), len(weight))
    transposed, done = weight.t(), 0

    def produce(needed: int) -> None:
        nonlocal done
        if needed <= done:
            return
        end = needed + -needed % _SLICE_ROWS
        if len(rows) - end < _SLICE_ROWS // 2:
            end = len(rows)
        if bias is None:
            torch.mm(rows[done:end], transposed, out=out[done:end])
        else:
            torch.addmm(bias, rows[done:end], transposed, out=out[done:end])
        done = end

    communicator.all_reduce(out, out, route, produce=produce)
    return out.view(*x.shape[:-1], len(weight))
