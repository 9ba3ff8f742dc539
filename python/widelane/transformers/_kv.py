"""The `calibrated` codec on torch tensors."""

from typing import TypeAlias

import torch

from .. import _native, _torch
from .._profile import Profile

#: By layer: keys and values of [heads, tokens, head size], all on one device.
KvLayers: TypeAlias = dict[int, tuple[torch.Tensor, torch.Tensor]]


def encode_kv(
    profile: Profile,
    rate: _native.Codec | float,
    layers: KvLayers,
    ids: torch.Tensor,
    positions: torch.Tensor,
    opens_sequence: bool = True,
) -> _native.KvFrame:
    """`rate` is a codec, or a quantisation step to use directly."""
    views, stream = _views(layers)
    tokens = [_torch.view_in_place(t.to("cpu", torch.int64).contiguous()) for t in (ids, positions)]
    arguments = (views, tokens[0], tokens[1], opens_sequence, stream)
    if isinstance(rate, _native.Codec):
        return _native.encode_kv(profile._loaded, rate, *arguments)
    return _native.encode_kv_at(profile._loaded, rate, *arguments)


def decode_kv(profile: Profile, frame: memoryview, layers: KvLayers) -> None:
    _native.decode_kv(profile._loaded, frame, *_views(layers))


def _views(layers: KvLayers) -> tuple[list[tuple[int, _native.View, _native.View]], int]:
    views = [
        (index, _torch.view_in_place(keys), _torch.view_in_place(values))
        for index, (keys, values) in layers.items()
    ]
    return views, _torch.current_stream(views[0][1].device)
