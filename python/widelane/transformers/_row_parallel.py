"""Finds the layers whose outputs tensor parallelism sums, from a model's own plan."""

import torch

from .._native import Error
from ..distributed._row_parallel import style_of
from ._model import Model, name_of, unwrapped

#: The plan's styles in which each rank multiplies a slice of the input features.
_ROW_PARALLEL_STYLES = frozenset({"rowwise", "rowwise_rep", "rowwise_split_input"})
#: The styles that stay exact. None has a sum in the forward pass, except a vocabulary-parallel
#: embedding, where all terms but one are zero and engines may as well keep the table whole.
_EXACT_STYLES = frozenset(
    {
        "colwise",
        "colwise_gather_output",
        "colwise_rep",
        "embedding_colwise",
        "embedding_rowwise",
        "mla_kv_a_proj",
        "packed_colwise",
        "replicate",
        "replicated_with_grad_allreduce",
        "unit_colwise",
    }
)


def row_parallel_layers(model: Model) -> list[torch.nn.Linear]:
    """The layers that the plan marks "rowwise". Raises if the model has sums of another kind."""
    model = unwrapped(model)
    title = name_of(model)
    plan: dict[str, str] = getattr(model, "tp_plan", None) or {}
    layers = []
    for name, module in model.named_modules():
        # Many plans leave the experts out, though every engine sums their outputs too.
        if name.endswith(".experts") or type(module).__name__.endswith("Experts"):
            raise Error(f"{title} has experts ({name}), whose sums cannot be simulated")
        style = style_of(name, plan)
        if style is None or style in _EXACT_STYLES:
            continue
        if style not in _ROW_PARALLEL_STYLES:
            raise Error(
                f"the tensor-parallel plan of {title} gives {name} the style {style!r}, which "
                "cannot be simulated"
            )
        if type(module) is not torch.nn.Linear or type(module.weight) is not torch.nn.Parameter:
            raise Error(
                f"the row-parallel layer {name} ({type(module).__name__}) is not a plain "
                "torch.nn.Linear; load the model without quantisation, adapters or sharding"
            )
        layers.append(module)
    if not layers:
        raise Error(
            f"{title} has no tensor-parallel plan that names a row-parallel layer: there is no "
            '"rowwise" entry for one in its tp_plan'
        )
    return layers
