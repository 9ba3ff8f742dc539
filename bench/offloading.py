"""OffloadedCache and offload_activations beside the stock ways, at Llama-3.1-8B's shape.

The weights and the tokens are random, so the ratios are not a real model's.
"""

import argparse
import contextlib
import copy
import statistics
import time
from typing import Any

import torch
from llama_shape import CONFIG, race
from transformers import AutoModelForCausalLM, DynamicCache

import widelane.transformers as wt
from widelane.torch import offload_activations

CODECS = ("raw", "lossless", "fixed:4")


@torch.no_grad()
def decode(model: Any, cache: Any, prompt: Any, rows: int, steps: int = 9) -> tuple[float, int]:
    """Seconds a token, and the most GPU memory that the cache and a step took."""
    before = torch.cuda.memory_allocated()
    for index, layer in enumerate(prompt.layers):
        cache.update(*(t.repeat(rows, 1, 1, 1) for t in (layer.keys, layer.values)), index)
    token, times = torch.ones(rows, 1, dtype=torch.int64, device="cuda"), []
    for step in range(2 + steps):
        if step == 2:
            torch.cuda.reset_peak_memory_stats()
        start = time.perf_counter()
        token = model(token, past_key_values=cache).logits.argmax(-1).cpu().cuda()
        times.append(time.perf_counter() - start)
    torch.cuda.synchronize()
    return statistics.median(times[2:]), torch.cuda.max_memory_allocated() - before


def long_context(model: Any, tokens: int, rows: int, stock: bool) -> None:
    with torch.no_grad():
        ids = torch.randint(CONFIG.vocab_size, (1, tokens), device="cuda")
        prompt = model.model(ids, use_cache=True).past_key_values
    layer = 2 * rows * prompt.layers[0].keys.nbytes
    makers = {"resident": lambda: DynamicCache(config=CONFIG)}
    if stock:
        makers["transformers' offloading"] = lambda: DynamicCache(config=CONFIG, offloading=True)
    makers |= {codec: lambda c=codec: wt.OffloadedCache(model, c) for codec in CODECS}
    print(f"{rows} x {tokens} tokens")
    # torch plans attention once for each length, which the first rival would pay for alone.
    decode(model, makers["resident"](), prompt, rows)
    for name, make in makers.items():
        seconds, peak = decode(model, make(), prompt, rows)
        print(
            f"  {name}: {1e3 * seconds:.1f} ms a token, {peak / layer:.1f} layers' worth on the GPU"
        )


def training(layers: int, tokens: int) -> None:
    config = copy.deepcopy(CONFIG)
    config.num_hidden_layers = layers
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).model
    ids = torch.randint(CONFIG.vocab_size, (1, tokens), device="cuda")
    peaks = {}

    def step(name: str) -> None:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with contexts[name]():
            loss = model(ids, use_cache=False).last_hidden_state.float().square().mean()
        loss.backward()
        model.zero_grad(set_to_none=False)
        peaks[name] = torch.cuda.max_memory_allocated() - before

    contexts = {
        "resident": contextlib.nullcontext,
        "save_on_cpu": lambda: torch.autograd.graph.save_on_cpu(pin_memory=True),
    } | {codec: lambda c=codec: offload_activations(c) for codec in CODECS}
    print(f"a training step of {layers} layers on {tokens} tokens")
    for name, ms in race({name: lambda n=name: step(n) for name in contexts}, 3).items():
        print(f"  {name}: {ms:.0f} ms, {peaks[name] / 2**30:.2f} GiB beside weights and gradients")


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print(torch.cuda.get_device_name())
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
    long_context(model, 32768, 1, stock=True)
    long_context(model, 8192, 16, stock=False)
    del model
    training(4, 8192)


if __name__ == "__main__":
    main()
