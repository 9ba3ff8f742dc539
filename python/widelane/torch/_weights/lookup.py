"""Looks up rows of a large embedding table, without ever holding the whole table decoded."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from .residency import Weight
from .selection import is_index_tensor


def look_up(weight: Weight, ids: Any) -> torch.Tensor | None:
    """Returns what `embedding` would, decoding one segment of the table at a time.

    It returns None for a call that the operator itself must handle, or refuse.
    """
    form, residency = weight.form, weight.residency
    is_ordinary = is_index_tensor(ids) and ids.device == residency.device and ids.numel() > 0
    if not (is_ordinary and form.is_read_in_segments):
        return None
    rows, order = ids.reshape(-1).cpu().sort()
    if rows[0] < 0 or rows[-1] >= form.rows:
        return None
    frames, counts = (rows // form.frame_rows).unique_consecutive(return_counts=True)
    rows, order = rows.to(residency.device), order.to(residency.device)
    found = torch.empty(len(rows), form.row_bytes, dtype=torch.uint8, device=residency.device)
    pairs, done = zip(frames.tolist(), counts.tolist(), strict=True), 0
    for _, group in itertools.groupby(pairs, lambda pair: pair[0] // form.frames_per_segment):
        own_frames, own_counts = zip(*group, strict=True)
        own = slice(done, done := done + sum(own_counts))
        first_row = own_frames[0] * form.frame_rows
        found[order[own]] = _rows_of(weight, own_frames)[rows[own] - first_row]
    return found.view(form.dtype).view(*ids.shape, -1)


def _rows_of(weight: Weight, frames: Sequence[int]) -> torch.Tensor:
    """The bytes of each row from the first of these frames to the last. Only they are decoded."""
    form, span = weight.form, range(frames[0], frames[-1] + 1)
    data, start = weight.residency.read(weight, span, frames)
    first, end = span.start * form.frame_bytes, min(span.stop * form.frame_bytes, form.nbytes)
    return data[start + first : start + end].view(-1, form.row_bytes)
