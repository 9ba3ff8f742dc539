"""A model's identity in vLLM: a hash of its checkpoints, and of all settings that may shape KV."""

import contextlib
import os
from pathlib import Path
from typing import Any

from .. import Error, Profile, engine
from ._checkpoint import Files, digest_of, files_of, folder_of, hash_of, remembered
from ._collectives import CONFIG_KEY, lossy_wire_of
from ._options import options_of

_VARIABLES = ("VLLM_PP_LAYER_PARTITION", "VLLM_BATCH_INVARIANT")
_DRAFTS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")
#: The load formats that read the same checkpoint as the default one.
USUAL_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer")


def identity_of(config: Any) -> str:
    facts = [_facts_of(config, config.model_config), engine_options(config)]
    if draft := draft_of(config):
        facts.append(options_of(draft))
        if draft.draft_model_config is not None:
            facts.append(_facts_of(config, draft.draft_model_config))
    return hash_of(_with_contents(facts))


def engine_options(config: Any) -> dict[str, Any]:
    variables = {name: os.environ.get(name, "") for name in _VARIABLES}
    options = options_of(config) | {name: v for name, v in variables.items() if v not in ("", "0")}
    # Exact collectives share their KV with NCCL's.
    if isinstance(extra := options.pop("additional_config", {}), dict):
        extra.pop(CONFIG_KEY, None)
    named = {"additional_config": extra, CONFIG_KEY: lossy_wire_of(config)}
    return options | {name: value for name, value in named.items() if value}


def draft_of(config: Any) -> Any:
    """The config of speculative decoding, unless its method is known to keep no KV."""
    draft = config.speculative_config
    return draft if draft and draft.method not in _DRAFTS_WITHOUT_KV else None


def checkpoint_of(config: Any, model: Any) -> Files:
    load = config.load_config
    if load.load_format == "dummy":
        return {}
    name = model.model_weights or model.model
    files = files_of(
        folder_of(name, model.revision, load.download_dir),
        runs_code=model.trust_remote_code,
        prefers_safetensors=load.load_format in USUAL_FORMATS,
    )
    if load.download_dir and model.trust_remote_code:
        # The hub's usual cache holds the code, even if the weights are in another folder.
        files |= {file.name: file for file in folder_of(name, model.revision).glob("*.py")}
    return files


def check_profile(profile: Profile, config: Any, identity: str, name: str) -> None:
    model, parallel = config.model_config, config.parallel_config
    known = remembered(
        ["fingerprints", identity],
        lambda: " ".join(engine.fingerprints_of(folder_of(model.model, model.revision))),
    )
    layout = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
    engine.check_profile(profile, known.split(), name, *layout)


def _facts_of(config: Any, model: Any) -> dict[str, Any]:
    facts = {
        "checkpoint": digest_of(checkpoint_of(config, model)),
        "settings": [engine.settings_of(each) for each in (model.hf_config, model.hf_text_config)],
        "architectures": model.architectures,
        "code": getattr(model.hf_config, "auto_map", None),
        "dtype": str(model.dtype),
        "quantization": model.quantization,
        "options": options_of(model),
    }
    load_format = config.load_config.load_format
    if load_format not in USUAL_FORMATS:
        facts["format"] = load_format
    if load_format == "dummy":
        facts["seed"] = model.seed
    # Some kinds of RoPE choose their frequencies by max_model_len. If that is given as -1, vLLM
    # shortens it later.
    if "long" in str(getattr(model.hf_text_config, "rope_parameters", "")):
        facts["context"] = [model.max_model_len, model.original_max_model_len == -1]
    return facts


def _with_contents(value: Any, name: str = "") -> Any:
    """Replaces each setting that names a file or another checkpoint by a digest of its contents."""
    if isinstance(value, dict):
        return {key: _with_contents(each, str(key)) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_contents(each, name) for each in value]
    if value and isinstance(value, str) and name.endswith(("_file", "_path", "_uri", "_model_id")):
        with contextlib.suppress(Error, OSError):
            path = folder_of(value) if name.endswith("_model_id") else Path(value)
            if path.is_file() or (path / "config.json").is_file():
                return digest_of(files_of(path))
    return value
