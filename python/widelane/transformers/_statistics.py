"""Sums over a stream of windows: all that calibration keeps of the text."""

import contextlib
from typing import Any

import torch

from ._groups import Group, unwindowed_cache
from ._kv import KvLayers
from ._layers import take_apart
from ._model import Model, predict, prefill

#: The codec keeps this many first tokens (attention sinks) exact, so the statistics omit them.
SINKS = 4


class GroupSums:
    """One group's second moments, taken about the first window's mean to keep precision."""

    def __init__(self, group: Group, features: int) -> None:
        def zeros(*shape: int) -> torch.Tensor:
            return torch.zeros(shape, dtype=torch.float32, device=group.device)

        self.group = group
        self.origin: torch.Tensor | None = None
        self.squares = zeros(group.values, group.values)
        #: The products of the values with each feature, and in the last row with the constant 1.
        self.products = zeros(features + 1, group.values)
        size = group.head_size
        self.fisher = zeros(group.values // size, size, size)

    def add(self, kv: KvLayers, features: torch.Tensor) -> None:
        rows = self.group.rows(kv)[SINKS:]
        if self.origin is None:
            self.origin = rows.mean(0)
        rows -= self.origin
        self.squares.addmm_(rows.T, rows)
        self.products.addmm_(features.to(rows.device).T, rows)

    def add_gradients(self, gradients: KvLayers, weights: torch.Tensor) -> None:
        rows = self.group.rows(gradients)[SINKS:] * weights.to(self.group.device)[:, None]
        heads = rows.view(len(rows), -1, self.group.head_size).transpose(0, 1)
        # A sliding layer's gradients fall on only the tokens in its window, so scale them up.
        held = min(len(rows), self.group.window or len(rows))
        self.fisher.baddbmm_(heads.mT, heads, alpha=len(rows) / held)


def sensitivities(gradients: KvLayers) -> torch.Tensor:
    """Each token's squared gradient, float64 on the CPU."""
    norms = (
        torch.linalg.vector_norm(gradient[:, SINKS:], dim=(0, 2), dtype=torch.float64).cpu()
        for pair in gradients.values()
        for gradient in pair
    )
    return torch.stack(list(norms)).square().sum(0).clamp_min(1e-60)


def tempering(sensitivity: torch.Tensor) -> torch.Tensor:
    """Weights for the tokens' gradients, without which a few tokens would dominate the sums.

    Each token's sensitivity is capped at the window's mean, and every window has the same total.
    """
    capped = sensitivity.clamp_max(sensitivity.mean())
    return (capped / capped.sum() / sensitivity).sqrt().float()


def prefix_of(model: Model, ids: torch.Tensor, layers: set[int]) -> tuple[Any, KvLayers]:
    cache = prefill(model, ids, unwindowed_cache(model))
    return cache, {i: (cache.layers[i].keys[0], cache.layers[i].values[0]) for i in sorted(layers)}


def gradients_of(
    model: Model, cache: Any, kv: KvLayers, tail: torch.Tensor, generator: torch.Generator
) -> KvLayers:
    """The gradients by the KV of the log-likelihood of labels sampled from the model itself.

    These estimate the Fisher information. `cache` cannot be used afterwards.
    """
    leaves = [t.detach().requires_grad_() for pair in kv.values() for t in pair]
    with torch.enable_grad(), _keeping_states(cache):
        for index, keys, values in zip(kv, leaves[::2], leaves[1::2], strict=True):
            cache.layers[index].keys, cache.layers[index].values = keys[None], values[None]
        predicted = predict(model, tail, cache)
        draws = torch.rand(len(tail), 1, generator=generator).to(predicted.device)
        labels = torch.searchsorted(predicted.detach().exp().cumsum(1), draws)
        likelihood = predicted.gather(1, labels.clamp_max(predicted.shape[1] - 1)).sum()
        found = torch.autograd.grad(likelihood, leaves, materialize_grads=True)
    # A float16 model's gradients can overflow.
    found = tuple(gradient.nan_to_num(0, 0, 0) for gradient in found)
    return dict(zip(kv, zip(found[::2], found[1::2], strict=True), strict=True))


def _keeping_states(cache: Any) -> contextlib.AbstractContextManager[Any]:
    """Makes autograd save copies of recurrent states, which their layers overwrite in place."""
    states = {
        tensor.untyped_storage().data_ptr()
        for layer in take_apart(cache)
        for name, tensor in layer.tensors.items()
        if "states" in name
    }
    if not states:
        return contextlib.nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.detach().clone() if t.untyped_storage().data_ptr() in states else t.detach(),
        lambda t: t,
    )
