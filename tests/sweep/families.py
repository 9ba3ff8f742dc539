"""A tiny random model of each architecture that transformers has, made from its default config."""

import copy
import dataclasses
import re
import zlib

import numpy as np
import sizes
import torch
import transformers as tf
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

#: The families whose prompts hold a picture.
VISION = ["llava", "qwen2_5_vl", "qwen3_vl", "gemma3"]
#: Each name is a `model_type`.
POPULAR = [
    "llama",
    "mistral",
    "mixtral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_5_text",
    "qwen3_next",
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "gpt_oss",
    "deepseek_v3",
    "glm4_moe",
    "llama4_text",
    "phi3",
    "gpt2",
    "lfm2",
    "nemotron_h",
    "mamba2",
    *VISION,
]
WINDOW = 24
#: The position of a picture's first marker in a prompt.
PICTURE_AT = 5

# Ordinary text stays below this id, and special tokens are moved above it.
_FIRST_SPECIAL = sizes.VOCABULARY - 32
_SPECIAL_TOKEN = re.compile(r"_token_(id|index)$")
_WINDOWS = ("sliding_window", "sliding_window_size", "attention_chunk_size", "window_size")
_MOST_VALUES = 20_000_000


def every_family():
    return sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *VISION})


def make(name, seed=0, window=WINDOW, attention=None, **changes):
    """Returns the model in eval mode. `changes` are fields of its text config.

    The weights depend only on their names and shapes, so versions of transformers agree on them.
    """
    config = _shrink(tf.CONFIG_MAPPING[name], window, changes)
    auto = tf.AutoModelForImageTextToText if name in VISION else tf.AutoModelForCausalLM
    options = {"attn_implementation": attention, "dtype": torch.float32}
    with torch.random.fork_rng(devices=[]):
        with torch.device("meta"):
            outline = auto.from_config(copy.deepcopy(config), **options)
        values = sum(tensor.numel() for tensor in (*outline.parameters(), *outline.buffers()))
        if values > _MOST_VALUES:
            raise MemoryError(f"{name} still has {values} values after shrinking")
        torch.manual_seed(seed)
        model = auto.from_config(config, **options).eval()
    _randomize(model, seed)
    if model.can_generate():
        model.generation_config.update(
            eos_token_id=None, forced_eos_token_id=None, pad_token_id=0, use_cache=True
        )
    return model


def prompt(name, model, tokens, seed=1):
    """Returns [1, tokens] ids, the model's other inputs, and the store's scope for them.

    A longer prompt of the same seed continues a shorter one. A picture ends before token 24.
    """
    random = np.random.default_rng(seed)
    ids = torch.from_numpy(random.integers(3, _FIRST_SPECIAL, (1, tokens)))
    if name not in VISION:
        return ids.to(model.device), {}, None
    config, image = model.config, model.config.image_token_id
    if name == "llava":
        marks, shape, inputs = [image] * 16, (1, 3, 16, 16), {}
    elif name == "gemma3":
        marks = [config.boi_token_id, *[image] * 16, config.eoi_token_id]
        shape, inputs = (1, 3, 16, 16), {}
    else:
        marks = [config.vision_start_token_id, *[image] * 16, config.vision_end_token_id]
        shape, inputs = (64, 48), {"image_grid_thw": torch.tensor([[1, 8, 8]])}
    ids[0, PICTURE_AT : PICTURE_AT + len(marks)] = torch.tensor(marks)
    if name != "llava":
        inputs["token_type_ids" if name == "gemma3" else "mm_token_type_ids"] = (
            ids == image
        ).long()
    inputs["pixel_values"] = _normal(shape, seed, "pixels").to(model.dtype)
    inputs = {key: value.to(model.device) for key, value in inputs.items()}
    return ids.to(model.device), inputs, {"media": inputs["pixel_values"]}


def _shrink(kind, window, changes, is_tower=False):
    default, overrides = kind(), sizes.OVERRIDES.get(kind.model_type, {})
    declared = {field.name: field.default for field in dataclasses.fields(kind)}
    small = sizes.SIZES | dict.fromkeys(_WINDOWS, window)
    if is_tower:
        small |= sizes.TOWER_SIZES
    if "kv_lora_rank" in declared:
        small |= sizes.LATENT_SIZES
    fields = {} if is_tower else _per_layer_fields(default, declared)
    for name, value in declared.items():
        if name in small and (value is not None or name in sizes.SIZES_OF_UNSET_FIELDS):
            fields[name] = small[name]
    special = sorted(name for name in declared if _SPECIAL_TOKEN.search(name))
    for number, name in enumerate(special):
        if getattr(default, name, None) is not None:
            usual = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
            fields[name] = usual.get(name, _FIRST_SPECIAL + number)
    if "is_decoder" in declared:
        fields["is_decoder"] = True
    for name in kind.sub_configs:
        if (part := getattr(default, name, None)) is not None:
            is_text = name == "text_config"
            is_media = re.search("vision|audio|vq", name) is not None
            fields[name] = _shrink(type(part), window, changes if is_text else {}, is_media)
    if "text_config" not in fields:
        overrides = overrides | changes
    for name, value in copy.deepcopy(overrides).items():
        if name in kind.sub_configs and name in fields and isinstance(value, dict):
            fields[name].update(value)
        else:
            fields[name] = value
    return kind(**fields)


def _per_layer_fields(default, declared):
    """Cuts the lists that have an entry for each layer, keeping a layer of each kind."""
    count = getattr(default, "num_hidden_layers", None)
    values = {name: vars(default).get(name) for name in declared}
    lists = {
        name: value
        for name, value in values.items()
        if isinstance(value, (list, tuple)) and len(value) == count and count >= sizes.LAYERS
    }
    kinds = [repr(kind) for kind in zip(*lists.values(), strict=True)]
    firsts = [index for index, kind in enumerate(kinds) if kinds.index(kind) == index]
    chosen = (firsts * sizes.LAYERS)[: sizes.LAYERS]
    return {name: [value[index] for index in chosen] for name, value in lists.items()}


@torch.no_grad()
def _randomize(model, seed):
    """Makes the weights large enough that a wrong cache changes the logits."""
    for name, weight in model.named_parameters():
        if not weight.is_floating_point():
            continue
        centre, spread = 0, 0.1
        if name.endswith(("dt_bias", "dt_proj.bias")):
            # A small time step lets a recurrent state remember many tokens.
            centre = -3
        elif name.endswith("conv1d.weight"):
            # A short convolution sums few inputs, and everything that a Mamba layer remembers
            # passes through it, so its weights must be large.
            spread = 0.5
        elif bool((weight == 1).all()):
            centre = 1
        weight.copy_(centre + spread * _normal(weight.shape, seed, name))


def _normal(shape, seed, name):
    random = np.random.default_rng([seed, zlib.crc32(name.encode())])
    return torch.as_tensor(random.standard_normal(tuple(shape), np.float32))
