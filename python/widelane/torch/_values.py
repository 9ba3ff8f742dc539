"""Questions about a tensor's values. Reading an answer on a GPU makes the host wait."""

import torch

from .. import _native, _torch
from ._operators import unobserved

#: Masks are commonly -10,000 or lower, which bfloat16 rounds to -9,984.
MASKED = -9e3
# A language model's hidden state has a few values of that size, but none of this one.
_LARGEST_ACTIVATION, _MOST_MASKED_SHARE = 1e6, 0.002
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def has_masked_values(tensor: torch.Tensor) -> torch.Tensor:
    """Whether it holds a mask's huge values, beside which a lossy codec loses all others.

    The answer stays on the tensor's device, so the host does not wait for it.
    """
    values = tensor.detach().resolve_neg()
    extremes = torch.stack(list(values.aminmax())).float()
    is_huge = ~(extremes.abs() < _LARGEST_ACTIVATION).all()
    # Counting bools would widen them to 8 bytes each.
    masked = torch.le(values, MASKED, out=torch.empty_like(values)).sum(dtype=torch.float32)
    return is_huge | (masked > int(_MOST_MASKED_SHARE * values.numel()))


def have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike torch.equal, it takes NaN for itself and tells 0 from -0."""
    with unobserved():
        return first.dtype == second.dtype and torch.equal(_bits(first), _bits(second))


def digest(tensor: torch.Tensor) -> torch.Tensor:
    """A 64-bit checksum of each 16 KiB, computed on the tensor's device without waiting for it."""
    device = _torch.device_of(tensor)
    stream = _torch.current_stream(device)
    sums = tensor.new_empty(_native.digest_bytes(tensor.nbytes) // 8, dtype=torch.int64)
    _native.digest(
        _torch.view(tensor.contiguous(), device, stream, True), _torch.view_in_place(sums), stream
    )
    return sums


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().resolve_conj().resolve_neg()
    if values.is_complex():
        values = torch.view_as_real(values)
    return values.view(_INTEGERS[values.itemsize])
