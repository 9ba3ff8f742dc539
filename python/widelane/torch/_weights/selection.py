"""Finds the frames that an operator reads: a few experts, or a few rows of an embedding."""

from collections.abc import Callable, Sequence
from typing import Any, TypeGuard

import torch

from .frames import Form

_aten = torch.ops.aten


def is_index_tensor(value: Any) -> TypeGuard[torch.Tensor]:
    """Whether it is a plain tensor of row numbers, and not a mask or a tracer's stand-in."""
    return type(value) is torch.Tensor and value.dtype in (torch.int32, torch.int64)


def frames_under(view: torch.Tensor, form: Form) -> range | None:
    """The frames that a view of a weight spans, or None if that is all of them."""
    if form.frames == 1 or view.numel() == 0:
        return None
    first = int(view.storage_offset())
    last = first + sum((n - 1) * step for n, step in zip(view.shape, view.stride(), strict=True))
    frames = range(
        first * view.itemsize // form.frame_bytes,
        ((last + 1) * view.itemsize - 1) // form.frame_bytes + 1,
    )
    return None if len(frames) == form.frames else frames


def frames_chosen(
    operator: Any, args: Sequence[Any], view: torch.Tensor, form: Form
) -> list[int] | None:
    """The frames that an operator picks from its argument `view`, or None to read them all.

    This waits for the GPU to give the indices.
    """
    position, find_rows = _CHOOSERS.get(operator, (0, None))
    if find_rows is None or form.frames == 1 or args[position] is not view:
        return None
    has_rows_first = (
        view.dim() > 1
        and view.storage_offset() == 0
        and view.shape[0] == form.rows
        and view.stride(0) * view.itemsize == form.row_bytes
        and frames_under(view[:1], form) == range(1)
    )
    rows = find_rows(*args) if has_rows_first else None
    if not is_index_tensor(rows):
        return None
    # An index that is out of range is left for the operator to refuse.
    frames: list[int] = (rows.cpu() % form.rows // form.frame_rows).unique().tolist()
    # Beyond half, the whole weight is better, because that can be copied ahead.
    return frames if 2 * len(frames) <= form.frames else None


def _groups_with_tokens(
    tokens: torch.Tensor, experts: torch.Tensor, ends: torch.Tensor | None = None, *_: Any
) -> torch.Tensor | None:
    if ends is None or tokens.dim() != 2 or experts.dim() != 3:
        return None
    ends = ends.cpu()
    return ends.diff(prepend=ends.new_zeros(1)).nonzero()


#: For each operator: the position of the weight among its arguments, and the rows that it reads.
_CHOOSERS: dict[Any, tuple[int, Callable[..., torch.Tensor | None] | None]] = {
    _aten.embedding.default: (0, lambda _table, ids, *_: ids),
    _aten.index.Tensor: (0, lambda _table, indices: indices[0]),
    _aten.index_select.default: (0, lambda _table, axis, ids: ids if axis == 0 else None),
    _aten._grouped_mm.default: (1, _groups_with_tokens),
}
