"""Works out how much GPU memory the weight in use needs, and which weights should stay uncoded.

A coded weight is decoded whole for each use, so the budget must reserve room for the largest one.
A language model's output head is several times larger than any other weight. Leaving it uncoded
costs less than that reserve, and the difference holds weights that would otherwise be streamed.
The planner models this rule in src/plan/split_streaming.cpp.
"""

from typing import NamedTuple

import torch

from ..._native import Codec
from .budget import Budget, Demand
from .frames import aligned
from .inventory import Entry, Rank
from .placement import likely_share

# A smaller gain would not show in a step's time.
_LEAST_GAIN_BYTES = 32 << 20


class _Need(NamedTuple):
    entry: Entry
    #: The GPU memory that one use of the weight takes.
    working: int
    #: The most of it that crosses the link in one copy.
    segment: int


class _Option(NamedTuple):
    #: The GPU memory that it frees for resident weights, against coding every weight.
    gain: float
    demand: Demand
    uncoded: list[Entry]


def divide_budget(
    total: int, entries: list[Entry], codec: Codec, device: torch.device
) -> tuple[Budget, list[Entry]]:
    """Returns the budget's parts, and the entries with a form that should stay plain tensors."""
    options = _options(entries, codec, device)
    # If none fits, the error names the least that would.
    chosen = max(
        (option for option in options if option.demand.least <= total),
        key=lambda option: option.gain,
        default=min(options, key=lambda option: option.demand.least),
    )
    return Budget.divide(total, chosen.demand), chosen.uncoded


def least_budget(entries: list[Entry], codec: Codec, device: torch.device) -> int:
    """The smallest total that `divide_budget` accepts."""
    return min(option.demand.least for option in _options(entries, codec, device))


def _options(entries: list[Entry], codec: Codec, device: torch.device) -> list[_Option]:
    """Coding every weight, and each way to gain by leaving the largest few uncoded."""
    needs = [_need_of(entry, codec, device) for entry in entries if entry.form is not None]
    needs.sort(key=lambda need: -need.working)
    small = sum(aligned(entry.tensor.nbytes) for entry in entries if entry.form is None)
    sizes = [aligned(need.entry.tensor.nbytes) for need in needs]

    def leaving(count: int, gain: float) -> _Option:
        demand = Demand(
            plain=small + sum(sizes[:count]),
            large=sum(sizes[count:]),
            working=needs[count].working if needs else 0,
            segment=max((need.segment for need in needs[count:]), default=0),
        )
        return _Option(gain, demand, [need.entry for need in needs[:count]])

    options, cost = [leaving(0, 0)], 0.0
    for count in range(1, len(needs)):
        entry = needs[count - 1].entry
        own = entry.codec(codec)
        # A lossy codec applies whatever the budget, so that results do not depend on it.
        if entry.rank is not Rank.DENSE or own.is_lossy or cost > needs[0].working:
            break
        cost += sizes[count - 1] * (1 - likely_share((entry.tensor.dtype, own.spec)))
        gain = needs[0].working - needs[count].working - cost
        if gain >= _LEAST_GAIN_BYTES:
            options.append(leaving(count, gain))
    return options


def _need_of(entry: Entry, requested: Codec, device: torch.device) -> _Need:
    form, codec = entry.form, entry.codec(requested)
    assert form is not None
    segment = form.most_segment_bytes(codec)
    decoded = form.frames_per_segment * form.frame_bytes if entry.is_only_looked_up else form.nbytes
    staging = segment if form.frames > 1 else 0
    working = decoded + form.workspace_bytes(codec, device.index) + staging
    return _Need(entry, aligned(working), segment)
