"""What the scheduler and the workers each work out from vLLM's config, and must agree on."""

import difflib
import hashlib
import json
import re
from typing import Any

import vllm
from vllm.platforms import current_platform

from .._arguments import parse_codec, parse_integer
from .._native import Error
from .._store import Store
from ._checkpoint import digest_of, folder_of, remembered

_KEYS = ("tiers", "codec", "profile", "chunk_tokens", "write_buffer", "timeout", "policy")
_SPECS = ("FullAttentionSpec", "AttentionSpec", "MLAAttentionSpec")
_PLAIN_DTYPES = ("auto", "bfloat16", "float16")
_UNRELATED = ("_name_or_path", "transformers_version", "architectures", "dtype", "torch_dtype")


class Settings:
    """Refuses, by name, whatever the connector could get wrong."""

    def __init__(self, config: Any, cache: Any) -> None:
        self.config = config
        self.options = dict(config.kv_transfer_config.kv_connector_extra_config or {})
        _check_transfer(config.kv_transfer_config)
        self.specs = _specs_of(config, cache)
        self.block_tokens: int = next(iter(self.specs.values())).block_size
        tiers = self.options.pop("tiers", [])
        self._tiers: list[str] = [tiers] if isinstance(tiers, str) else tiers
        if not isinstance(self._tiers, list) or not all(isinstance(t, str) for t in self._tiers):
            raise Error('tiers must be a list of strings, such as ["ram:8GiB", "disk:/var/kv"]')
        self.has_pool = any("://" in tier for tier in self._tiers)
        self.policy = self.options.pop("policy", "auto")
        if self.policy not in ("auto", "fetch"):
            raise Error(f'policy is "auto" or "fetch", not {self.policy!r}')
        size = self.options.setdefault("chunk_tokens", 256 + -256 % self.block_tokens)
        if parse_integer("chunk_tokens", size, 16, 65536) % self.block_tokens:
            raise Error(f"chunk_tokens must be a multiple of the block size, {self.block_tokens}")
        self.codec = parse_codec(self.options.get("codec", "lossless"), -1)
        self.saves: bool = config.kv_transfer_config.is_kv_producer

        model = config.model_config
        self.name = str(model.model).rstrip("/").rpartition("/")[2]
        self.identity = _identity_of(config)
        self.is_opaque = _is_opaque(config, self.block_tokens)
        parallel, draft = config.parallel_config, config.speculative_config
        self._layout = [
            "vllm",
            str(model.dtype),
            config.cache_config.cache_dtype,
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
            draft and [draft.method, draft.model],
            _packing_of(config, self.block_tokens) if self.is_opaque else None,
        ]

    @property
    def shards(self) -> int:
        """Under latent attention, every tensor-parallel rank holds the same KV."""
        ranks: int = self.config.parallel_config.tensor_parallel_size
        return 1 if self.config.model_config.use_mla else ranks

    def layout_of(self, stage: int, shard: int) -> str:
        return json.dumps([*self._layout, stage, shard])

    def open_store(self, kind: type[Store], gpu: int | None = None) -> Store:
        """A gpu tier is on the worker's own card."""
        own = [re.sub(r"(?i)^gpu:(?!\d:)", f"gpu:{gpu or 0}:", tier) for tier in self._tiers]
        return kind(own, **self.options)

    def check_profile(self, store: Store) -> None:
        if store._profile is None:
            return
        notes, parallel = store._profile._notes, self.config.parallel_config
        layout = parallel.tensor_parallel_size, parallel.pipeline_parallel_size
        if (notes["tp"], notes["pp"]) != layout:
            raise Error(
                f"the profile is for tp={notes['tp']} and pp={notes['pp']}: make one with "
                f"`widelane calibrate --tp {layout[0]} --pp {layout[1]}`"
            )
        fingerprint = remembered(["fingerprint", self.identity], self._fingerprint)
        store._profile._check_model(fingerprint, self.name)

    def _fingerprint(self) -> str:
        """As `calibrate` saw the model. The weights are mapped, and not loaded."""
        from transformers import AutoModelForCausalLM

        from ..transformers._identity import fingerprint

        model = self.config.model_config
        folder = folder_of(model.model, model.revision)
        return fingerprint(AutoModelForCausalLM.from_pretrained(folder, dtype="auto"))


def _check_transfer(transfer: Any) -> None:
    extra = transfer.kv_connector_extra_config or {}
    for key in extra.keys() - set(_KEYS):
        nearest = difflib.get_close_matches(key, _KEYS, 1) or _KEYS
        raise Error(f"kv_connector_extra_config has no key {key!r}; try {', '.join(nearest)}")
    if transfer.kv_load_failure_policy != "recompute":
        flag = {
            "kv_connector": "WidelaneConnector",
            "kv_connector_module_path": "widelane.vllm",
            "kv_role": transfer.kv_role,
            "kv_load_failure_policy": "recompute",
        }
        rest = " and your kv_connector_extra_config" if extra else ""
        raise Error(
            f"kv_load_failure_policy is {transfer.kv_load_failure_policy!r}, so an evicted chunk "
            f"would fail its request. Use --kv-transfer-config '{json.dumps(flag)}'{rest}"
        )


def _specs_of(config: Any, cache: Any) -> dict[str, Any]:
    parallel = config.parallel_config
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(parallel, name, 1) > 1:
            raise Error(f"{name} above 1 is not supported: it spreads a block over ranks")
    if getattr(config.cache_config, "calculate_kv_scales", False):
        raise Error("calculate_kv_scales is not supported: each run would have its own scales")
    specs: dict[str, Any] = {}
    for group in cache.kv_cache_groups:
        shared = getattr(group, "kv_cache_spec", None)
        own = getattr(shared or group, "kv_cache_specs", None) or dict.fromkeys(
            group.layer_names, shared
        )
        specs |= own
    for name, spec in specs.items():
        is_causal = not getattr(spec, "non_causal", False)
        if (
            type(spec).__name__ not in _SPECS
            or getattr(spec, "tokens_per_state", 1) != 1
            or not is_causal
        ):
            raise Error(f"{name} has a {type(spec).__name__}, which is not causal KV kept by token")
    if cache.needs_kv_cache_zeroing:
        raise Error("layers whose KV differs in dtype are not supported")
    if len(cache.kv_cache_groups) != 1 or not specs:
        raise Error(
            f"the model has {len(cache.kv_cache_groups)} KV cache groups, and only one is supported"
        )
    return specs


def _identity_of(config: Any) -> str:
    model = config.model_config
    settings = {k: v for k, v in model.hf_text_config.to_dict().items() if k not in _UNRELATED}
    if config.load_config.load_format == "dummy":
        weights = f"random, from {model.seed}"
    else:
        weights = digest_of(
            folder_of(getattr(model, "model_weights", "") or model.model, model.revision)
        )
    # Some kinds of RoPE choose their frequencies by the longest context.
    stretches = "long" in str(settings.get("rope_parameters")) and model.max_model_len
    facts = [weights, settings, model.quantization, stretches]
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


def _cpu_kernel(config: Any, block_tokens: int) -> str | None:
    if not current_platform.is_cpu() or config.model_config.use_mla:
        return None
    from vllm.v1.attention.backends.cpu_attn import _get_attn_isa

    model = config.model_config
    return str(
        _get_attn_isa(
            model.dtype, block_tokens, model.get_head_size(), config.cache_config.cache_dtype
        )
    )


def _is_opaque(config: Any, block_tokens: int) -> bool:
    """Whether pages are only bytes to us, which mean something to one kernel alone."""
    if current_platform.is_rocm() or config.device_config.device_type not in ("cpu", "cuda"):
        raise Error(f"{config.device_config.device_type} is not supported: only CUDA and CPUs are")
    is_plain = config.cache_config.cache_dtype in _PLAIN_DTYPES
    return not is_plain or _cpu_kernel(config, block_tokens) not in (None, "vec")


def _packing_of(config: Any, block_tokens: int) -> list[Any]:
    on_gpu = config.device_config.device_type == "cuda"
    kernel = (
        current_platform.get_device_capability() if on_gpu else _cpu_kernel(config, block_tokens)
    )
    backend = config.attention_config.backend
    return [vllm.__version__, str(backend), str(kernel), block_tokens]
