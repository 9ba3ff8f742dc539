"""The structure of a model's cache, and which of its tensors a store keeps by token."""

import dataclasses
import weakref
from typing import Any

import torch

from .. import _native, _torch
from .._native import Error
from ._behaviour import Behaviour
from ._layers import KV, Layer, is_latent, token_axis
from ._model import Model, input_device, name_of, text_config

# First guesses at the speed of prefill. They are optimistic, so that recomputing is tried and its
# real speed gets measured.
_GPU_FLOPS, _THREAD_FLOPS = 100e12, 60e9


class Form:
    def __init__(self, model: Model, layers: list[Layer]) -> None:
        """`layers` is the model's cache after a few tokens."""
        self.layers, self.signature = layers, _signature(layers)
        self.speed = _guess_speed(model, max(len(layers), 1))
        self._is_latent = is_latent(text_config(model))
        for layer in layers:
            for name in layer.tensors:
                if name.startswith(("compress", "index")) and not layer.is_by_token(name):
                    raise Error(
                        f"{name_of(model)} compresses its tokens, which a store cannot keep"
                    )

    @property
    def is_recurrent(self) -> bool:
        return any(not all(map(layer.is_by_token, layer.tensors)) for layer in self.layers)

    @property
    def slides(self) -> bool:
        return any(layer.window for layer in self.layers)

    def check(self, layers: list[Layer], model: Model) -> None:
        if _signature(layers) != self.signature:
            raise Error(f"the cache is not {name_of(model)}'s: its layers differ in size or dtype")

    def empty(self, tokens: int, has_state: bool) -> list[Layer]:
        """Allocates uninitialised layers that hold `tokens` tokens."""

        def room(layer: Layer, name: str, like: torch.Tensor) -> torch.Tensor:
            shape = list(like.shape)
            if name in KV and has_state and layer.window:
                shape[2] = min(tokens, layer.window - 1)
            elif layer.is_by_token(name):
                shape[token_axis(name)] = tokens
            return like.new_empty(shape)

        return [
            dataclasses.replace(
                layer,
                seen=tokens if layer.seen else 0,
                counted=0,
                tensors={name: room(layer, name, like) for name, like in layer.tensors.items()},
            )
            for layer in self.layers
        ]

    def is_paged(self, index: int, name: str, has_state: bool) -> bool:
        layer = self.layers[index]
        return layer.is_by_token(name) and not (name in KV and has_state and layer.window)

    def views(
        self, layers: list[Layer], has_state: bool
    ) -> tuple[_native.Pools, int, list[_native.View]]:
        """Returns views of the tensors that are kept by token, their stream, and the state."""
        view, state = _torch.view_in_place, []
        paged: list[tuple[int, _native.View, _native.View | None, int, bool]] = []
        for index, layer in enumerate(layers):
            for name, tensor in layer.tensors.items():
                if not self.is_paged(index, name, has_state):
                    state.append(view(tensor))
                elif name == "keys":
                    values = view(layer.tensors["values"])
                    paged.append((index, view(tensor), values, 0, self._is_latent))
                elif name != "values":
                    # Sparse attention's index is kept exactly, as one more layer with one head.
                    paged.append((len(layers) + index, view(tensor[:, None]), None, 0, True))
        device = next((tensor.device for tensor in state), -1) if not paged else paged[0][1].device
        return _native.Pools(paged), _torch.current_stream(device), state


_forms: "weakref.WeakKeyDictionary[Behaviour, Form]" = weakref.WeakKeyDictionary()


def form_of(model: Model, behaviour: Behaviour) -> Form:
    """The model's `Form`, which is cached because it learns how fast the model is."""
    if behaviour not in _forms:
        _forms[behaviour] = Form(model, behaviour.layers)
    return _forms[behaviour]


def _signature(layers: list[Layer]) -> list[Any]:
    """The names, dtypes and sizes of each layer's tensors, without the batch and token axes.

    Trailing empty layers are left out, because only some releases of transformers have them.
    """

    def sizes(layer: Layer, name: str) -> list[int]:
        shape = list(layer.tensors[name].shape)
        if layer.is_by_token(name):
            del shape[token_axis(name)]
        return shape[1:]

    found = [
        [[name, str(tensor.dtype), *sizes(layer, name)] for name, tensor in layer.tensors.items()]
        for layer in layers
    ]
    while found and not found[-1]:
        found.pop()
    return found


def _guess_speed(model: Model, layers: int) -> _native.PrefillSpeed:
    config, embedding = text_config(model), model.get_input_embeddings()
    weights, table = (sum(w.numel() for w in m.parameters()) for m in (model.base_model, embedding))
    flops = 2 * max(weights - table, 1)
    is_on_gpu = input_device(model).type == "cuda"
    peak = _GPU_FLOPS if is_on_gpu else _THREAD_FLOPS * torch.get_num_threads()
    width = getattr(embedding, "embedding_dim", None) or config.hidden_size
    return _native.PrefillSpeed(flops / peak, flops / (4 * layers * width))


def gather(layers: list[Layer]) -> None:
    """Moves layers that span several devices to the host, because a store call takes one device."""
    if len({tensor.device for layer in layers for tensor in layer.tensors.values()}) > 1:
        for layer in layers:
            layer.tensors = {name: tensor.cpu() for name, tensor in layer.tensors.items()}
