"""Runs a small language model over a text and saves its KV cache, as input for `widelane bench`."""

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def kv_cache(model_name: str, text: str, max_tokens: int) -> dict[str, torch.Tensor]:
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    token_ids = tokenizer(text, return_tensors="pt").input_ids[:, :max_tokens]
    # Most CPUs multiply bfloat16 far more slowly than float32, so only the cache is rounded to it.
    model = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    with torch.inference_mode():
        cache = model(token_ids, use_cache=True, logits_to_keep=1).past_key_values
    return {
        f"layers.{i}.{name}": tensor.to(torch.bfloat16).contiguous()
        for i, layer in enumerate(cache.layers)
        for name, tensor in (("keys", layer.keys), ("values", layer.values))
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("output", type=Path, help="the safetensors file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=2048, help="the most tokens to read")
    arguments = parser.parse_args()

    text = " ".join(arguments.text.read_text(encoding="utf-8").split())
    tensors = kv_cache(arguments.model, text, arguments.tokens)

    # An interrupted run must not leave a file that make would take for a finished one.
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    partial = arguments.output.with_suffix(".partial")
    save_file(tensors, partial, metadata={"model": arguments.model})
    partial.replace(arguments.output)

    tokens = tensors["layers.0.keys"].shape[-2]
    mebibytes = sum(tensor.nbytes for tensor in tensors.values()) / 2**20
    print(f"{arguments.output}: {arguments.model}'s KV cache, {tokens} tokens, {mebibytes:.0f} MiB")


if __name__ == "__main__":
    main()
