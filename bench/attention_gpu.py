"""Decode attention on a GPU beside torch's back ends, and offloaded beside transformers' cache.

All has Llama-3.1-8B's shape in bfloat16, with random values and weights, and 32K tokens.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from llama_shape import CONFIG, race
from offloading import decode
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoModelForCausalLM, DynamicCache

import widelane.transformers as wt
from widelane import _native
from widelane._arguments import parse_codec
from widelane._torch import view_in_place as _view

ROWS, HEADS, GROUP, TOKENS, CHANNELS = 16, 8, 4, 32768, 128
#: The calls that are queued between two synchronisations.
CALLS = 10


def by_torch(backend: SDPBackend, queries: torch.Tensor, kv: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(backend):
        return torch.nn.functional.scaled_dot_product_attention(queries, *kv, enable_gqa=True)


def by_widelane(codec: str, queries: torch.Tensor, kv: torch.Tensor) -> Callable[[], torch.Tensor]:
    cache = _native.AttentionCache(parse_codec(codec, -1), 2 * kv.nbytes, 0, 0)
    for row in range(ROWS):
        cache.append(row, *map(_view, kv[:, row]))
    reaches = [(row, 0) for row in range(ROWS)]

    def attend() -> torch.Tensor:
        outputs = torch.empty_like(queries)
        sums = queries.new_empty(queries.shape[:-1], dtype=torch.float32)
        cache.attend(reaches, _view(queries), CHANNELS**-0.5, _view(outputs), _view(sums))
        return outputs

    return attend


def kernels() -> None:
    kv = torch.randn(2, ROWS, HEADS, TOKENS, CHANNELS, dtype=torch.bfloat16, device="cuda")
    queries = torch.randn_like(kv[0, :, :, :GROUP]).contiguous()
    rivals = {}
    for name in ("FLASH_ATTENTION", "CUDNN_ATTENTION", "EFFICIENT_ATTENTION"):
        for form, asked in (("heads", queries.view(ROWS, -1, 1, CHANNELS)), ("rows", queries)):
            call = functools.partial(by_torch, getattr(SDPBackend, name), asked, kv)
            with contextlib.suppress(RuntimeError):
                call()
                rivals[f"{name}, a group's queries as {form}"] = call
    ours = {c: by_widelane(c, queries, kv) for c in ("raw", "fixed:4", "fixed:6", "fixed:8")}
    exact = by_torch(SDPBackend.MATH, queries[-1:].double(), kv[:, -1:].double())
    calls = rivals | ours
    times = race({name: lambda c=c: [c() for _ in range(CALLS)] for name, c in calls.items()})
    best = min(times[name] for name in rivals)
    for name, call in calls.items():
        error = (call()[-1].view_as(exact) - exact).norm() / exact.norm()
        print(f"{name}: {times[name] / CALLS:.3f} ms, {best / times[name]:.2f}x, error {error:.4f}")


def generation() -> None:
    with torch.device("cuda"):
        model: Any = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
    ids = torch.randint(CONFIG.vocab_size, (1, TOKENS), device="cuda")
    prompt = model.model(ids, use_cache=True).past_key_values
    # A warm-up: torch plans attention once for each length, which would slow only the first run.
    decode(model, DynamicCache(config=CONFIG), prompt, 1)
    stock = decode(model, DynamicCache(config=CONFIG, offloading=True), prompt, 1)[0]
    print(f"transformers' offloading: {1e3 * stock:.1f} ms a token")
    for worker in ("cpu", "cuda:0"):
        for codec, local in (("raw", 0), ("fixed:4", 0), ("fixed:4", 16)):
            with wt.offload_attention(model, [worker], codec, local_tokens=local):
                seconds = decode(model, DynamicCache(config=CONFIG), prompt, 1)[0]
            print(
                f"{worker}, {codec}, {local} local: {1e3 * seconds:.1f} ms, {stock / seconds:.2f}x"
            )


if __name__ == "__main__":
    print(torch.cuda.get_device_name())
    with torch.no_grad():
        kernels()
        generation()
