"""Helpers that query and run any transformers model."""

import contextlib
import contextvars
import functools
import inspect
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from transformers import DynamicCache, PreTrainedModel

from .._errors import wrong_type
from .._native import Error
from ..torch._accelerate import accelerate_hooks

# A PreTrainedModel, or a wrapper that passes its attributes on, as torch.compile's and PEFT's do.
Model: TypeAlias = Any

#: The names of a model's cache argument, across releases of transformers.
CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")


def check_model(model: Model) -> None:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise wrong_type("model", "a transformers model", model)
    if getattr(model.config, "is_encoder_decoder", False):
        raise Error(f"{type(model).__name__} is an encoder-decoder model, which is not supported")


def text_config(model: Model) -> Any:
    return model.config.get_text_config(decoder=True)


def field_of(config: Any, name: str) -> Any:
    """A field's value or None. If it differs by layer, that of the first layer that sets it."""
    if name in (getattr(config, "per_layer_attributes", None) or ()):
        return next(filter(None, (getattr(own, name) for own in config.per_layer_config)), None)
    return getattr(config, name, None)


def name_of(model: Model) -> str:
    """The model's name without its parent folders, so dumps and profiles reveal no local path."""
    name = str(getattr(model.config, "name_or_path", "")).rstrip("/")
    return name.rpartition("/")[2] or type(model).__name__


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def context_of(model: Model) -> int:
    return int(getattr(text_config(model), "max_position_embeddings", None) or 1 << 24)


_listed: contextvars.ContextVar[tuple[Model, list[Any]] | None] = contextvars.ContextVar(
    "listed", default=None
)


@contextlib.contextmanager
def listing_once(model: Model) -> Iterator[None]:
    """Caches `modules_of(model)` while the context is open.

    Each walk over the modules costs a good part of the time of a short pass on a GPU.
    """
    outer = _listed.set((model, modules_of(model)))
    try:
        yield
    finally:
        _listed.reset(outer)


def modules_of(model: Model) -> list[Any]:
    listed = _listed.get()
    return listed[1] if listed and listed[0] is model else [*model.modules()]


def parameters_of(model: Model) -> list[torch.Tensor]:
    """The model's parameters. A tied parameter may be listed twice."""
    return [p for module in modules_of(model) for p in module._parameters.values() if p is not None]


def vocabulary_of(model: Model) -> int:
    embedding = model.get_input_embeddings()
    return int(getattr(embedding, "num_embeddings", None) or text_config(model).vocab_size)


def input_device(model: Model) -> torch.device:
    return _device_of(model.get_input_embeddings()) or _device_of(model) or torch.device("cpu")


def layer_devices(model: Model) -> dict[int, torch.device]:
    """The device of each layer, by the `layer_idx` attribute of its modules."""
    devices: dict[int, torch.device] = {}
    for module in modules_of(model):
        index = vars(module).get("layer_idx")
        if isinstance(index, int) and index not in devices and (device := _device_of(module)):
            devices[index] = device
    return devices


def hooks_of(model: Model) -> list[Any]:
    """The ids of the model's forward hooks, and of each `forward` overridden on a module."""
    registry = torch.nn.modules.module
    found: list[Any] = [*registry._global_forward_pre_hooks, *registry._global_forward_hooks]
    for module in modules_of(model):
        own = vars(module)
        found += [*own["_forward_pre_hooks"], *own["_forward_hooks"]]
        if "forward" in own:
            found.append(id(own["forward"]))
    return found


def _device_of(module: torch.nn.Module) -> torch.device | None:
    """Where a module computes. Offloaded weights are on "meta", so accelerate's hook is asked."""
    for inner in module.modules():
        for hook in accelerate_hooks(inner):
            if getattr(hook, "offload", False) and hook.execution_device is not None:
                return torch.device(hook.execution_device)
        for weight in inner.parameters(recurse=False):
            if not weight.is_meta:
                return weight.device
    return None


def unwrapped(model: Model) -> Model:
    return next((m for m in model.modules() if isinstance(m, PreTrainedModel)), model)


def takes(model: Model, argument: str) -> bool:
    return argument in _arguments_of(type(unwrapped(model)).forward)


@functools.cache
def _arguments_of(forward: Any) -> frozenset[str]:
    return frozenset(inspect.signature(forward).parameters)


def is_rotary(model: Model) -> bool:
    """Whether the model uses RoPE, and so counts positions from 0 and accepts any position."""
    has_rope = bool(field_of(text_config(model), "rope_parameters"))
    return has_rope and takes(model, "position_ids")


def cache_keyword(model: Model) -> str:
    """The name under which the model takes a cache, and returns it."""
    return next((name for name in CACHE_KEYWORDS if takes(model, name)), "past_key_values")


@contextlib.contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Turns dropout off for a while."""
    training = [module for module in modules_of(model) if module.training]
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def new_cache(model: Model) -> Any:
    return DynamicCache(config=model.config)


def counted_tokens(cache: Any) -> int | None:
    """The cache's length, or None if all its layers are recurrent and do not count tokens."""
    counting = [layer for layer in cache.layers if hasattr(layer, "get_seq_length")]
    if cache.layers and not counting:
        return None
    return max((int(layer.get_seq_length()) for layer in counting), default=0)


def prefill(model: Model, ids: torch.Tensor, cache: Any, **inputs: torch.Tensor) -> Any:
    """Fills `cache` from `ids`, a batch or one row, without computing logits."""
    with torch.no_grad():
        model.base_model(**_arguments(model, ids, cache, inputs))
    return cache


def run(model: Model, ids: torch.Tensor, cache: Any, logits: int = 0, /, **inputs: Any) -> Any:
    """Calls the model as its user does, through every wrapper and hook, and returns its output.

    The output has the logits of at least the last `logits` tokens.
    """
    # `generate` gives these too, and without them some models start from 0 on a filled cache.
    if "position_ids" not in inputs and is_rotary(model) and (held := counted_tokens(cache)):
        inputs["position_ids"] = torch.arange(held, held + ids.shape[-1])
    arguments = _arguments(model, ids, cache, inputs)
    if takes(model, "logits_to_keep"):
        # An empty index skips the output layer, but remote code or a hook may not expect that.
        is_stock = type(unwrapped(model)).__module__.startswith("transformers.")
        needs_one = logits or not is_stock or hooks_of(model)
        arguments["logits_to_keep"] = max(logits, 1) if needs_one else arguments["input_ids"][0, :0]
    return model(**arguments, return_dict=True)


def predict(model: Model, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    """The log-probabilities, [tokens, vocabulary], of what follows each of one row's `ids`."""
    logits: torch.Tensor = model(**_arguments(model, ids, cache, {})).logits[0]
    return logits.float().log_softmax(-1)


def draw(probabilities: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
    """Samples a token from each row, as [rows, 1]. The generator is always the CPU's."""
    draws = torch.rand(len(probabilities), 1, generator=generator).to(probabilities.device)
    return torch.searchsorted(probabilities.cumsum(1), draws).clamp_max(probabilities.shape[1] - 1)


def _arguments(
    model: Model, ids: torch.Tensor, cache: Any, inputs: dict[str, torch.Tensor]
) -> dict[str, Any]:
    device = input_device(model)
    tensors = {n: torch.atleast_2d(t).to(device) for n, t in (inputs | {"input_ids": ids}).items()}
    return tensors | {cache_keyword(model): cache, "use_cache": True}
