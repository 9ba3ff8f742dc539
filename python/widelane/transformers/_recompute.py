"""Two cheap ways to recompute part of a cache: only a few layers, or only a few tokens.

Call them inside `undisturbed`.
"""

import contextlib
import functools
from typing import Any

import torch

from ._distance import Kv, token_errors
from ._layers import Layer, put_together, take_apart
from ._model import Model, new_cache, run
from ._weights import meshes_of

# The methods that write to a cache, each with the position of its `layer_idx` argument.
_UPDATES = {"update": 2, "update_conv_state": 1, "update_recurrent_state": 1}


_BLOCK = 1024


class _StopPass(Exception):
    pass


def first_layers(
    model: Model, depth: int | None, ids: torch.Tensor, positions: torch.Tensor | None, block: int
) -> list[Layer]:
    """Computes layers 0 to `depth` (or all, for None) for one row, `block` tokens at a time."""
    cache = new_cache(model)
    # A sharded model cannot stop early, because every rank must finish the pass's collectives.
    if depth is not None and not meshes_of(model):
        _stop_after(cache, depth)
    for start in range(0, len(ids), block):
        inputs = {} if positions is None else {"position_ids": positions[start : start + block]}
        with contextlib.suppress(_StopPass):
            run(model, ids[start : start + block], cache, **inputs)
    for name in _UPDATES:
        vars(cache).pop(name, None)
    return take_apart(cache)[: None if depth is None else depth + 1]


def last_position(model: Model, first: Layer, ids: torch.Tensor) -> int:
    """Finds the last token's position, by trying each until the first layer's keys match.

    The search goes past the token count, because a long video can take more positions than tokens.
    """
    count = 2 * len(ids) + _BLOCK
    found, errors = first.tensors["keys"][:, :, -1:], []
    # Try fewer positions at once than the window holds, or a sliding layer would drop some.
    for positions in torch.arange(count).split(min(_BLOCK, (first.window or _BLOCK) - 1)):
        tried = first_layers(model, 0, ids[-1].expand(len(positions)), positions, _BLOCK)[0]
        keys = tried.tensors["keys"]
        errors.append(token_errors(keys, found.expand_as(keys))[0])
    return int(torch.cat(errors).argmin())


def replay(
    model: Model, layers: list[Layer], first: int, ids: torch.Tensor, inputs: dict[str, Any]
) -> Kv:
    """Recomputes the KV of `ids` on top of the first `first` tokens of `layers`.

    The layers must not have dropped any token.
    """
    fresh: Kv = {}
    cache = put_together([layer.first_tokens(first) for layer in layers], model)
    update = cache.update

    def noting(keys: Any, values: Any, index: int, *args: Any, **kwargs: Any) -> Any:
        layer = cache.layers[index]
        if keys is None or not layer.is_initialized:
            return update(keys, values, index, *args, **kwargs)
        fresh[index, "keys"], fresh[index, "values"] = keys, values
        # The cache may have been kept in a narrower dtype, or on another device.
        layer.keys, layer.values = layer.keys.to(keys), layer.values.to(values)
        whole = update(keys, values, index, *args, **kwargs)
        # Keep only the shapes from here on, so that the cache is not in memory twice.
        layer.keys, layer.values = (
            t.new_zeros(()).expand_as(t) for t in (layer.keys, layer.values)
        )
        return whole

    cache.update = noting
    try:
        run(model, ids, cache, **inputs)
    finally:
        del cache.update
    return fresh


def _stop_after(cache: Any, depth: int) -> None:
    """Makes a pass stop as soon as layer `depth` is written to the cache.

    A layer without recurrent state stops it before its own attention.
    """

    def stopping(update: Any, place: int, *args: Any, **kwargs: Any) -> Any:
        index = args[place] if len(args) > place else kwargs["layer_idx"]
        if index > depth:
            raise _StopPass
        result = update(*args, **kwargs)
        if index == depth and not hasattr(cache.layers[index], "number_of_states"):
            raise _StopPass
        return result

    for name, place in _UPDATES.items():
        setattr(cache, name, functools.partial(stopping, getattr(cache, name), place))
