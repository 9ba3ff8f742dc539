"""From a group's sums to its tensors in a profile."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch

from .._native import Error
from ._statistics import GroupSums

# The share of its diagonal that is added to a Fisher matrix, as it comes from few samples.
_DAMPING = 0.05
# The regression's penalty, in tokens.
_RIDGE = 100
# The sizes that keep the codec's float16 sums far from both overflow and underflow.
_LARGEST_SPREAD, _LARGEST_CHANNEL = 16, 64


@dataclass(frozen=True)
class Regression:
    """The features' side of the prediction, which all groups share."""

    #: [features + 1, features + 1], float64. The last feature is the constant one.
    squares: torch.Tensor

    @property
    def tokens(self) -> float:
        return float(self.squares[-1, -1])

    def solve(self, products: torch.Tensor) -> torch.Tensor:
        squares = self.squares.to(products.device)
        penalty = squares.diagonal() * (_RIDGE / self.tokens) + 1e-6
        penalty[-1] = 0
        solved: torch.Tensor = torch.linalg.solve(squares + penalty.diag(), products.double())
        return solved.float()


def weigh_probes(sums: list[GroupSums]) -> list[torch.Tensor]:
    """Each group's Fisher matrices, with every kind of probe counting alike over the model."""
    diagonals = [s.fisher.diagonal(dim1=-2, dim2=-1).flatten(1).double().cpu() for s in sums]
    means = torch.cat(diagonals, 1).mean(1)
    shares = torch.where(means > 0, 1 / means, 0)
    weighed = []
    for own in sums:
        device = own.fisher.device
        fisher = torch.einsum("p,phij->hij", shares.to(device), own.fisher.double())
        diagonal = fisher.diagonal(dim1=-2, dim2=-1)
        # No channel is ignored merely because the text never leaned on it.
        diagonal += _DAMPING * diagonal + 1e-4 * diagonal.mean(1, keepdim=True) + 1e-9
        weighed.append(fisher)
    return weighed


def fit_group(
    sums: GroupSums,
    fisher: torch.Tensor,
    regression: Regression,
    held_out: Iterable[tuple[torch.Tensor, torch.Tensor]],
) -> dict[str, torch.Tensor]:
    """`held_out` gives rows and their features. It uses up `sums`."""
    group, device = sums.group, sums.squares.device
    if sums.origin is None or not sums.squares.isfinite().all():
        raise Error(f"layers {group.layers} hold values that are not finite; try another dtype")
    roots = fisher.diagonal(dim1=-2, dim2=-1).sqrt()
    fisher = (fisher / roots[:, :, None] / roots[:, None, :]).half()
    strengths, axes = torch.linalg.eigh(fisher.double())
    whiten, restore = ((axes * strengths[:, None] ** p @ axes.mT).float() for p in (0.5, -0.5))
    roots = roots.flatten().float()

    prediction = regression.solve(sums.products)
    largest_channel = (sums.squares.diagonal() / regression.tokens).sqrt().mul(roots).max()
    explained = sums.products - regression.squares.to(device).float() @ prediction
    covariance = sums.squares.addmm_(sums.products.T, prediction, alpha=-1)
    covariance.addmm_(prediction.T, explained, alpha=-1).div_(regression.tokens)
    covariance = _by_head(_by_head(covariance.mul_(roots).mul_(roots[:, None]), whiten).T, whiten)
    variances, components = torch.linalg.eigh(covariance)
    del covariance, sums.squares

    # The text that chose the components flatters the strong ones, and hides the weak.
    squares, tokens = torch.zeros_like(variances), 0
    for rows, features in held_out:
        residual = rows - sums.origin - features.to(device) @ prediction
        squares += (_by_head(residual * roots, whiten) @ components).square().sum(0)
        tokens += len(rows)
    variances = 0.75 * squares / tokens + 0.25 * variances.clamp_min(0)
    spreads, order = variances.sqrt().sort(descending=True)

    gain = 1 / max(float(spreads[0]) / _LARGEST_SPREAD, float(largest_channel) / _LARGEST_CHANNEL, 1e-12)
    predicted = (prediction[:-1] * roots * gain).clamp(-6e4, 6e4)
    basis = torch.cat([predicted.half(), _by_head(components.T[order], restore).half()])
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


def _by_head(rows: torch.Tensor, blocks: torch.Tensor) -> torch.Tensor:
    """Multiplies by the matrix that has `blocks` on its diagonal."""
    heads = rows.reshape(len(rows), len(blocks), -1)
    return torch.einsum("thi,hij->thj", heads, blocks).flatten(1)
