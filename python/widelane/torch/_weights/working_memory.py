"""Works out how much GPU memory the weight in use needs, and which weights should stay uncoded.

A coded weight is decoded whole for each use, so the budget must reserve room for the largest one.
A language model's output head is several times larger than any other weight. Leaving it uncoded
costs less than that reserve, and the difference holds weights that would otherwise be streamed.
"""

from typing import NamedTuple

import torch

from ..._native import Codec
from .budget import Budget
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


def divide_budget(
    total: int, entries: list[Entry], codec: Codec, device: torch.device
) -> tuple[Budget, list[Entry]]:
    """Returns the budget's parts, and the entries with a form that should stay plain tensors."""
    needs = [_need_of(entry, codec, device) for entry in entries if entry.form is not None]
    needs.sort(key=lambda need: -need.working)
    small = sum(aligned(entry.tensor.nbytes) for entry in entries if entry.form is None)
    sizes = [aligned(need.entry.tensor.nbytes) for need in needs]

    def parts(count: int) -> dict[str, int]:
        """The sizes that Budget needs, if the first `count` weights stay uncoded."""
        return {
            "plain": small + sum(sizes[:count]),
            "large": sum(sizes[count:]),
            "working": needs[count].working if needs else 0,
            "segment": max((need.segment for need in needs[count:]), default=0),
        }

    chosen, best_gain, cost = 0, _LEAST_GAIN_BYTES - 1.0, 0.0
    for count in range(1, len(needs)):
        entry = needs[count - 1].entry
        own = entry.codec(codec)
        # A lossy codec applies whatever the budget, so that results do not depend on it.
        if entry.rank is not Rank.DENSE or own.is_lossy or cost > needs[0].working:
            break
        cost += sizes[count - 1] * (1 - likely_share((entry.tensor.dtype, own.spec)))
        gain = needs[0].working - needs[count].working - cost
        if gain > best_gain and Budget.least(**parts(count)) <= total:
            chosen, best_gain = count, gain
    return Budget.divide(total, **parts(chosen)), [need.entry for need in needs[:chosen]]


def _need_of(entry: Entry, requested: Codec, device: torch.device) -> _Need:
    form, codec = entry.form, entry.codec(requested)
    assert form is not None
    segment = form.most_segment_bytes(codec)
    decoded = form.frames_per_segment * form.frame_bytes if entry.is_only_looked_up else form.nbytes
    staging = segment if form.frames > 1 else 0
    working = decoded + form.workspace_bytes(codec, device.index) + staging
    return _Need(entry, aligned(working), segment)
