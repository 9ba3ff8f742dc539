"""Which engines the connector can serve. It refuses, by name, whatever it does not know."""

import contextlib
import copy
from typing import Any

from vllm.platforms import current_platform

from .. import Error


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


def check_recurrent_layers(config: Any) -> None:
    if not config.cache_config.enable_prefix_caching:
        raise Error(
            "vLLM keeps the states of recurrent layers only for its own prefix cache, which is "
            "off. Add --enable-prefix-caching"
        )
    if config.cache_config.use_replayssm:
        raise Error("use_replayssm is not supported: it keeps part of a state outside its block")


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
