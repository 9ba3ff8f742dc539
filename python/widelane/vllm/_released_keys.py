"""The store keys of the first release, for reading what it stored.

Those keys left out much that affects the KV, and a chunk cannot be checked without recomputing it.
So an engine uses them only if it has none of the features that they left out.
"""

import hashlib
from pathlib import Path
from typing import Any

import vllm
from vllm.platforms import current_platform

from ._checkpoint import WEIGHTS, Files, digests_of, hash_of, indexed_in
from ._identity import USUAL_FORMATS, checkpoint_of, draft_of, engine_options
from ._kinds import FULL, RECURRENT
from ._packing import has_plain_dtype, kernel_of
from ._pages import number_in
from ._settings import Settings

_UNRELATED = ("_name_or_path", "transformers_version", "architectures", "dtype", "torch_dtype")


def identity_of(settings: Settings) -> str | None:
    """The first release's model identity, or None if its chunks may be wrong for this engine."""
    config, model = settings.config, settings.config.model_config
    files = checkpoint_of(config, model)
    if not (_saved_soundly(settings) and _covers_config(config) and _covers_files(files, model)):
        return None
    weights = _digest_of(_weights_among(files)) if files else f"random, from {model.seed}"
    text = {k: v for k, v in model.hf_text_config.to_dict().items() if k not in _UNRELATED}
    stretches = "long" in str(text.get("rope_parameters")) and model.max_model_len
    return hash_of([weights, text, model.quantization, stretches])


def layout_of(settings: Settings) -> list[Any]:
    config, block = settings.config, min(settings.block_sizes)
    parallel, draft = config.parallel_config, config.speculative_config
    backend = str(config.attention_config.backend)
    packing = [vllm.__version__, backend, kernel_of(config, block), block]
    return [
        "vllm",
        str(config.model_config.dtype),
        config.cache_config.cache_dtype,
        parallel.tensor_parallel_size,
        parallel.pipeline_parallel_size,
        draft and [draft.method, draft.model],
        packing if was_packed(settings) else None,
    ]


def was_packed(settings: Settings) -> bool:
    """Whether the first release took the pages for a kernel's own, as it did all fp8 ones."""
    return settings.is_packed or not has_plain_dtype(settings.config)


def adapter_of(files: Files) -> str | None:
    if _has_other_weights(files):
        return None
    config = [file for name, file in files.items() if name == "adapter_config.json"]
    return _digest_of(_weights_among(files) + config)


def _saved_soundly(settings: Settings) -> bool:
    """Whether the first release saved such a model correctly.

    It saved blocks that a sliding window had freed, and ordered layers that share a number at
    random. It refused recurrent layers, and had vLLM keep other mixed layers as full ones.
    """
    kinds = [kind.name for kind in settings.kinds]
    if RECURRENT in kinds or (len(kinds) == 1 and FULL not in kinds):
        return False
    numbers = [number_in(name) for name in settings.specs]
    # The B12X back end runs only on these cards. With two KV heads, its packed pages have the shape
    # of plain ones.
    may_be_b12x = current_platform.is_device_capability_family(120) and any(
        spec.num_kv_heads == 2 for spec in settings.specs.values()
    )
    return len(set(numbers)) == len(numbers) and not may_be_b12x


def _covers_config(config: Any) -> bool:
    model = config.model_config
    if engine_options(config) or draft_of(config):
        return False
    if config.load_config.load_format not in (*USUAL_FORMATS, "dummy"):
        return False
    # Only the text model's settings were hashed, without its architecture.
    overrides = model.hf_overrides or {}
    if callable(overrides) or overrides.keys() & {"architectures", "quantization_config_file"}:
        return False
    return model.hf_config is model.hf_text_config or overrides.keys() <= {"text_config"}


def _covers_files(files: Files, model: Any) -> bool:
    reads_sidecar = not getattr(model.hf_config, "quantization_config", None)
    if any(name.endswith(".py") or (reads_sidecar and "quant" in name) for name in files):
        return False
    # An index that chooses among the shards was not hashed.
    shards = {name for name in files if name.endswith(".safetensors")}
    left_out = {name for name in shards - indexed_in(files) if not name.startswith("consolidated")}
    return not _has_other_weights(files) and not (indexed_in(files) and left_out)


def _has_other_weights(files: Files) -> bool:
    return len(_weights_among(files)) < sum(name.endswith(WEIGHTS) for name in files)


def _weights_among(files: Files) -> list[Path]:
    """The files that the first release hashed: top-level safetensors, or else other weights."""
    names = [name for name in files if name.endswith(WEIGHTS) and "/" not in name]
    return [files[name] for name in [n for n in names if n.endswith(".safetensors")] or names]


def _digest_of(files: list[Path]) -> str:
    return hashlib.sha256("".join(digests_of(files)).encode()).hexdigest()
