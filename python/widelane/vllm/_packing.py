"""Tells plain pages, with each token's keys and then its values, from kernel-specific layouts."""

from collections.abc import Iterable
from typing import Any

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
    is_plain = config.cache_config.cache_dtype in _PLAIN_DTYPES
    return not is_plain or _cpu_kernel(config, block_tokens) not in (None, "vec")


def is_packed_by_spec(spec: Any) -> bool:
    return bool(spec.kv_quant_mode or spec.num_head_slots or spec.state_content_bytes)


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
