"""Checks that token ids and positions are those that a cache was computed from.

`calibrated` would code a cache against the wrong ones without a murmur, and damage it. The first
layer's keys and values depend on nothing else, and are cheap to compute again.
"""

import contextlib
from typing import Any

import torch
from transformers import DynamicCache

from .._native import Error
from ._layers import Layer
from ._model import Model, evaluating, prefill
from ._rows import Row

_TOKENS_AT_ONCE = 4096
# Several times the rounding of bfloat16.
_TOLERANCE = 0.03


class _Enough(Exception):
    pass


class _FirstLayer(DynamicCache):
    """Stops the model as soon as it has made the first keys and values."""

    made: tuple[torch.Tensor, torch.Tensor]

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> Any:
        self.made = key_states[0], value_states[0]
        raise _Enough


def true_positions(
    model: Model, first: Layer, rows: list[Row], ids: torch.Tensor, candidates: list[torch.Tensor]
) -> torch.Tensor:
    """Returns the first candidate that explains the cache's first layer, or raises an Error."""
    faults = []
    with evaluating(model):
        for positions in candidates:
            found = (_fault(model, first, row, ids, positions) for row in rows)
            faults.append(next(filter(None, found), None))
            if faults[-1] is None:
                return positions
    raise Error(faults[0])


def _fault(
    model: Model, first: Layer, row: Row, ids: torch.Tensor, positions: torch.Tensor
) -> str | None:
    keys, values = row.take(first.tensors["keys"]), row.take(first.tensors["values"])
    gone = row.columns - first.tensors["keys"].shape[2]
    ids, positions = row.take(ids[:, gone:], 1), row.take(positions[:, gone:], 1)
    for start in range(0, len(ids), _TOKENS_AT_ONCE):
        part = slice(start, start + _TOKENS_AT_ONCE)
        probe = _FirstLayer()
        with contextlib.suppress(_Enough):
            prefill(model, ids[part], probe, position_ids=positions[part])
        wrong = torch.stack(
            [_differs(probe.made[0], keys[:, part]), _differs(probe.made[1], values[:, part])]
        ).cpu()
        if not wrong.any():
            continue
        token = int(wrong.any(0).nonzero()[0])
        which = "token ids or positions" if wrong[1, token] else "positions"
        return (
            f"the {which} are not those that this model computed the cache from: token "
            f"{start + token} of row {row.index} differs. Pass the token_ids, attention_mask and "
            "position_ids that the model had; a cache made from embeddings needs another codec"
        )
    return None


def _differs(expected: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
    """For each token. One that is not finite passes, as the codec keeps it exact."""
    if expected.shape != found.shape:
        raise Error(f"the cache is not this model's: its first layer is {list(found.shape)}")
    found = found.to(expected.device)
    error, size = (
        torch.linalg.vector_norm(t, dim=(0, 2), dtype=torch.float32)
        for t in (found - expected, expected)
    )
    differs: torch.Tensor = (error > _TOLERANCE * size) & error.isfinite()
    return differs
