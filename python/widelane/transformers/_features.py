"""What a profile knows of each token: its embedding, in bytes."""

from collections.abc import Iterable

import torch

#: What a byte is multiplied by.
UNIT = 1 / 128
# An embedding up to the first width is kept whole. A wider one is reduced to the second.
_WHOLE_WIDTH, _REDUCED_WIDTH = 768, 512
_ROWS_AT_ONCE = 4096


def token_features(embedding: torch.Tensor, windows: Iterable[torch.Tensor]) -> torch.Tensor:
    """Returns int8 [vocabulary, a multiple of 32] on the CPU."""
    vocabulary, width = embedding.shape

    def blocks() -> Iterable[torch.Tensor]:
        for rows in embedding.detach().split(_ROWS_AT_ONCE):
            yield torch.nn.functional.normalize(rows.float())

    # Common tokens matter most, but those that the text lacks must not be lost.
    counts = torch.zeros(vocabulary)
    for ids in windows:
        counts += ids.bincount(minlength=vocabulary)
    shares = 0.8 * counts / counts.sum() + 0.2 / vocabulary
    weights = shares.to(embedding.device).split(_ROWS_AT_ONCE)
    mean = sum(w @ rows for w, rows in zip(weights, blocks(), strict=True))

    if width <= _WHOLE_WIDTH:
        axes = torch.eye(width, width + -width % 32, device=embedding.device)
    else:
        covariance = sum(
            (rows - mean).T @ ((rows - mean) * w[:, None])
            for w, rows in zip(weights, blocks(), strict=True)
        )
        axes = torch.linalg.eigh(covariance).eigenvectors[:, -_REDUCED_WIDTH:]
    features = torch.cat([((rows - mean) @ axes).cpu() for rows in blocks()])
    largest = torch.maximum(features.amax(0), -features.amin(0)).clamp_min(1e-20)
    return features.mul_(127 / largest).round_().to(torch.int8)
