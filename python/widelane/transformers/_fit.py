"""Fits a group's tensors in a profile to the sums gathered during calibration."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from .._native import Error
from ._statistics import GroupSums

# The fraction of a Fisher matrix's diagonal that is added to it, as damping.
_DAMPING = 0.2
# Compresses the differences between heads: one measured as 16 times as sensitive as another is
# treated as 8 times.
_HEAD_POWER = 0.75
# The ridge regression's penalty, as a number of tokens.
_RIDGE = 100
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
    channel_spreads = (sums.squares.diagonal() / regression.tokens).sqrt()
    explained = sums.products - regression.squares.to(device).float() @ prediction
    covariance = sums.squares.addmm_(sums.products.T, prediction, alpha=-1)
    covariance.addmm_(prediction.T, explained, alpha=-1).div_(regression.tokens)

    fisher = _regularised(sums.fisher.double(), channel_spreads.double().view(-1, group.head_size))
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
    variances = 0.75 * squares / tokens + 0.25 * variances.clamp_min(0)
    spreads, order = variances.sqrt().sort(descending=True)

    gain = 1 / max(
        float(spreads[0]) / _LARGEST_SPREAD, float(largest_channel) / _LARGEST_CHANNEL, 1e-12
    )
    predicted = (prediction[:-1] * roots * gain).clamp(-_LARGEST_HALF, _LARGEST_HALF)
    basis = join_basis(predicted, _by_head(components.T[order], restore), fisher)
    padding = -group.values % 32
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
        "basis": torch.nn.functional.pad(basis, (0, 0, 0, padding)),
    }
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def _regularised(fisher: torch.Tensor, spreads: torch.Tensor) -> torch.Tensor:
    """Regularises Fisher matrices, which come from few samples.

    Each is shrunk towards its diagonal, and the heads' scales towards each other.
    """
    diagonal = fisher.diagonal(dim1=-2, dim2=-1)
    if not diagonal.any():
        return torch.diag_embed(torch.ones_like(diagonal))
    # Put a floor under the diagonal, so that no channel is ignored because this text did not use
    # it.
    diagonal += _DAMPING * diagonal + 1e-4 * diagonal.mean(1, keepdim=True) + 1e-9 * diagonal.mean()
    stakes = (diagonal * spreads.square()).mean(1).clamp_min(1e-20)
    return fisher * stakes[:, None, None] ** (_HEAD_POWER - 1)


def join_basis(
    predicted: torch.Tensor, components: torch.Tensor, fisher: torch.Tensor
) -> torch.Tensor:
    """Builds a group's `basis` tensor.

    The encoder's extra columns are computed from the rows after rounding to float16, as they are
    stored.
    """
    predicted, components = predicted.half(), components.half()
    taken_off = components.float() @ _by_head(predicted.float(), fisher.float()).T
    return torch.cat(
        [
            torch.nn.functional.pad(predicted, (0, len(predicted))),
            torch.cat(
                [components, taken_off.neg_().clamp_(-_LARGEST_HALF, _LARGEST_HALF).half()], 1
            ),
        ]
    )


def _by_head(rows: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """Multiplies by the matrix that has `blocks` on its diagonal."""
    heads = rows.unflatten(1, blocks.shape[:2])
    return torch.einsum("thi,hij->thj", heads, blocks).flatten(1)
