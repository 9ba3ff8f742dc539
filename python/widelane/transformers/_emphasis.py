"""Estimates how much later predictions depend on each token, so the codec can spend bits there."""

import torch

from ._fit import Regression

# After this many occurrences, a token's own measurements outweigh the estimate from its embedding.
_PRIOR_TOKENS = 20
_LEAST, _MOST = 0.7, 1.75
_ROWS_AT_ONCE = 4096


class EmphasisSums:
    """Sums of sensitivity for each token id, scaled so that each window's average is 1."""

    def __init__(self, vocabulary: int) -> None:
        self.counts, self.logs, self.sums = torch.zeros(3, vocabulary, dtype=torch.float64)

    def add(self, ids: torch.Tensor, sensitivity: torch.Tensor) -> None:
        # Skip the last sixteenth: those tokens matter because they are recent, whatever their ids.
        early = len(ids) * 15 // 16
        ids, relative = ids[:early], sensitivity[:early] / sensitivity[:early].mean()
        self.counts.index_add_(0, ids, torch.ones_like(relative))
        self.logs.index_add_(0, ids, (relative + 0.1).log())
        self.sums.index_add_(0, ids, relative.clamp_max(30))

    def fit(self, features: torch.Tensor) -> torch.Tensor:
        """Returns each token id's emphasis, which is the fourth root of its relative sensitivity.

        Steps in inverse proportion to the square root give the least damage. Half of that is left
        to each group's model of importance, which sees the token's values too.
        """

        def with_constant(rows: torch.Tensor) -> torch.Tensor:
            return torch.nn.functional.pad(rows.double(), (0, 1), value=1)

        seen = self.counts > 0
        known = with_constant(features[seen])
        regression = Regression(known.T @ (known * self.counts[seen, None]))
        slopes = regression.solve(known.T @ self.logs[seen, None], ridge=300).double()[:, 0]
        blocks = features.split(_ROWS_AT_ONCE)
        suggested = torch.cat([with_constant(rows) @ slopes for rows in blocks]).exp()
        ratios = self.sums / suggested
        ratios *= self.counts.sum() / ratios.sum()
        logs: torch.Tensor = (
            suggested * (ratios + _PRIOR_TOKENS) / (self.counts + _PRIOR_TOKENS)
        ).log()
        logs -= logs @ self.counts / self.counts.sum()
        return (logs / 4).exp().clamp(_LEAST, _MOST).float()
