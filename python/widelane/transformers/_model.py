"""What is asked of any transformers model."""

import contextlib
from collections.abc import Iterator
from typing import Any, TypeAlias

import torch
from transformers import DynamicCache

from .._errors import wrong_type
from .._native import Error

# A PreTrainedModel, or a wrapper that passes its attributes on, as torch.compile's and PEFT's do.
Model: TypeAlias = Any


def check_model(model: Model) -> None:
    if not isinstance(model, torch.nn.Module) or not hasattr(model, "config"):
        raise wrong_type("model", "a transformers model", model)
    if getattr(model.config, "is_encoder_decoder", False):
        raise Error(f"{type(model).__name__} is an encoder-decoder model, which is not supported")


def text_config(model: Model) -> Any:
    return model.config.get_text_config(decoder=True)


def name_of(model: Model) -> str:
    """Without the folders above it, which are no business of those who get a dump or a profile."""
    name = str(getattr(model.config, "name_or_path", "")).rstrip("/")
    return name.rpartition("/")[2] or type(model).__name__


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def context_of(model: Model) -> int:
    return int(getattr(text_config(model), "max_position_embeddings", None) or 1 << 24)


def input_device(model: Model) -> torch.device:
    device: torch.device = model.get_input_embeddings().weight.device
    return device


def layer_devices(model: Model) -> dict[int, torch.device]:
    """Where each layer that names its own number computes."""
    devices: dict[int, torch.device] = {}
    for module in model.modules():
        index = vars(module).get("layer_idx")
        if isinstance(index, int) and index not in devices:
            weight = next(module.parameters(), None)
            if weight is not None:
                devices[index] = weight.device
    return devices


@contextlib.contextmanager
def evaluating(model: Model) -> Iterator[None]:
    """Turns dropout off for a while."""
    training = [module for module in model.modules() if module.training] if model.training else []
    for module in training:
        module.training = False
    try:
        yield
    finally:
        for module in training:
            module.training = True


def new_cache(model: Model) -> Any:
    return DynamicCache(config=model.config)


def prefill(model: Model, ids: torch.Tensor, cache: Any, **inputs: torch.Tensor) -> Any:
    """Fills `cache` from `ids`, a batch or one row, without computing logits."""
    device = input_device(model)
    inputs = {name: torch.atleast_2d(value).to(device) for name, value in inputs.items()}
    with torch.no_grad():
        model.base_model(
            input_ids=torch.atleast_2d(ids).to(device),
            past_key_values=cache,
            use_cache=True,
            **inputs,
        )
    return cache


def predict(model: Model, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    """The log-probabilities, [tokens, vocabulary], of what follows each of one row's `ids`."""
    output = model(
        input_ids=ids[None].to(input_device(model)), past_key_values=cache, use_cache=True
    )
    logits: torch.Tensor = output.logits[0]
    return logits.float().log_softmax(-1)
