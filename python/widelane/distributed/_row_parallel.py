"""Overlaps the sums of transformers' tensor parallelism with the products that feed them."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from .._errors import raises_error, wrong_type
from .._native import Error, Reduction
from ._backend import Group
from ._communicator import Communicator
from ._overlap import is_worth_slicing, summed_product


@raises_error
def overlap_sums(model: torch.nn.Module) -> int:
    """Has each row-parallel layer send its first rows while it computes the rest.

    `model` was loaded with a `tp_plan`, on a group of the back end "widelane". It acts on long
    inputs, without autograd or autocast. Returns the number of layers.
    """
    if not isinstance(model, torch.nn.Module):
        raise wrong_type("model", "a model of transformers", model)
    plan = getattr(model, "tp_plan", None) or {}
    count = 0
    for name, layer in model.named_modules():
        weight = getattr(layer, "weight", None)
        if (
            style_of(name, plan) != "rowwise"
            or type(layer) is not torch.nn.Linear
            or not isinstance(weight, DTensor)
        ):
            continue
        if weight.device_mesh.ndim != 1 or not weight.placements[0].is_shard(1):
            continue
        group = weight.device_mesh.get_group()
        if not isinstance(group, Group):
            raise Error('overlap_sums needs the back end "widelane": name it in init_process_group')
        if getattr(layer.forward, "func", None) is not _forward:
            layer.forward = functools.partial(_forward, layer, group, layer.forward)  # type: ignore[method-assign]
        count += 1
    if count == 0:
        raise Error("the model has no row-parallel layer that is split: load it with a tp_plan")
    return count


def style_of(name: str, plan: dict[str, str]) -> str | None:
    """A module's style in a `tp_plan`, which has a wildcard in place of a layer's number."""
    return plan.get(name) or plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name))


def _forward(layer: Any, group: Group, usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    x = args[0] if len(args) == 1 and not kwargs else None
    if type(x) is not torch.Tensor or torch.is_grad_enabled() or torch.compiler.is_compiling():
        return usual(*args, **kwargs)
    weight = layer.weight.to_local()
    is_plain = not torch.is_autocast_enabled(x.device.type) and x.dtype == weight.dtype
    if not (is_plain and x.shape[-1] == weight.shape[1] and is_worth_slicing(x)):
        return usual(x)
    like = x.new_empty(1).expand(*x.shape[:-1], len(weight))
    route, lane = group.router.route("all_reduce", like, Reduction.SUM), group.router.lane(x.device)
    if route is None or lane is None or not isinstance(lane.transport, Communicator):
        return usual(x)
    if not x.is_cuda:
        lane.runner.drain()  # Calls must reach the communicator in their order.
    out = summed_product(lane.transport, route, x, weight)
    if layer.bias is None:
        return out
    return out.add_(layer.bias.to_local() if isinstance(layer.bias, DTensor) else layer.bias)
