"""What the fields of a default config become in a tiny model."""

VOCABULARY = 256
LAYERS = 4


def _all(value, names):
    return dict.fromkeys(names.split(), value)


#: These apply to every config that declares the field and gives it a value.
SIZES = {
    **_all(VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    **_all(LAYERS, "num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers"),
    **_all(1024, "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions"),
    **_all(64, "hidden_size d_model n_embd emb_dim embedding_size input_embedding_size"),
    **_all(64, "output_embedding_size text_hidden_size backbone_hidden_size adapter_out_dim"),
    **_all(64, "hidden_size_global"),
    **_all(256, "encoder_hash_byte_group_vocab ngram_vocab_size_base shape_vocab_size"),
    # Feed-forward layers and experts.
    **_all(64, "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size dff"),
    **_all(64, "dim_ff d_inner intermediate_size_mlp dense_intermediate_size feed_forward_size"),
    **_all(64, "first_dense_intermediate_size mlp_only_intermediate_size"),
    **_all(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    **_all(32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size router_hidden_size"),
    **_all(32, "shared_experts_intermediate_size"),
    **_all(4, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    **_all(2, "num_experts_per_tok moe_k moe_topk"),
    **_all(1, "n_group topk_group first_k_dense_replace"),
    # Attention.
    **_all(4, "num_attention_heads n_head n_heads decoder_attention_heads attention_heads"),
    **_all(4, "encoder_attention_heads swa_num_attention_heads"),
    **_all(2, "num_key_value_heads swa_num_key_value_heads"),
    **_all(16, "head_dim swa_head_dim dim_head kv_channels attention_head_size"),
    **_all(16, "v_head_dim kv_lora_rank q_lora_rank o_lora_rank hidden_size_per_layer_input"),
    **_all(8, "qk_rope_head_dim qk_nope_head_dim rotary_dim laurel_rank hc_lowrank"),
    **_all(16, "index_head_dim indexer_head_dim index_topk indexer_budget query_pre_attn_scalar"),
    # With few heads, many of an indexer's scores are 0, and ties decide which tokens it picks.
    **_all(32, "index_n_heads indexer_n_heads"),
    **_all(2, "index_num_heads o_groups"),
    # Recurrent layers.
    **_all(8, "state_size mamba_d_state ssm_state_size"),
    **_all(16, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_head_dim"),
    **_all(2, "linear_num_key_heads linear_num_value_heads linear_num_heads n_mamba_heads"),
    **_all(8, "mamba_n_heads mamba_num_heads"),
    **_all(16, "chunk_size mamba_chunk_size"),
    "mamba_d_ssm": 128,
    "n_groups": 1,
}
#: Any other field whose default is None stays so.
SIZES_OF_UNSET_FIELDS = {
    "num_key_value_heads",
    "head_dim",
    "num_experts_per_tok",
    "n_routed_experts",
    "indexer_n_heads",
    "indexer_head_dim",
    "indexer_budget",
}
#: For configs with multi-head latent attention (MLA).
LATENT_SIZES = {"num_key_value_heads": 4, "head_dim": 8}

#: For the encoders of pictures and sound.
TOWER_SIZES = {
    **_all(1, "num_hidden_layers depth num_blocks encoder_layers conf_num_hidden_layers"),
    **_all(1, "num_global_layers num_res_blocks temporal_patch_size"),
    **_all(2, "num_attention_heads num_heads num_key_value_heads"),
    **_all(32, "hidden_size intermediate_size mlp_dim base_channels codebook_size"),
    **_all(32, "adapter_in_dim adapter_input_size"),
    **_all(64, "out_hidden_size"),
    **_all(16, "image_size num_position_embeddings position_embedding_size window_size"),
    "patch_size": 4,
}

_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}
_CONVOLUTIONS = {"layer_types": ["conv", "full_attention"] * 2}
_SHARED_KV = {
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_hidden_layers": 6,
    "num_kv_shared_layers": 2,
}

#: Fields for single `model_type`s, where the general tables above do not fit.
OVERRIDES = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _MROPE}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"swa_head_dim": 16}
    | {
        f"swa_{name}": size
        for name, size in (SIZES | LATENT_SIZES).items()
        if name.startswith(("num_attention_heads", "num_key_value_heads", "qk_", "v_head"))
    },
    "dots3_note_vision_encoder": {"pyramid_num_routed": [-1]},
    "gemma3": {"mm_tokens_per_image": 16},
    "gemma3n_text": _SHARED_KV
    | {"intermediate_size": 64, "activation_sparsity_pattern": [0.0] * 6},
    "gemma4_text": _SHARED_KV | {"global_head_dim": 32},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _CONVOLUTIONS,
    "lfm2_moe": _CONVOLUTIONS,
    "llava": {"image_seq_length": 16, "vision_feature_layer": -1},
    "mamba2": {"num_heads": 8},
    "qwen2_5_vl": {"vision_config": {"fullatt_block_indexes": [0]}},
    "qwen2_5_vl_text": {"rope_parameters": _MROPE},
    "qwen3_vl": {"vision_config": {"deepstack_visual_indexes": [0]}},
    "qwen3_vl_text": {"rope_parameters": _MROPE},
    "qwen4_exp_text": {"indexer_kv_heads": 1, "indexer_compress_ratio": 4},
    "reformer": {
        "attn_layers": ["local"] * 2,
        "axial_pos_shape": (32, 32),
        "axial_pos_embds_dim": (32, 32),
    },
    "xlstm": {"hidden_size": 128, "num_heads": 2},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}
