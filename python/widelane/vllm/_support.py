"""Which engines the connector can serve. It refuses, by name, whatever it does not know."""

import contextlib
import copy
from typing import Any

from vllm.platforms import current_platform

from .._native import Error
from ._options import options_of

#: vLLM's build for CPUs, which the tests use, still tells kinds of attention apart by their specs.
_SPECS = ("AttentionSpec", "MLAAttentionSpec", "FullAttentionSpec", "SlidingWindowSpec")
_WINDOWS = ("sliding_window", "attention_chunk_size")
#: The block managers that we know, each with its parameters.
_MANAGERS = {
    "FullAttentionManager": (),
    "SinkFullAttentionManager": ("sink_len",),
    "SlidingWindowManager": ("sliding_window", "extra_retained_tokens", "same_step_hits"),
    "ChunkedLocalAttentionManager": ("attention_chunk_size",),
}


def check_engine(config: Any) -> None:
    device = config.device_config.device_type
    if current_platform.is_rocm() or device not in ("cpu", "cuda"):
        raise Error(f"{current_platform.device_name} is not supported: only CUDA and CPUs are")
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(config.parallel_config, name) > 1:
            raise Error(f"{name} above 1 is not supported: it spreads a block over ranks")
    if reason := _why_not_causal(config):
        raise Error(
            f"{config.model_config.architecture} cannot reuse a prefix, since its KV or its "
            f"result is not causal: {reason}. Start it without the connector"
        )


def specs_of(cache: Any) -> dict[str, Any]:
    """Each layer's spec, by the layer's name."""
    specs: dict[str, Any] = {}
    for group in cache.kv_cache_groups:
        shared = getattr(group, "kv_cache_spec", None)
        own = getattr(shared or group, "kv_cache_specs", None)
        specs |= own or dict.fromkeys(group.layer_names, shared)
    for name, spec in specs.items():
        kind = type(spec).__name__
        if kind not in _SPECS or spec.tokens_per_state != 1 or getattr(spec, "non_causal", False):
            raise Error(f"{name} has a {kind}, which is not causal KV kept by token")
    if cache.needs_kv_cache_zeroing:
        raise Error("layers whose KV differs in dtype are not supported")
    if len(cache.kv_cache_groups) != 1 or not specs:
        raise Error(
            f"the model has {len(cache.kv_cache_groups)} KV cache groups, and only one is supported"
        )
    return specs


def window_of(group: Any, spec: Any) -> int | None:
    """The attention window, if vLLM frees the blocks behind it while a request runs."""
    if group.host_resident or not group.enable_kv_transfer:
        raise Error("vLLM keeps this model's KV where a connector may not move it")
    if type(spec).__name__ == "SlidingWindowSpec":
        return int(spec.sliding_window)
    if not hasattr(group, "manager_config"):
        return None
    name, parameters = group.manager_cls.__name__, options_of(group.manager_config.params)
    if name not in _MANAGERS:
        raise Error(f"the model's blocks are kept by a {name}, which is not supported")
    if unknown := sorted(parameters.keys() - set(_MANAGERS[name])):
        raise Error(f"a {name} with {', '.join(unknown)} is not supported")
    return next((parameters[each] for each in _WINDOWS if each in parameters), None)


def _why_not_causal(config: Any) -> str | None:
    model = config.model_config
    for settings in (model.hf_config, model.hf_text_config):
        if getattr(settings, "is_causal", None) is False:
            return "its config has is_causal=False"
    if model.is_diffusion or config.attention_config.use_non_causal:
        return "its tokens attend to later ones"
    if model.pooler_config and not model.is_prefix_caching_supported:
        return "it pools over all of a prompt"
    if not config.cache_config.enable_prefix_caching and _forbids_prefix_caching(config):
        return "vLLM turns its own prefix cache off for it"
    return None


def _forbids_prefix_caching(config: Any) -> bool:
    """Whether the model, rather than the user, turned the prefix cache off.

    That is the only sign that some models are not causal. To find out, the model's own config hook
    is run on a copy of the config that has the cache on.
    """
    # These can hold the model's layers and the cluster's handles, which must not be copied.
    shallow = (config.compilation_config, config.parallel_config, config.quant_config)
    trial = copy.deepcopy(config, {id(part): copy.copy(part) for part in shallow})
    trial.cache_config.enable_prefix_caching, trial.model_config.config_updated = True, False
    # The hook is written to run once. If a second run fails, the engine must still start.
    with contextlib.suppress(Exception):
        trial.try_verify_and_update_config()
    return not trial.cache_config.enable_prefix_caching
