"""Which layers of a model can be calibrated, and which of them share a transform."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicLayer

from .._native import Error
from .._torch import LOSSY_DTYPES
from ._layers import Layer, is_latent, take_apart
from ._model import Model, context_of, new_cache, prefill, text_config
from ._rope import Rotation, find_rotation, steady_positions

# A larger group saves bits, but the time to code each value grows in proportion to its size.
_MOST_VALUES, _MOST_LAYERS = 4096, 6


@dataclass(frozen=True)
class Group:
    layers: list[int]
    heads: range
    head_size: int
    rotations: list[Rotation]
    window: int | None
    device: torch.device

    @property
    def values(self) -> int:
        return len(self.layers) * 2 * len(self.heads) * self.head_size

    def rows(self, kv: dict[int, tuple[torch.Tensor, torch.Tensor]]) -> torch.Tensor:
        """[tokens, values] without RoPE, from keys and values that start at position 0."""
        planes = []
        for index, rotation in zip(self.layers, self.rotations, strict=True):
            keys, values = (
                t[self.heads.start : self.heads.stop].to(self.device) for t in kv[index]
            )
            planes += [rotation.undo(keys, torch.arange(keys.shape[1])), values.float()]
        return torch.cat(planes).transpose(0, 1).flatten(1)


def unwindowed_cache(model: Model) -> Any:
    """A cache whose sliding layers keep every token. The model still masks the old ones."""
    cache = new_cache(model)
    for index, layer in enumerate(take_apart(cache)):
        if layer.kind == "sliding":
            cache.layers[index] = DynamicLayer()
    return cache


def plan_groups(
    model: Model, ids: torch.Tensor, tp: int, pp: int
) -> tuple[list[Group], dict[int, str]]:
    """Returns the groups, and for each layer that is in no group, the reason."""
    ids = ids[:16]
    shift = min(257, context_of(model) - len(ids), steady_positions(model) - len(ids))
    layers, shifted = (
        take_apart(prefill(model, ids, new_cache(model), position_ids=torch.arange(len(ids)) + at))
        for at in (0, shift)
    )
    rotations, left_out = {}, {}
    for index, layer in enumerate(layers):
        if reason := _obstacle(model, layer):
            left_out[index] = reason
        elif layer.tensors:
            keys = layer.tensors["keys"], shifted[index].tensors["keys"]
            if rotation := find_rotation(model, *keys, shift):
                rotations[index] = rotation
            else:
                left_out[index] = "an unknown kind of position encoding"

    groups = []
    for stage in _stages(text_config(model).num_hidden_layers, pp):
        alike: dict[tuple[int, int, int | None], list[int]] = {}
        for index in (index for index in stage if index in rotations):
            _, heads, _, size = layers[index].tensors["keys"].shape
            alike.setdefault((heads, size, layers[index].window), []).append(index)
        for (heads, size, window), indices in alike.items():
            shares = list(_shares(heads, size, tp))
            most = min(_MOST_VALUES // (2 * size * max(map(len, shares))), _MOST_LAYERS)
            for run, share in itertools.product(_even_runs(len(indices), max(most, 1)), shares):
                own = indices[run.start : run.stop]
                device = layers[own[0]].tensors["keys"].device
                groups.append(Group(own, share, size, [rotations[i] for i in own], window, device))
    return sorted(groups, key=lambda group: group.layers[0]), left_out


def _obstacle(model: Model, layer: Layer) -> str | None:
    if "keys" not in layer.tensors:
        return "recurrent state" if layer.tensors else None
    if is_latent(text_config(model)):
        return "latent attention (MLA)"
    keys, values = layer.tensors["keys"], layer.tensors["values"]
    if keys.shape != values.shape or keys.shape[-1] % 2:
        return "keys and values of unequal or odd width"
    if keys.dtype not in LOSSY_DTYPES:
        return f"a cache of {keys.dtype}"
    return "a sliding window beside recurrent state" if layer.kind == "hybrid_sliding" else None


def _stages(layers: int, pp: int) -> list[range]:
    """Each pipeline stage's layers. As in vLLM, spare ones go to the stages before the last."""
    if pp > layers:
        raise Error(f"pp is {pp}, and the model has only {layers} layers")
    each, spare = divmod(layers, pp)
    sizes = [each + (pp - 1 - spare <= stage < pp - 1) for stage in range(pp)]
    return [range(a, b) for a, b in itertools.pairwise([0, *itertools.accumulate(sizes)])]


def _shares(heads: int, size: int, tp: int) -> Iterator[range]:
    """Cuts the heads into ranges that each fit a group and lie within one tensor-parallel rank.

    With more ranks than heads, several ranks hold the same head.
    """
    if heads % tp and tp % heads:
        raise Error(f"tp is {tp}, and the model's {heads} KV heads cannot be shared out so")
    each = max(heads // tp, 1)
    for first in range(0, heads, each):
        for run in _even_runs(each, max(_MOST_VALUES // (2 * size), 1)):
            yield range(first + run.start, first + run.stop)


def _even_runs(count: int, most: int) -> list[range]:
    runs = math.ceil(count / most)
    return [range(i * count // runs, (i + 1) * count // runs) for i in range(runs)]
