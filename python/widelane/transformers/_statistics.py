"""Sums over a stream of windows: all that calibration keeps of the text."""

import contextlib
from typing import Any

import torch

from ._groups import Group, unwindowed_cache
from ._kv import KvLayers
from ._layers import take_apart
from ._model import Model, draw, predict, prefill

#: The codec treats this many first tokens (attention sinks) apart, so the statistics omit them.
SINKS = 4
# The fraction of a Fisher matrix's diagonal that is added to it, as damping.
_DAMPING = 0.7
# Compresses the differences between heads: one measured as 16 times as sensitive as another is
# treated as 8 times.
_HEAD_POWER = 0.75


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
        #: The products of each token's importance with its values, and with its features.
        self.importance_values = zeros(group.values)
        self.importance_features = zeros(features + 1)
        self._tokens = 0
        # Each window's Fisher matrices are split into a shape, of trace 1, and a size. The sizes
        # are averaged by their roots, so that no one window decides a head's weight.
        size = group.head_size
        self._fisher_shapes = zeros(group.values // size, size, size)
        self._fisher_roots = zeros(group.values // size, 1, 1)

    def add(self, kv: KvLayers, features: torch.Tensor) -> torch.Tensor:
        """Adds a window. Returns its rows, less the origin."""
        rows = self.group.rows(kv)[SINKS:]
        if self.origin is None:
            self.origin = rows.mean(0)
        rows -= self.origin
        self._tokens += len(rows)
        self.squares.addmm_(rows.T, rows)
        self.products.addmm_(features.to(rows.device).T, rows)
        return rows

    def add_gradients(
        self, rows: torch.Tensor, features: torch.Tensor, gradients: KvLayers, weights: torch.Tensor
    ) -> None:
        """Adds the gradients of the window that add() was last given, and that it returned."""
        own = self.group.rows(gradients)[SINKS:]
        heads = own.view(len(own), -1, self.group.head_size).transpose(0, 1)
        tempered = heads * weights.to(own.device)[:, None]
        # A sliding layer's gradients fall on only the tokens in its window, so scale them up.
        held = min(len(own), self.group.window or len(own))
        fisher = tempered.mT @ tempered * (len(own) / held)
        traces = fisher.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
        self._fisher_shapes += fisher / traces.clamp_min(1e-30)
        self._fisher_roots += traces.sqrt()

        # Skip the last eighth: those tokens matter because they are recent, whatever they hold.
        early = slice(len(own) - held, len(own) - held // 8)
        importance = self._importance(heads[:, early])
        self.importance_values += importance @ rows[early]
        self.importance_features += importance @ features.to(own.device)[early]

    def channel_spreads(self) -> torch.Tensor:
        return (self.squares.diagonal() / self._tokens).sqrt()

    def fisher(self) -> torch.Tensor:
        """Each head's Fisher matrix so far, float64.

        They come from few samples, so each is shrunk towards its diagonal, and the heads' scales
        towards each other.
        """
        fisher = self._fisher_shapes.double() * self._fisher_roots.double().square()
        diagonal = fisher.diagonal(dim1=-2, dim2=-1)
        if not diagonal.any():
            return torch.diag_embed(torch.ones_like(diagonal))
        # Put a floor under the diagonal, so that no channel is ignored because this text did not
        # use it.
        diagonal += (
            _DAMPING * diagonal + 1e-4 * diagonal.mean(1, keepdim=True) + 1e-9 * diagonal.mean()
        )
        variances = self.channel_spreads().double().square().view_as(diagonal)
        stakes = (diagonal * variances).mean(1).clamp_min(1e-20)
        return fisher * stakes[:, None, None] ** (_HEAD_POWER - 1)

    def _importance(self, gradients: torch.Tensor) -> torch.Tensor:
        """The logarithm of the damage that the same step does to each token, less its mean.

        `gradients` is [heads, tokens, head size]. The codec's error has the inverse of the Fisher
        matrix as its covariance.
        """
        exact = gradients.double()
        damage = (exact @ torch.linalg.inv_ex(self.fisher()).inverse * exact).sum((0, 2))
        usual = damage.clamp_max(10 * damage.mean()).mean().clamp_min(1e-200)
        # The floor keeps a token that this window's tail ignored from counting as worthless.
        logs: torch.Tensor = (damage / usual + 0.5).log2()
        return (logs - logs.mean()).float()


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

    Each token's sensitivity is capped at five times the window's mean, and every window has the
    same total.
    """
    capped = sensitivity.clamp_max(5 * sensitivity.mean())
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
        likelihood = predicted.gather(1, draw(predicted.detach().exp(), generator)).sum()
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
