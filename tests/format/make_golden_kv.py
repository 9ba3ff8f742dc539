"""Writes dumps into the folder that is named, and a model and a profile if it has none.

Run it once for each new version of the dump, the calibrated frame or the profile, with a new SET.
"""

import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers as tf

import widelane.transformers as wt

#: The prefix of the dumps' names, and the profile that they use.
SET, PROFILE = "v3", "v2.profile"


def make_model(folder):
    config = tf.Qwen3Config(
        vocab_size=64,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=2,
        head_dim=16,
        use_sliding_window=True,
        sliding_window=16,
        layer_types=["full_attention", "full_attention", "sliding_attention"],
        initializer_range=0.1,
        tie_word_embeddings=True,
    )
    model = tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    model.save_pretrained(folder / "model")
    (folder / "model/generation_config.json").unlink()


def main(folder):
    torch.manual_seed(0)
    if not (folder / "model").exists():
        make_model(folder)
    model = tf.AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32)
    profile = folder / PROFILE
    if not profile.exists():
        wt.calibrate(model, torch.randint(64, (8000,)), tp=2).save(profile)
    ids, mask = torch.randint(64, (2, 24)), torch.ones(2, 24, dtype=torch.int64)
    mask[1, :13] = 0
    with torch.no_grad():
        cache = model(ids, attention_mask=mask).past_key_values
    cache.layers[1].values[0, 1, 9] += 0.5  # Far enough out to need escapes.
    restored = {}
    for codec in ("calibrated:2", "calibrated:7", "video:10", "calibrated:1"):
        if codec == "calibrated:1":
            cache.layers[1].values[0, :, 6:] *= 100  # Enough outliers to go by `fixed`.
        data = wt.dump_cache(cache, model, ids, codec, profile=profile, attention_mask=mask)
        name = codec.replace(":", "-")
        (folder / f"{SET}-{name}.dump").write_bytes(data)
        layers = wt.load_cache(data, model, profile=profile).layers
        restored[f"{SET}-{name}"] = torch.cat(
            [t.flatten() for x in layers for t in (x.keys, x.values)]
        )
    safetensors.torch.save_file(restored, folder / f"{SET}-restored.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
