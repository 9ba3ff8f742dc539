"""Tracks the batch axis through a model, to find operators that mix the items of a batch.

Comparing a whole batch's output with its micro-batches' reveals mixing only if that batch happens
to show it. A batch of equal items hides a mean over the batch, and a batch that fits within an
expert's capacity hides that limit.
"""

import weakref
from typing import NamedTuple

import torch

from ._operators import Operator, OperatorMode, storage_of

_PRODUCTS = {
    "mm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "mv": ("self", "vec"),
    "bmm": ("self", "mat2"),
    "baddbmm": ("batch1", "batch2"),
}
# Operators that treat the first axis of every input as the batch.
_BATCH_FIRST = ("convolution", "attention", "group_norm", "_transformer_encoder_layer")

# Models apply these to a whole batch of ids or masks, to choose among equivalent kernels and to
# build other masks. That use does not count as mixing, and is left to the comparison of outputs.
_MASK_CHECKS = ("all", "any", "sum", "equal", "index", "_local_scalar_dense")


class _Layout(NamedTuple):
    """Maps a storage to batch items: byte `offset` belongs to item `offset // stride % batch`."""

    stride: int
    #: False for a tensor that is computed from ids and masks alone.
    is_from_floats: bool


class _Axis(NamedTuple):
    number: int
    #: How many consecutive positions belong to one item. It exceeds 1 where, for example, batch and
    #: tokens are flattened into one axis.
    run: int


class BatchAxis(OperatorMode):
    def __init__(self, batched: list[torch.Tensor]) -> None:
        """Each of `batched` is dense, has its own memory, and has the batch as its first axis."""
        super().__init__()
        self._batch = len(batched[0])
        self._layouts: weakref.WeakKeyDictionary[torch.UntypedStorage, _Layout]
        self._layouts = weakref.WeakKeyDictionary()
        #: The first operator that works across the batch, if any.
        self.mixer = ""
        for tensor in batched:
            self._note(tensor, _Axis(0, 1), False)

    def depends_on_batch(self, tensor: torch.Tensor) -> bool:
        return self._layout_of(tensor) is not None

    def after(self, operator: Operator, outputs: list[torch.Tensor]) -> None:
        inputs = [(t, layout) for t in operator.inputs if (layout := self._layout_of(t))]
        # These take only a dtype or a shape from their input.
        if not inputs or operator.name.startswith("new_") or operator.name.endswith("_like"):
            return
        is_from_floats = any(layout.is_from_floats for _, layout in inputs)
        axes = {
            self._axis_after(operator, tensor, layout, outputs[0]) if outputs else None
            for tensor, layout in inputs
        }
        axis = axes.pop() if len(axes) == 1 else None
        if axis is not None:
            leading = outputs[0].shape[: axis.number + 1]
            for output in outputs:
                if not output.is_nested and output.shape[: axis.number + 1] == leading:
                    self._note(output, axis, is_from_floats)
        elif is_from_floats or operator.name not in _MASK_CHECKS:
            self.mixer = self.mixer or operator.name.strip("_")

    def _layout_of(self, tensor: torch.Tensor) -> _Layout | None:
        storage = storage_of(tensor)
        return None if storage is None else self._layouts.get(storage)

    def _note(self, tensor: torch.Tensor, axis: _Axis, is_from_floats: bool) -> None:
        if (storage := storage_of(tensor)) is not None and tensor.numel():
            is_float = tensor.is_floating_point() or tensor.is_complex()
            stride = tensor.stride(axis.number) * axis.run * tensor.itemsize
            self._layouts[storage] = _Layout(stride, is_from_floats or is_float)

    def _axis_after(
        self, operator: Operator, tensor: torch.Tensor, layout: _Layout, output: torch.Tensor
    ) -> _Axis | None:
        """The output axis that has this input's batch items, or None if they are mixed."""
        if output.is_nested:
            return None
        for number, (length, step) in enumerate(zip(tensor.shape, tensor.stride(), strict=True)):
            run, rest = divmod(layout.stride, max(step * tensor.itemsize, 1))
            if step and run and not rest and length >= run * self._batch:
                for moved in _candidates(operator, tensor, number, output.dim()):
                    if 0 <= moved < output.dim() and output.shape[moved] == length:
                        return _Axis(moved, run)
        return None


def _candidates(operator: Operator, tensor: torch.Tensor, axis: int, rank: int) -> list[int]:
    """The output axes that an input's `axis` may map to. Empty if the operator works across it."""
    name, arguments = operator.name, operator.arguments
    from_end = axis + rank - tensor.dim()
    if operator.is_pointwise or name in ("copy", "masked_fill", "repeat"):
        return [from_end]
    if name in _PRODUCTS:
        left, right = (arguments[key] is tensor for key in _PRODUCTS[name])
        if not (left or right):
            return [from_end]
        summed = (left and axis == tensor.dim() - 1) or (right and axis == max(tensor.dim() - 2, 0))
        return [] if summed else [axis]
    if "batch_norm" in name and arguments.get("training"):
        # Instance norm is a batch norm with the batch folded into the channels.
        return [axis] if axis == 1 else []
    if "normalized_shape" in arguments:
        return [axis] if axis < tensor.dim() - len(arguments["normalized_shape"]) else []
    if any(word in name for word in _BATCH_FIRST):
        return [0] if axis == 0 else []
    if name == "index" and tensor is arguments["self"]:
        indexed = [index is not None for index in arguments["indices"]]
        # Picking one token of each item, as in x[arange(batch), last], is the usual way to pool.
        picks_items = indexed[axis : axis + 1] == [True] and sum(indexed) == 1
        return [] if picks_items else [axis, from_end]
    if name == "stack":
        return [axis + (arguments["dim"] % rank <= axis)]
    if "dim" in arguments or "dims" in arguments:
        along = arguments.get("dim", arguments.get("dims"))
        along = [along] if isinstance(along, int) else along or range(tensor.dim())
        along = [number % tensor.dim() for number in along]
        if axis in along:
            return []
        return [axis - sum(number < axis for number in along)] if rank < tensor.dim() else [axis]
    return [axis, from_end]
