"""Small random models in the shapes of real ones."""

import functools
import warnings

import torch
import transformers as tf

import widelane.transformers as wt

VOCABULARY = 200
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 512,
}
YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 1024,
}
MHA = {"num_key_value_heads": 4}
SLIDING = {
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "head_dim": 32,
}

CONFIGS = {
    "llama-3.1": (tf.LlamaConfig, {"rope_parameters": LLAMA3_ROPE}),
    "mha-yarn": (tf.LlamaConfig, MHA | {"rope_parameters": YARN}),
    "qwen3": (tf.Qwen3Config, {"head_dim": 32}),
    "gemma2": (tf.Gemma2Config, SLIDING),
    "gemma3": (tf.Gemma3TextConfig, SLIDING),
    "mistral": (tf.MistralConfig, {"sliding_window": 24}),
    "partial-rope": (tf.PhiConfig, {"partial_rotary_factor": 0.25}),
    "interleaved-rope": (tf.CohereConfig, {}),
    "gpt-j": (tf.GPTJConfig, {"rotary_dim": 8}),
    "some-without-rope": (tf.SmolLM3Config, {"no_rope_layer_interval": 2}),
    "gpt2": (tf.GPT2Config, {"max_position_embeddings": 256}),
    "wide-embedding": (
        tf.LlamaConfig,
        {"hidden_size": 832, "head_dim": 20, "num_hidden_layers": 2, "initializer_range": 0.03},
    ),
    "dynamic-rope": (
        tf.LlamaConfig,
        {
            "max_position_embeddings": 128,
            "rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0},
        },
    ),
    "mla": (
        tf.DeepseekV3Config,
        MHA
        | {
            "kv_lora_rank": 16,
            "q_lora_rank": 16,
            "qk_rope_head_dim": 8,
            "qk_nope_head_dim": 8,
            "v_head_dim": 16,
            "first_k_dense_replace": 4,
        },
    ),
    "gated-delta": (
        tf.Qwen3_5TextConfig,
        {
            "head_dim": 32,
            "layer_types": ["linear_attention", "full_attention"] * 2,
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 2,
        },
    ),
    "convolution": (tf.Lfm2Config, {"layer_types": ["conv", "full_attention"] * 2}),
}
PARTLY_MODELLED = ["mla", "gated-delta", "convolution"]
MODELLED = [name for name in CONFIGS if name not in PARTLY_MODELLED]


class Letters:
    """A tokenizer with a token for each character."""

    bos_token_id = 1

    def __call__(self, text, add_special_tokens, verbose):
        return {"input_ids": [1] * add_special_tokens + [2 + ord(c) % 190 for c in text]}

    def decode(self, token):
        return chr(97 + int(token) % 26)


def make_model(name, seed=0, **changes):
    config, own = CONFIGS[name]
    torch.manual_seed(seed)
    return tf.AutoModelForCausalLM.from_config(config(**SIZES | own | changes)).eval()


def random_ids(*shape, seed=1):
    return torch.randint(1, VOCABULARY, shape, generator=torch.Generator().manual_seed(seed))


@functools.cache
def profile_of(name, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return wt.calibrate(make_model(name), random_ids(4000, seed=2), **options)


@torch.no_grad()
def cache_of(model, ids, **inputs):
    inputs = {name: value.to(model.device) for name, value in inputs.items()}
    return model(ids.to(model.device), use_cache=True, **inputs).past_key_values


def tensors_of(cache):
    """Keys, values and recurrent states."""
    found = []
    for layer in cache.layers:
        found += [getattr(layer, name, None) for name in ("keys", "values")]
        for name in ("conv_states", "recurrent_states"):
            found += getattr(layer, name, {}).values()
    return [tensor for tensor in found if tensor is not None]


def same(a, b):
    pairs = zip(tensors_of(a), tensors_of(b), strict=True)
    return all(x.dtype == y.dtype and torch.equal(x, y) for x, y in pairs)


def relative_error(restored, original):
    a, b = (
        torch.cat([t.flatten().float().cpu() for t in tensors_of(c)]) for c in (restored, original)
    )
    return float((a - b).norm() / b.norm())


def bits_a_value(data, cache):
    return 8 * len(data) / sum(tensor.numel() for tensor in tensors_of(cache))
