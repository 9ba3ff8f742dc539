"""Time to first token from a store's ram tier, beside recomputing, at Llama-3.1-8B's shape.

The weights and the tokens are random, so the ratios are not a real model's.
"""

import argparse
import itertools
from typing import Any

import torch
from llama_shape import CONFIG, race
from transformers import AutoModelForCausalLM

import widelane as wl
import widelane.transformers as wt


@torch.no_grad()
def measure(model: Any, tokens: int) -> None:
    ids = torch.randint(CONFIG.vocab_size, (1, tokens + 1), device="cuda")
    saved, tenants = model(ids[:, :-1], logits_to_keep=1).past_key_values, itertools.count()

    def hit() -> None:
        cache, reused = wt.load_prefix(store, model, ids, policy="fetch")
        assert reused == tokens
        model(ids[:, reused:], past_key_values=cache)

    # The saves go to a tier that is full, as a server's is, so that they pin no new memory.
    with wl.Store(["ram:4GiB"]) as store, wl.Store([f"ram:{tokens // 7}MiB"]) as full:
        wt.save_prefix(store, model, ids, saved)
        calls = {
            "recomputing": lambda: model(ids, logits_to_keep=1),
            "a hit": hit,
            "a miss, before computing": lambda: wt.load_prefix(store, model, ids, scope="other"),
            "a save": lambda: wt.save_prefix(full, model, ids, saved, scope=str(next(tenants))),
        }
        times = race(calls, 5)
    print(f"{tokens} tokens:", "; ".join(f"{name} {ms:.0f} ms" for name, ms in times.items()))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(torch.cuda.get_device_name())
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
    for tokens in (1024, 4096, 16384):
        measure(model, tokens)


if __name__ == "__main__":
    main()
