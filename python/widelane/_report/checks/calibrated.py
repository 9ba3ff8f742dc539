"""The calibrated codec, with the profile of a tiny random model that is calibrated on the spot."""

import copy
import warnings
from typing import Any

import torch

from ..results import Skipped
from .measuring import require_close, seconds_for, usable

_VOCABULARY, _TOKENS, _CODEC = 200, 600, "calibrated:3"
# This model's cache comes back with an error of about a tenth.
_MOST_ERROR = 0.15
# Devices round the codec's matrix products differently.
_MOST_DIFFERENCE = 2e-3


@torch.no_grad()
def round_trip(name: str) -> str:
    device = usable(name)
    try:
        from transformers import AutoModelForCausalLM, LlamaConfig

        from ...transformers import calibrate, dump_cache, load_cache
    except ImportError as cause:
        raise Skipped("needs the packages of widelane[transformers]") from cause
    sizes: dict[str, Any] = {
        "vocab_size": _VOCABULARY,
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "initializer_range": 0.1,
    }
    on_cpu = AutoModelForCausalLM.from_config(LlamaConfig(**sizes)).eval()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # So few tokens would be too few for a real model.
        profile = calibrate(on_cpu, torch.randint(1, _VOCABULARY, (4000,)))
    on_device = copy.deepcopy(on_cpu).to(device)
    ids = torch.randint(1, _VOCABULARY, (1, _TOKENS))
    for writer in (on_cpu, on_device):
        cache = writer(ids.to(writer.device), use_cache=True).past_key_values
        data = dump_cache(cache, writer, ids, _CODEC, profile=profile)
        wanted, found = (_values(load_cache(data, m, profile=profile)) for m in (on_cpu, on_device))
        require_close(found, wanted, _MOST_DIFFERENCE, "a cache, compared with the CPU's decoding")
        error = require_close(found, _values(cache), _MOST_ERROR, f"a cache under {_CODEC}")
    seconds = seconds_for(lambda: load_cache(data, on_device, profile=profile), device)
    return f"{_CODEC} has an error of {error:.1%}; {_TOKENS} tokens load in {1e3 * seconds:.1f} ms"


def _values(cache: Any) -> torch.Tensor:
    return torch.stack([t.cpu() for layer in cache.layers for t in (layer.keys, layer.values)])
