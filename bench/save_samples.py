"""Runs SmolLM2-135M and GPT-2 over a text, and saves the real tensors that the benchmarks read."""

import argparse
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
Tensors = dict[str, torch.Tensor]


def load(name: str, text: str, tokens: int) -> tuple[Any, torch.Tensor]:
    """The model in float32, which a CPU runs fastest, and the text's first tokens."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, truncation=True, max_length=tokens, return_tensors="pt").input_ids
    if ids.shape[1] < tokens:
        raise SystemExit(f"the text has {ids.shape[1]} tokens, and {tokens} are needed")
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), ids


@torch.no_grad()
def kv_cache(model: Any, ids: torch.Tensor, dtype: torch.dtype) -> Tensors:
    cache = model(ids, use_cache=True, logits_to_keep=1).past_key_values
    return {
        f"layers.{index}.{name}": tensor[0].to(dtype)
        for index, layer in enumerate(cache.layers)
        for name, tensor in (("key", layer.keys), ("value", layer.values))
    }


def smollm2_samples(text: str) -> dict[str, Tensors]:
    model, ids = load(SMOLLM2, text, 768)
    with torch.no_grad():
        states = model(ids, output_hidden_states=True, logits_to_keep=1).hidden_states
    middle = model.model.layers[15]
    model.requires_grad_(False)
    projection = middle.self_attn.o_proj.weight.requires_grad_()
    model(ids[:, :384], labels=ids[:, :384]).loss.backward()
    return {
        "kv": kv_cache(model, ids[:, :384], torch.bfloat16),
        "hidden": {f"layers.{i}": states[i + 1][0].bfloat16() for i in (2, 15, 28)},
        "weights": {"up_proj": middle.mlp.up_proj.weight.bfloat16()},
        "gradient": {"o_proj": projection.grad},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text of at least 768 tokens")
    parser.add_argument("folder", type=Path, help="where to write the safetensors files")
    arguments = parser.parse_args()
    text = arguments.text.read_text(encoding="utf-8")
    samples = smollm2_samples(text)
    samples["kv-gpt2"] = kv_cache(*load(GPT2, text, 256), torch.float16)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name, tensors in samples.items():
        path = arguments.folder / f"{name}.safetensors"
        save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, path)
        print(path)


if __name__ == "__main__":
    main()
