"""The options in vLLM's config that may affect the KV: all but those that are known not to.

An option counts only if it differs from its default, so an option that a new vLLM adds changes no
key until somebody sets it.
"""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from pydantic.fields import FieldInfo

#: The options to leave out, by the name of their class. Some do affect the KV, but enter the key in
#: another form.
_HARMLESS = {
    "VllmConfig": """
        parallel_config scheduler_config device_config offload_config kernel_config quant_config
        compilation_config optimization_level performance_mode lora_config speculative_config
        num_hash_lookahead_tokens aux_output_config watermark_config structured_outputs_config
        reasoning_config observability_config logging_config profiler_config watchdog_config
        kv_transfer_config kv_events_config ec_transfer_config ec_manager_config ec_events_config
        weight_transfer_config model_share_config mamba_config instance_id shutdown_timeout
    """,
    "ModelConfig": """
        model model_weights revision hf_config hf_text_config hf_config_path hf_overrides hf_token
        config_format trust_remote_code dtype quantization seed served_model_name max_model_len
        spec_target_max_model_len disable_sliding_window word_embeddings_untied_by_checkpoint
        tokenizer tokenizer_mode tokenizer_revision skip_tokenizer_init allowed_local_media_path
        allowed_media_domains enable_prompt_embeds io_processor_plugin renderer_num_workers
        runner pooler_config generation_config override_generation_config logits_processors
        max_logprobs logprobs_mode return_sampling_mask masked_token_ids use_fp64_gumbel
        enable_trace_replay enforce_eager disable_cascade_attn allow_deprecated_quantization
        enable_sleep_mode sleep_preserve_parameter_names sleep_mode_backend enable_cumem_allocator
        sleep_mode_offload_cudagraph enable_nccl_comm_suspend checkpoint_prepare_on_startup
    """,
    "CacheConfig": """
        cache_dtype sliding_window swa_bounded_replay kv_cache_layout block_size hash_block_size
        user_specified_block_size effective_attention_block_size cache_hit_alignment_tokens
        mamba_block_size prefix_match_unit enable_prefix_caching prefix_caching_hash_algo
        prefix_cache_retention_interval gpu_memory_utilization kv_cache_memory_bytes
        enable_extensible_kv_cache num_gpu_blocks num_gpu_blocks_override num_cpu_blocks
        kv_cache_size_tokens kv_cache_max_concurrency kv_offloading_size kv_offloading_backend
        skip_page_size_padded mamba_page_size_padded mamba_cache_mode mamba_ssm_cache_dtype
        enable_mamba_shared_prefix_checkpoint
    """,
    "AttentionConfig": """
        backend backend_per_kind mla_prefill_backend flash_attn_version use_trtllm_attention
        flash_attn_max_num_splits_for_cuda_graph tq_max_kv_splits_for_cuda_graph
        flashinfer_paged_backend minimax_m3_msa_decode_backend sparse_mla_prefill_workspace_factor
        flex_attn_block_m flex_attn_block_n flex_attn_q_block_size flex_attn_kv_block_size
    """,
    "LoadConfig": """
        load_format download_dir device use_tqdm_on_load pt_load_map_location
        safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
        shuffle_safetensors_files release_weight_page_cache
    """,
    "MultiModalConfig": """
        language_model_only limit_per_prompt enable_mm_embeds interleave_mm_strings
        skip_mm_profiling mm_hasher_algorithm mm_device_do_normalize mm_encoder_tp_mode
        mm_encoder_attn_backend mm_processor_cache_gb mm_processor_cache_type mm_tensor_ipc
        mm_ipc_gpu_memory_gb mm_shm_cache_max_object_size_mb mm_shm_cache_buffer_name
        allow_missing_mm_embeddings
    """,
    "LoRAConfig": "max_lora_rank max_loras max_cpu_loras fully_sharded_loras default_mm_loras",
    "SpeculativeConfig": """
        model revision subfolder draft_model_config draft_parallel_config target_model_config
        target_parallel_config enforce_eager num_speculative_tokens
        num_speculative_tokens_per_batch_size rejection_sample_method draft_sample_method
    """,
}
_OF_MEMORY = "block_size block_stride_alignment page_size_padded max_tp_shards dcp_sharded"
_HARMLESS |= dict.fromkeys(
    ("AttentionSpec", "FullAttentionSpec", "MLAAttentionSpec", "MambaSpec"), _OF_MEMORY
)


def options_of(config: Any) -> dict[str, Any]:
    """A dataclass's fields that may shape KV and differ from their defaults, ready for JSON."""
    harmless = _HARMLESS.get(type(config).__name__, "").split()
    options = {}
    for field in dataclasses.fields(config):
        if field.name not in harmless and not field.name.startswith("_"):
            value, default = _plain(getattr(config, field.name, None)), _plain(_default_of(field))
            if value != default and (value, default) != ({}, None):
                options[field.name] = value
    return options


def _default_of(field: "dataclasses.Field[Any]") -> Any:
    if isinstance(field.default, FieldInfo):
        return field.default.get_default(call_default_factory=True)
    if field.default_factory is not dataclasses.MISSING:
        return field.default_factory()
    return field.default


def _plain(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return options_of(value)
    if isinstance(value, Mapping):
        return {str(name): _plain(each) for name, each in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(each) for each in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(repr, value))
    # If the repr contains an address, each engine gets its own keys. That loses sharing, but is
    # safe.
    return repr(value)
