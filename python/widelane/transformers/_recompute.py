"""The two cheap ways to compute a part of a cache again: a few layers, or a few tokens.

Call them inside `undisturbed`.
"""

import contextlib
from typing import Any

import torch

from ._layers import Layer, put_together, take_apart
from ._model import Model, new_cache, run
from ._weights import meshes_of

_UPDATES = ("update", "update_conv_state", "update_recurrent_state")


class _Enough(Exception):
    pass


def first_layers(
    model: Model, depth: int, ids: torch.Tensor, positions: torch.Tensor | None, block: int
) -> list[Layer]:
    """Layers 0 to `depth` for one row, `block` tokens at a time."""
    cache = new_cache(model)
    # Every rank of a sharded model must finish the collectives of a pass.
    patched = [] if meshes_of(model) else cache.layers[depth:]
    for index, layer in enumerate(patched):
        if index > 0:
            vars(layer).update(dict.fromkeys(_UPDATES, _stop))
        elif not hasattr(layer, "number_of_states"):
            layer.update = _stopping_after(layer.update)
    for start in range(0, len(ids), block):
        inputs = {} if positions is None else {"position_ids": positions[start : start + block]}
        with contextlib.suppress(_Enough):
            run(model, ids[start : start + block], cache, **inputs)
    for layer in patched:
        for name in _UPDATES:
            vars(layer).pop(name, None)
    return take_apart(cache)[: depth + 1]


def replay(
    model: Model, layers: list[Layer], first: int, ids: torch.Tensor, inputs: dict[str, Any]
) -> dict[tuple[int, str], torch.Tensor]:
    """The keys and values of `ids`, on top of the `first` tokens of layers that hold them all."""
    fresh: dict[tuple[int, str], torch.Tensor] = {}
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
        # Only their shapes are kept, so that the cache is not in memory twice.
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


def _stop(*_: Any, **__: Any) -> None:
    raise _Enough


def _stopping_after(update: Any) -> Any:
    def stopping(*args: Any, **kwargs: Any) -> None:
        update(*args, **kwargs)
        raise _Enough

    return stopping
