"""Fits a group's tensors in a profile to the sums gathered during calibration."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from .._link import encode
from .._native import Error
from ._statistics import GroupSums

# The ridge regression's penalty, as a number of tokens.
_RIDGE, _IMPORTANCE_RIDGE = 100, 1000
#: A token's importance is estimated from at most this many of its strongest coefficients.
IMPORTANCE_RANK = 256
# Steps in inverse proportion to the square root of the importance give the least damage. The power
# is a little higher, because a regression shrinks its estimates towards the mean.
_IMPORTANCE_POWER = 0.55
# The directions are rounded to this fraction of a usual entry, which takes under 11 bits. That
# adds an error of about 0.1% of what they code.
_DIRECTION_STEP = 0.003
# The sizes that keep the codec's float16 sums far from both overflow and underflow.
_LARGEST_SPREAD, _LARGEST_CHANNEL = 16, 64
_LARGEST_HALF = torch.finfo(torch.float16).max


@dataclass(frozen=True)
class Regression:
    """Ridge regression from token features to KV. All groups share the features' Gram matrix."""

    #: [features + 1, features + 1], float64. The last feature is the constant one.
    squares: torch.Tensor

    @property
    def tokens(self) -> float:
        return float(self.squares[-1, -1])

    def solve(self, products: torch.Tensor, ridge: float = _RIDGE) -> torch.Tensor:
        squares = self.squares.to(products.device)
        penalty = squares.diagonal() * (ridge / self.tokens) + 1e-6
        penalty[-1] = 0
        solved: torch.Tensor = torch.linalg.solve(squares + penalty.diag(), products.double())
        return solved.float()


def fit_group(
    sums: GroupSums,
    regression: Regression,
    held_out: Iterable[tuple[torch.Tensor, torch.Tensor]],
) -> dict[str, torch.Tensor]:
    """Returns the group's tensors. It overwrites `sums`, which cannot be used afterwards.

    `held_out` yields KV rows that were not in the sums, with their features.
    """
    group, device = sums.group, sums.squares.device
    if sums.origin is None or not sums.squares.isfinite().all():
        raise Error(f"layers {group.layers} hold values that are not finite; try another dtype")
    prediction = regression.solve(sums.products)
    channel_spreads = sums.channel_spreads()
    fisher = sums.fisher()
    explained = sums.products - regression.squares.to(device).float() @ prediction
    covariance = sums.squares.addmm_(sums.products.T, prediction, alpha=-1)
    covariance.addmm_(prediction.T, explained, alpha=-1).div_(regression.tokens)

    roots = fisher.diagonal(dim1=-2, dim2=-1).sqrt()
    fisher = (fisher / roots[:, :, None] / roots[:, None, :]).half()
    strengths, axes = torch.linalg.eigh(fisher.double())
    whiten, restore = ((axes * strengths[:, None] ** p @ axes.mT).float() for p in (0.5, -0.5))
    roots = roots.flatten().float()
    largest_channel = (channel_spreads * roots).max()
    covariance = _by_head(_by_head(covariance.mul_(roots).mul_(roots[:, None]), whiten).T, whiten)
    variances, components = torch.linalg.eigh(covariance)
    del covariance, sums.squares

    # On the text that chose the components, strong variances are overestimated and weak ones
    # underestimated. Measure them again on held-out text.
    squares, tokens = torch.zeros_like(variances), 0
    for rows, features in held_out:
        residual = rows - sums.origin - features.to(device) @ prediction
        squares += (_by_head(residual * roots, whiten) @ components).square().sum(0)
        tokens += len(rows)
    variances = variances.clamp_min(0)
    expected = 0.75 * squares / tokens + 0.25 * variances
    # Rounding the directions leaks a little of the strong components into every other one.
    expected += expected.mean() * _DIRECTION_STEP**2 / 12
    spreads, order = expected.sqrt().sort(descending=True)

    gain = 1 / max(
        float(spreads[0]) / _LARGEST_SPREAD, float(largest_channel) / _LARGEST_CHANNEL, 1e-12
    )
    predicted = (prediction[:-1] * roots * gain).clamp(-_LARGEST_HALF, _LARGEST_HALF)
    padding = -group.values % 32
    directions = torch.nn.functional.pad(_by_head(components.T[order], restore), (0, 0, 0, padding))

    # The features and the coefficients are all uncorrelated, so each has a regression of its own.
    slopes = regression.solve(sums.importance_features[:, None], _IMPORTANCE_RIDGE)[:, 0]
    unexplained = sums.importance_values - sums.importance_features @ prediction
    strongest = order[:IMPORTANCE_RANK]
    products = _by_head((unexplained * roots)[None], whiten)[0] @ components[:, strongest]
    # A component that is only rounding noise must not get a weight.
    known = variances[strongest] + 1e-6 * variances.mean()
    weights = products / (known * gain * (regression.tokens + _IMPORTANCE_RIDGE)).clamp_min(1e-30)
    weights = torch.nn.functional.pad(
        weights, (0, min(len(directions), IMPORTANCE_RANK) - len(weights))
    )

    tensors = {
        "layers": torch.tensor(group.layers, dtype=torch.int32),
        "heads": torch.tensor([group.heads.start, len(group.heads)], dtype=torch.int32),
        "pairs": torch.stack([rotation.pairs for rotation in group.rotations]).int(),
        "frequencies": torch.stack([rotation.frequencies for rotation in group.rotations]),
        "mean": sums.origin + prediction[-1],
        "scale": 1 / (roots * gain),
        "gain": torch.tensor([gain], dtype=torch.float32),
        "fisher": fisher,
        "spreads": torch.nn.functional.pad(spreads * gain, (0, padding)),
        "importance": _IMPORTANCE_POWER * torch.cat([slopes[-1:], slopes[:-1], weights]),
    } | basis_tensors(predicted, directions, fisher)
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def basis_tensors(
    predicted: torch.Tensor, directions: torch.Tensor, fisher: torch.Tensor
) -> dict[str, torch.Tensor]:
    """The tensors that hold a group's basis: a row for each feature, and for each component.

    The encoder's corrections are computed from the rows after rounding, as they are stored.
    """
    usual = directions.shape[1] ** -0.5
    unit = torch.tensor(max(_DIRECTION_STEP * usual, float(directions.abs().max()) / 32767)).float()
    integers = (directions / unit).round()
    predicted = predicted.half()
    taken_off = (integers * unit).half().float() @ _by_head(predicted.float(), fisher.float()).T
    frame = encode(integers.to("cpu", torch.int16), "lossless")
    return {
        "prediction": predicted.cpu(),
        "directions": torch.frombuffer(bytearray(bytes(frame)), dtype=torch.uint8),
        "unit": unit[None],
        "corrections": taken_off.neg_().clamp_(-_LARGEST_HALF, _LARGEST_HALF).half().cpu(),
    }


def _by_head(rows: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """Multiplies by the matrix that has `blocks` on its diagonal."""
    heads = rows.unflatten(1, blocks.shape[:2])
    return torch.einsum("thi,hij->thj", heads, blocks).flatten(1)
