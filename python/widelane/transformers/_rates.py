"""Measures the bits per value that each quantisation step takes, by coding held-out text."""

import itertools
from collections.abc import Callable

import torch

from .._profile import Profile
from ._groups import Group
from ._kv import KvLayers, encode_kv
from ._profile_file import ProfileParts
from ._statistics import SINKS

#: The target rates, in bits per value, for which a profile stores a step. The codec interpolates
#: between them.
AIMS = (0.01, 0.05, 0.12, 0.25, 0.45, 0.7, 1.0, 1.4, 2.0, 3.0, 5.0, 8.2)
# The rates are those of a frame of this length.
_REFERENCE_TOKENS = 768


def likely_steps(parts: ProfileParts) -> list[float]:
    """Estimates each target rate's step by reverse water-filling, roughly."""
    spreads = torch.cat([group["spreads"] / group["gain"] for group in parts.groups]).double()
    octaves = spreads.clamp_min(1e-15).log2()
    aims = torch.tensor(AIMS, dtype=torch.float64)
    low, high = torch.full_like(aims, -60), torch.full_like(aims, 60)
    for _ in range(30):
        middle = (low + high) / 2
        above = octaves - middle[:, None]
        too_fine = torch.where(above > -2.05, above + 2.05, 0).mean(1) > aims
        low, high = torch.where(too_fine, middle, low), torch.where(too_fine, high, middle)
    return [2**octave for octave in high.tolist()]


def measure_rates(
    parts: ProfileParts,
    groups: list[Group],
    held_out: list[tuple[torch.Tensor, KvLayers]],
    advance: Callable[[], object],
) -> Profile:
    steps = likely_steps(parts)
    draft = parts.assemble(steps, list(AIMS))
    devices = {index: group.device for group in groups for index in group.layers}
    coded = slice(SINKS, _REFERENCE_TOKENS)
    rates = []
    # The finest step comes first, so that the whole basis is placed on the devices at once.
    for step in reversed(steps):
        size = values = 0
        for (ids, kv), device in itertools.product(held_out, set(devices.values())):
            layers = {
                index: (pair[0][:, coded].to(device), pair[1][:, coded].to(device))
                for index, pair in kv.items()
                if devices[index] == device
            }
            positions = torch.arange(len(ids))[coded]
            frame = encode_kv(draft, step, layers, ids[coded], positions, False)
            size += frame.borrow().nbytes
            values += sum(2 * keys.numel() for keys, _ in layers.values())
        rates.append(8 * size / values)
        advance()
    del draft
    return parts.assemble(steps, list(itertools.accumulate(reversed(rates), max)))
