"""Reads autograd's graph to decide which saved tensors a lossy codec may change.

The gradient of a product is linear in its saved inputs, so its error is about as large as theirs.
The same holds for the norms, activation functions and elementwise products that lead to a product,
whose inputs are hidden states. Any other step, such as a logarithm, a division or a softmax, can
amplify an error without bound, so the tensors that it saves stay exact.
"""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import torch

Node = Any


def _table(saved: str, steps: str) -> dict[str, list[str]]:
    return {step: saved.split() for step in steps.split()}


# For each autograd node, by name, the saved tensors that may be approximate. Attention's backward
# step exponentiates the product of its queries and keys, so those are not among them.
_PRODUCTS = (
    _table("self mat1 mat2 batch1 batch2", "Mm Addmm Bmm Baddbmm GroupedMm")
    | _table("input", "Convolution")
    | _table("value output out", "Attention")
)
_SMOOTH = (
    _table("input", "NativeLayerNorm NativeGroupNorm NativeBatchNorm CudnnBatchNorm FusedRmsNorm")
    | _table("self", "Gelu Silu Mish Elu Hardswish Glu Pow")
    | _table("self", "MaxPool2DWithIndices MaxPool3DWithIndices AvgPool2D AdaptiveAvgPool2D")
    | _table("self other", "Mul")
    | _table("result", "Tanh")
)
_COPIES = {
    *("View", "UnsafeView", "ReshapeAlias", "T", "Transpose", "Permute", "Expand", "Alias"),
    *("Squeeze", "Unsqueeze", "Slice", "Select", "Split", "SplitWithSizes", "Unbind"),
    *("AsStrided", "ToCopy", "Clone", "NativeDropout", "_Crossing", "_Move"),
}
_PASSING = _COPIES | {
    *("Add", "Sub", "Neg", "Cat", "Stack", "Mean", "Div", "Sigmoid", "Rsqrt"),
    *("Relu", "LeakyRelu", "Hardtanh", "PreluKernel"),
    *("ConstantPadNd", "Roll", "UpsampleNearest2D", "UpsampleBilinear2D"),
}
# The results of these steps stay exact, because their small values matter as much as large ones.
_PROBABILITIES = {"Softmax", "SafeSoftmax", "LogSoftmax", "Sigmoid", "Exp", "Log"}
_MOST_STEPS_BACK = 8
# A norm's input stays exact if its mean is more standard deviations from zero than this. A codec's
# error grows with the whole input, mean included, and the norm divides it by the standard
# deviation.
_MOST_SPREADS_OFF_CENTRE = 4


def _name_of(node: Node) -> str:
    step: type = type(node)
    return _short_name(step)


@functools.cache
def _short_name(step: type) -> str:
    name = re.sub(r"Backward\d*$", "", step.__name__)
    # A custom function may have any name, and do anything with what it saves.
    if issubclass(step, torch.autograd.function.BackwardCFunction):
        return name if name in ("_Crossing", "_Move") else ""
    return "Attention" if name.startswith("ScaledDotProduct") else name


@functools.cache
def _saved_names(step: type) -> list[str]:
    return [name for name in dir(step) if name.startswith("_raw_saved_")]


def parents_of(node: Node) -> list[Node]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def is_product(node: Node) -> bool:
    return _name_of(node) in _PRODUCTS


def passes_errors_on(node: Node) -> bool:
    """Whether this step passes on a small error in its gradient without amplifying it."""
    name = _name_of(node)
    if name == "Pow":
        exponent = getattr(node, "_saved_exponent", 0) if type(node).__name__.endswith("0") else 0
        return exponent in (2, 3)
    if name == "Div":
        return len(node.next_functions) < 2 or node.next_functions[1][0] is None
    if name == "Rsqrt":
        # Accept only an RMS norm's rsqrt, whose input is a mean over many values plus a constant.
        sums = [parent for parent in parents_of(node) if _name_of(parent) == "Add"]
        return any(_name_of(parent) == "Mean" for add in sums for parent in parents_of(add))
    return name in _SMOOTH or name in _PASSING


def saved_by(node: Node) -> Iterator[tuple[str, Any]]:
    """The name of each tensor that the step has saved, and what the pack hook made of it."""
    step: type = type(node)
    for name in _saved_names(step):
        try:
            saved = getattr(node, name)
        except RuntimeError:  # A backward pass has freed it.
            continue
        for one in saved if isinstance(saved, tuple) else [saved]:
            yield name.removeprefix("_raw_saved_"), getattr(one, "data", None)


def slope_mask(node: Node, tensor: torch.Tensor) -> torch.Tensor | None:
    """For the ReLU family, a boolean mask that gives the same gradient as the saved tensor."""
    step = _name_of(node)
    if step == "Relu":
        return ~(tensor <= 0)  # A NaN lets its gradient through, as a positive value does.
    if step == "LeakyRelu":
        return tensor > 0
    if step == "Hardtanh" and node._saved_min_val == 0 and node._saved_max_val > 1:
        top: float = node._saved_max_val
        return ~((tensor <= 0) | (tensor >= top))
    return None


def may_approximate(node: Node, name: str, saved: dict[str, torch.Tensor]) -> bool:
    """Whether the tensor `name`, among those that the step has `saved`, may be coded lossily.

    Unless the step is a product, the caller must also check that its result feeds a product.
    """
    step, tensor = _name_of(node), saved[name]
    if name not in _PRODUCTS.get(step, _SMOOTH.get(step, [])) or not tensor.requires_grad:
        return False
    if step.endswith("Norm") and _is_off_centre(saved):
        return False
    # A broadcast factor is a gate, a norm's statistic or a table, and stays exact.
    if step == "Mul" and tensor.numel() < math.prod(node._input_metadata[0].shape):
        return False
    source = tensor.grad_fn
    return source is None or not (_is_probability(source) or _is_weight(source))


def _is_off_centre(saved: dict[str, torch.Tensor]) -> bool:
    """Whether a norm's input has a mean that is large compared with its standard deviation.

    A norm saves its input's means as result1, and the inverse standard deviations as result2.
    """
    if "result2" not in saved:
        return False
    means, inverses = saved["result1"], saved["result2"]
    if not means.numel():
        means, inverses = saved["running_mean"], saved["running_var"].rsqrt()
    offsets = (means.detach().float() * inverses.detach()).square().mean().sqrt()
    return not offsets <= _MOST_SPREADS_OFF_CENTRE


def _is_probability(node: Node) -> bool:
    """Whether the node yields probabilities, looking back through copies and constant factors.

    Dropout's mask is such a factor.
    """
    for _ in range(_MOST_STEPS_BACK):
        parents = parents_of(node)
        if len(parents) != 1 or not (_name_of(node) in _COPIES or _name_of(node) == "Mul"):
            break
        node = parents[0]
    return _name_of(node) in _PROBABILITIES


def _is_weight(node: Node, steps: int = _MOST_STEPS_BACK) -> bool:
    """Whether the node's result comes from parameters alone, as under autocast or weight norm."""
    if hasattr(node, "variable"):
        return isinstance(node.variable, torch.nn.Parameter)
    name = _name_of(node)
    if not steps or name in _PRODUCTS or name == "Embedding" or name.startswith("Native"):
        return False
    return all(_is_weight(parent, steps - 1) for parent in parents_of(node))
