"""Decode attention on the CPU, with Llama-3.1-8B's heads and 32K tokens of bfloat16, beside torch.

It cycles through several layers, so that the KV is never in the CPU's caches.
"""

import statistics
import time
from collections.abc import Callable

import torch

from widelane._arguments import parse_codec
from widelane.attention._worker import Call, Edit, LocalWorker

LAYERS, HEADS, GROUP, TOKENS, CHANNELS = 4, 8, 4, 32768, 128


def race(calls: dict[str, Callable[[int], object]]) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(9):
        for name, call in calls.items():
            time.sleep(0.2)  # Idle OpenMP threads spin for a while.
            start = time.perf_counter()
            for layer in range(LAYERS):
                call(layer)
            times[name].append((time.perf_counter() - start) / LAYERS)
    return {name: statistics.median(own) for name, own in times.items()}


def main() -> None:
    kv = torch.randn(LAYERS, 2, HEADS, TOKENS, CHANNELS, dtype=torch.bfloat16)
    queries = torch.randn(1, HEADS, GROUP, CHANNELS, dtype=torch.bfloat16)
    attend = torch.nn.functional.scaled_dot_product_attention
    calls: dict[str, Callable[[int], object]] = {
        "torch": lambda i: attend(
            queries.view(1, -1, 1, CHANNELS), *kv[i, :, None], enable_gqa=True
        ),
        "torch, a group's queries as rows": lambda i: attend(queries, *kv[i, :, None]),
        "reading the memory": lambda i: kv[i].view(torch.float32).sum(),
    }
    sizes = {}
    for codec in ("raw", "fixed:4", "fixed:8"):
        worker = LocalWorker(parse_codec(codec, -1), None)
        for layer in range(LAYERS):
            worker.answer(Call([(Edit.APPEND, layer, TOKENS)], kv[layer]))
        sizes[codec] = f", in {worker.held_bytes / kv.nbytes:.1%} of the memory"
        calls[codec] = lambda i, w=worker: w.answer(
            Call([], None, [(i, 0)], queries, CHANNELS**-0.5)
        )
    print(f"{torch.get_num_threads()} threads")
    for name, seconds in race(calls).items():
        rate = kv[0].nbytes / seconds / 1e9
        print(f"{name}: {1e3 * seconds:.2f} ms, {rate:.1f} GB/s{sizes.get(name, '')}")


if __name__ == "__main__":
    main()
