"""Writes a disk tier for the golden model into the folder that is named. Run once a version."""

import sys
from pathlib import Path

import safetensors.torch
import torch
import transformers as tf

import widelane as wl
import widelane.transformers as wt

KV = Path(__file__).parents[1] / "golden" / "kv"
IDS = torch.arange(41)[None] * 7 % 64
#: A codec, a tenant and a length. The model's window has forgotten tokens in the longer.
CASES = [
    ("lossless", "", 9),
    ("lossless", "acme", 40),
    ("fixed:4", "", 40),
    ("calibrated:2", "", 9),
]


def load_model():
    return tf.AutoModelForCausalLM.from_pretrained(KV / "model", dtype=torch.float32)


def restore(tier, model, codec, tenant, tokens):
    with wl.Store([tier], codec, profile=KV / "v1.profile", chunk_tokens=16) as store:
        cache, reused = wt.load_prefix(store, model, IDS, scope=tenant, policy="fetch")
    assert reused == tokens
    return torch.cat([t.flatten() for layer in cache.layers for t in (layer.keys, layer.values)])


@torch.no_grad()
def main(folder):
    model, restored = load_model(), {}
    for codec, tenant, tokens in CASES:
        with wl.Store(
            [f"disk:{folder}:1MiB"], codec, profile=KV / "v1.profile", chunk_tokens=16
        ) as store:
            ids = IDS[:, :tokens]
            wt.save_prefix(store, model, ids, model(ids).past_key_values, scope=tenant)
        restored[f"{codec} {tenant}"] = restore(f"disk:{folder}", model, codec, tenant, tokens)
    safetensors.torch.save_file(restored, folder / "v2-restored.safetensors")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
