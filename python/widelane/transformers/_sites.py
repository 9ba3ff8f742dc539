"""Where in a model a codec can be tried: on its KV cache, or on the hidden state at a split."""

import dataclasses
import difflib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from .._link import decode, encode
from .._native import Error
from .._profile import Profile
from ._baselines import BASELINES
from ._dump import dump_cache
from ._layers import put_together, take_apart
from ._load import load_cache
from ._model import Model, new_cache, predict, prefill, text_config


@dataclass(frozen=True)
class Outcome:
    #: The log-probabilities that follow each of the last tokens, covering at least the tail.
    predicted: torch.Tensor
    nbytes: int
    values: int


#: Runs the window with one codec or baseline, given by name.
Trial = Callable[[str], Outcome]


class Site(Protocol):
    def prepare(self, prefix: torch.Tensor, tail: torch.Tensor) -> Trial:
        """Does the work on one window that all codecs share."""


def stored_dtype(model: Model) -> torch.dtype:
    """The dtype in which to code. A float32 model, as on a CPU, is judged on a server's 16 bits."""
    dtype: torch.dtype = model.dtype
    return dtype if dtype.itemsize == 2 else torch.bfloat16


class CacheSite:
    """The prefix's cache is dumped and loaded. The tail is computed on top of it."""

    def __init__(self, model: Model, profile: Profile | None) -> None:
        self.model, self.profile = model, profile

    def prepare(self, prefix: torch.Tensor, tail: torch.Tensor) -> Trial:
        model = self.model
        computed = prefill(model, prefix, new_cache(model))
        cache = _with_kv(model, computed, lambda t: t.to(stored_dtype(model)))
        values = sum(t.numel() for layer in take_apart(cache) for t in layer.tensors.values())

        def trial(codec: str) -> Outcome:
            if codec in BASELINES:
                restored, nbytes = _shrunk(model, cache, codec)
            else:
                data = dump_cache(cache, model, prefix[None], codec, profile=self.profile)
                restored, nbytes = load_cache(data, model, profile=self.profile), len(data)
            restored = _with_kv(model, restored, lambda t: t.to(model.dtype))
            return Outcome(predict(model, tail, restored), nbytes, values)

        return trial


def _with_kv(model: Model, cache: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A new cache with `change` applied to the keys and values.

    Other states are cloned, because the model writes into them.
    """
    return put_together(
        [
            dataclasses.replace(
                layer,
                tensors={
                    name: change(t) if name in ("keys", "values") else t.clone()
                    for name, t in layer.tensors.items()
                },
            )
            for layer in take_apart(cache)
        ],
        model,
    )


def _shrunk(model: Model, cache: Any, baseline: str) -> tuple[Any, int]:
    nbytes = sum(t.nbytes for layer in take_apart(cache) for t in layer.tensors.values())

    def shrink(tensor: torch.Tensor) -> torch.Tensor:
        nonlocal nbytes
        left, size = BASELINES[baseline](tensor)
        nbytes += size - tensor.nbytes
        return left

    return _with_kv(model, cache, shrink), nbytes


class SplitSite:
    """Every token's hidden state is coded as it enters one module, and every token is judged."""

    def __init__(self, model: Model, split: str | int) -> None:
        self.model = model
        self.module = _find_module(model, str(split))

    def prepare(self, prefix: torch.Tensor, tail: torch.Tensor) -> Trial:
        def trial(codec: str) -> Outcome:
            nbytes = values = 0

            def code(_: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
                nonlocal nbytes, values
                state = args[0] if args else kwargs.get("hidden_states")
                if not isinstance(state, torch.Tensor) or not state.is_floating_point():
                    raise Error("the module at the split does not take a hidden state")
                stored = state.to(stored_dtype(self.model))
                if codec in BASELINES:
                    left, size = BASELINES[codec](stored)
                else:
                    frame = encode(stored, codec)
                    left, size = decode(frame), frame.nbytes
                nbytes, values = nbytes + size, values + state.numel()
                left = left.to(state.dtype)
                return (
                    ((left, *args[1:]), kwargs)
                    if args
                    else (args, kwargs | {"hidden_states": left})
                )

            with self.module.register_forward_pre_hook(code, with_kwargs=True):
                predicted = predict(self.model, torch.cat([prefix, tail]), None)
            if not values:
                raise Error("the model never calls the module at the split")
            return Outcome(predicted, nbytes, values)

        return trial


def _find_module(model: Model, split: str) -> torch.nn.Module:
    """Finds a module by its name, or by its index in the stack of layers."""
    modules: dict[str, torch.nn.Module] = dict(model.named_modules())
    layers = text_config(model).num_hidden_layers
    stacks = (
        n for n, m in modules.items() if isinstance(m, torch.nn.ModuleList) and len(m) == layers
    )
    name = f"{next(stacks, '')}.{split}" if split.isdecimal() else split
    if name not in modules:
        nearest = difflib.get_close_matches(name, modules, 3, 0.3)
        raise Error(
            f"the split {split!r} is neither a layer from 0 to {layers - 1} nor a module's name; "
            f"the nearest names are {nearest}"
        )
    return modules[name]
