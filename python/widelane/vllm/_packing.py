"""Tells plain pages, with each token's keys and then its values, from kernel-specific layouts."""

from collections.abc import Iterable
from typing import Any

import torch
from vllm.platforms import current_platform

#: These back ends share one form of page, so they can share chunks.
PLAIN_BACKENDS = frozenset(
    """
    FLASH_ATTN FLASH_ATTN_DIFFKV TRITON_ATTN TRITON_ATTN_DIFFKV TRITON_FLASH_ATTN FLEX_ATTENTION
    FLASHINFER FLASHINFER_TS TRITON_FLASHINFER CAKE HPC_ATTN CPU_ATTN
    FLASHINFER_MLA TOKENSPEED_MLA TRITON_MLA CUTLASS_MLA FLASHMLA FLASH_ATTN_MLA CPU_MLA
    """.split()  # noqa: SIM905
)
_PLAIN_DTYPES = ("auto", "bfloat16", "float16")
_FLOAT8 = {
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
    "fp8_e5m2": torch.float8_e5m2,
}


def backend_of(config: Any, name: str) -> str | None:
    """The back end of a layer, if the model is in this process."""
    layer = config.compilation_config.static_forward_context.get(name)
    return str(layer.get_attn_backend().get_name()) if layer is not None else None


def other_backends(config: Any, layers: Iterable[str]) -> set[str]:
    """The back ends that are asked for or in use here, and are not known to be plain."""
    asked = [config.attention_config.backend, *config.attention_config.backend_per_kind.values()]
    names = {each.name for each in asked if each} | {backend_of(config, name) for name in layers}
    return {name for name in names if name} - PLAIN_BACKENDS


def is_packed_by_config(config: Any, block_tokens: int) -> bool:
    dtype = config.cache_config.cache_dtype
    is_plain = has_plain_dtype(config) or (dtype in _FLOAT8 and not current_platform.is_cpu())
    return not is_plain or _cpu_kernel(config, block_tokens) not in (None, "vec")


def is_packed_by_spec(config: Any, spec: Any) -> bool:
    is_quantised = spec.kv_quant_mode and float8_of(config, spec) is None
    return bool(is_quantised or spec.num_head_slots or spec.state_content_bytes)


def float8_of(config: Any, spec: Any) -> torch.dtype | None:
    """The type of a layer's values, if they are fp8 with scales that are not in the pages."""
    if spec.kv_quant_mode.name != "FP8_PER_TENSOR" or spec.dtype.itemsize != 1:
        return None
    return _FLOAT8.get(config.cache_config.cache_dtype)


def has_plain_dtype(config: Any) -> bool:
    return config.cache_config.cache_dtype in _PLAIN_DTYPES


def kernel_of(config: Any, block_tokens: int) -> str:
    """What selects the kernel besides the back end: the GPU's architecture or the CPU's ISA."""
    if config.device_config.device_type == "cuda":
        return str(current_platform.get_device_capability())
    return str(_cpu_kernel(config, block_tokens))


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
