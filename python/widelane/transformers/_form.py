"""The form of a model's cache, and which parts of it a store keeps by token."""

import dataclasses
import json
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native, _torch
from .._native import Error
from ._identity import fingerprint
from ._layers import KV, Layer, is_latent, take_apart
from ._model import Model, evaluating, input_device, name_of, new_cache, prefill, text_config
from ._scope import arithmetic_of

# Hopeful, so that computing gets a try and is measured.
_GPU_FLOPS, _THREAD_FLOPS = 100e12, 60e9


@dataclass
class Form:
    fingerprint: str
    #: As they are after a few tokens.
    layers: list[Layer]
    is_latent: bool
    layout: str
    speed: _native.PrefillSpeed

    @property
    def is_recurrent(self) -> bool:
        return any(name not in KV for layer in self.layers for name in layer.tensors)

    @property
    def slides(self) -> bool:
        return any(layer.window for layer in self.layers)

    def check(self, layers: list[Layer], model: Model) -> None:
        if _signature(layers) != _signature(self.layers):
            raise Error(f"the cache is not {name_of(model)}'s: its layers differ in size or dtype")

    def empty(self, tokens: int, has_state: bool) -> list[Layer]:
        """Room for so many tokens."""

        def room(layer: Layer, name: str, like: torch.Tensor) -> torch.Tensor:
            shape = list(like.shape)
            if name in KV:
                shape[2] = min(tokens, layer.window - 1) if has_state and layer.window else tokens
            return like.new_empty(shape)

        return [
            dataclasses.replace(
                layer,
                seen=tokens if layer.seen else 0,
                tensors={name: room(layer, name, like) for name, like in layer.tensors.items()},
            )
            for layer in self.layers
        ]

    def is_paged(self, index: int, name: str, has_state: bool) -> bool:
        return name in KV and not (has_state and self.layers[index].window)

    def views(
        self, layers: list[Layer], has_state: bool
    ) -> tuple[_native.Pools, int, list[_native.View]]:
        """The tensors that are kept by token, their stream, and the state."""
        paged, state = [], []
        for index, layer in enumerate(layers):
            views = {name: _torch.view_in_place(tensor) for name, tensor in layer.tensors.items()}
            state += [v for name, v in views.items() if not self.is_paged(index, name, has_state)]
            if "keys" in views and self.is_paged(index, "keys", has_state):
                paged.append((index, views["keys"], views["values"], 0, self.is_latent))
        device = next((tensor.device for tensor in state), -1) if not paged else paged[0][1].device
        return _native.Pools(paged), _torch.current_stream(device), state


_forms: "weakref.WeakKeyDictionary[torch.nn.Module, tuple[Any, Form]]" = weakref.WeakKeyDictionary()


def form_of(model: Model) -> Form:
    device = input_device(model)
    identity, arithmetic = fingerprint(model), arithmetic_of(model)
    cast = torch.is_autocast_enabled(device.type) and torch.get_autocast_dtype(device.type)
    key = (identity, arithmetic, model.dtype, device, cast)
    if model not in _forms or _forms[model][0] != key:
        with evaluating(model):
            layers = take_apart(prefill(model, torch.tensor([1, 2]), new_cache(model)))
        if any("indexer_keys" in layer.tensors for layer in layers):
            raise Error(f"{name_of(model)} has sparse attention, whose index a store does not keep")
        layout = json.dumps(["transformers", _signature(layers), arithmetic, str(cast)])
        form = Form(identity, layers, is_latent(text_config(model)), layout, _guess_speed(model))
        _forms[model] = key, form
    return _forms[model][1]


def _signature(layers: list[Layer]) -> list[Any]:
    return [
        [
            [name, str(tensor.dtype), *tensor.shape[1 :: 2 if name in KV else 1]]
            for name, tensor in layer.tensors.items()
        ]
        for layer in layers
    ]


def _guess_speed(model: Model) -> _native.PrefillSpeed:
    config, embedding = text_config(model), model.get_input_embeddings().weight
    flops = 2 * max(sum(w.numel() for w in model.base_model.parameters()) - embedding.numel(), 1)
    peak = _GPU_FLOPS if embedding.is_cuda else _THREAD_FLOPS * torch.get_num_threads()
    return _native.PrefillSpeed(
        flops / peak, flops / (4 * config.num_hidden_layers * embedding.shape[1])
    )
