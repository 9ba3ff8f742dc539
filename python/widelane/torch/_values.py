"""Questions about a tensor's values. Reading an answer on a GPU makes the host wait."""

import functools

import torch

from .. import _torch
from .._native import Error
from ._operators import unobserved

#: Masks are commonly -10,000 or lower, which bfloat16 rounds to -9,984.
MASKED = -9e3
# A language model's hidden state has a few values of that size, but none of this one.
_LARGEST_ACTIVATION, _MOST_MASKED_SHARE = 1e6, 0.002
_WORDS_A_ROW, _ROWS_A_STEP = 4096, 1024
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the codecs can read it, and a copy of its values is all there is to it."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    try:
        _torch.device_of(tensor)
    except Error:
        return False
    return True


def has_masked_values(tensor: torch.Tensor) -> bool:
    """Whether it holds a mask's huge values, beside which a lossy codec loses all others."""
    values = tensor.detach().resolve_neg()
    lowest, highest = torch.stack([values.amin(), values.amax()]).tolist()
    if not -_LARGEST_ACTIVATION < lowest <= highest < _LARGEST_ACTIVATION:
        return True
    if lowest > MASKED:
        return False
    return int((values <= MASKED).count_nonzero()) > _MOST_MASKED_SHARE * values.numel()


def have_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Unlike torch.equal, it takes NaN for itself and tells 0 from -0."""
    with unobserved():
        return first.dtype == second.dtype and torch.equal(_bits(first), _bits(second))


def digest(tensor: torch.Tensor) -> torch.Tensor:
    """A hash of each 16 KiB, computed on the tensor's device without waiting for it.

    Each is a sum of 32-bit words times random 64-bit factors (multilinear hashing), so a change
    goes unnoticed with a chance of at most 2^-32.
    """
    words = _bits(tensor).contiguous().view(-1)
    if words.nbytes % 4 == 0 and words.storage_offset() * words.itemsize % 4 == 0:
        words = words.view(torch.int32)
    factors = _factors(words.device)
    rest = len(words) % _WORDS_A_ROW
    rows = words[: len(words) - rest].view(-1, _WORDS_A_ROW)
    sums = [(step * factors).sum(1) for step in rows.split(_ROWS_A_STEP)]
    return torch.cat([*sums, (words[len(words) - rest :] * factors[:rest]).sum(0, keepdim=True)])


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    values = tensor.detach().resolve_conj().resolve_neg()
    if values.is_complex():
        values = torch.view_as_real(values)
    return values.view(_INTEGERS[values.itemsize])


@functools.cache
def _factors(device: torch.device) -> torch.Tensor:
    factors = torch.empty(_WORDS_A_ROW, dtype=torch.int64, device="cpu")
    return factors.random_(-(2**63), None, generator=torch.Generator().manual_seed(0)).to(device)
