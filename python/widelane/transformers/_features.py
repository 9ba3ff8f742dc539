"""The features by which a profile predicts a token's KV: its embedding, quantised to int8."""

from collections.abc import Iterable

import torch

#: The real value of one step of an int8 feature.
UNIT = 1 / 128
# A wider embedding is reduced to this by PCA. Twice as many features would save 2% of the bits.
_MOST_FEATURES = 256
_ROWS_AT_ONCE = 4096


def token_features(embedding: torch.Tensor, windows: Iterable[torch.Tensor]) -> torch.Tensor:
    """Returns int8 [vocabulary, a multiple of 32] on the CPU."""
    vocabulary, width = embedding.shape

    def blocks() -> Iterable[torch.Tensor]:
        for rows in embedding.detach().split(_ROWS_AT_ONCE):
            yield torch.nn.functional.normalize(rows.float())

    # Weight tokens by their frequency, mixed with a uniform share for those that the text lacks.
    counts = torch.zeros(vocabulary)
    for ids in windows:
        counts += ids.bincount(minlength=vocabulary)
    shares = 0.5 * counts / counts.sum() + 0.5 / vocabulary
    weights = shares.to(embedding.device).split(_ROWS_AT_ONCE)
    mean = sum(w @ rows for w, rows in zip(weights, blocks(), strict=True))

    if width <= _MOST_FEATURES:
        axes = torch.eye(width, width + -width % 32, device=embedding.device)
    else:
        covariance = sum(
            (rows - mean).T @ ((rows - mean) * w[:, None])
            for w, rows in zip(weights, blocks(), strict=True)
        )
        axes = torch.linalg.eigh(covariance).eigenvectors[:, -_MOST_FEATURES:]
    features = torch.cat([((rows - mean) @ axes).cpu() for rows in blocks()])
    largest = torch.maximum(features.amax(0), -features.amin(0)).clamp_min(1e-20)
    return features.mul_(127 / largest).round_().to(torch.int8)
