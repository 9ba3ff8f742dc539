"""The official vLLM on a GPU: with no cache, with its own offloader, and with Widelane.

The engines start together and take turns, so the card must hold them all.
"""

import argparse
import random
import statistics
import time
from pathlib import Path
from typing import Any

import vllm_trace
from vllm_engines import NO_CACHE, OFFLOADER, SHAPES, Engine

CACHES = [NO_CACHE, OFFLOADER, "lossless", "fixed:4"]
BATCH, BATCH_TOKENS, ANSWER_TOKENS = 32, 4096, 32


def ask(llm: Any, seeds: list[int], length: int, answer_tokens: int) -> tuple[float, list[int]]:
    """Returns the seconds for a batch of random prompts, and the tokens that each one reused.

    Afterwards it empties the GPU's own prefix cache. A user would not, so the check of the weights
    that Widelane then makes is left out of the next time.
    """
    from vllm import SamplingParams

    def generate(prompts: list[list[int]], tokens: int) -> Any:
        sampling = SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False
        )
        return llm.generate(
            [{"prompt_token_ids": each} for each in prompts], sampling, use_tqdm=False
        )

    prompts = [random.Random(seed).choices(range(5, 32000), k=length) for seed in seeds]
    start = time.perf_counter()
    answers = generate(prompts, answer_tokens)
    seconds = time.perf_counter() - start
    # An engine in this process steps only while it has a request, and only a step ends its saves.
    for _ in range(100):
        time.sleep(0.02 + length * len(seeds) * 2e-6)
        generate([[5]], 1)
        if llm.reset_prefix_cache():
            generate([[5]], 1)
            return seconds, [answer.num_cached_tokens for answer in answers]
    raise RuntimeError("vLLM's prefix cache cannot be reset")


def cache_tokens(llm: Any) -> int:
    return llm.llm_engine.vllm_config.cache_config.kv_cache_size_tokens


def block_tokens(llm: Any) -> int:
    return llm.llm_engine.vllm_config.cache_config.block_size


def show(row: str, cells: list[str]) -> None:
    print(f"| {row} | {' | '.join(cells)} |", flush=True)


def new_prompts(engines: list[Engine], batches: int) -> None:
    """The first batch comes straight after start-up, and the later ones find the tier full."""
    for engine in engines:
        # These are too short to be stored. They compile the sampler's kernels.
        engine.call(ask, list(range(BATCH)), 8, 4)
    for batch in range(batches):
        job = list(range(1000 + batch * BATCH, 1000 + (batch + 1) * BATCH)), BATCH_TOKENS + 1
        seconds = [engine.call(ask, *job, ANSWER_TOKENS)[0] for engine in engines]
        show(
            f"{BATCH} new prompts of 4K, batch {batch + 1}, s", [f"{each:.3f}" for each in seconds]
        )
        if batch == 0:
            again = [engine.call(ask, *job, ANSWER_TOKENS) for engine in engines]
            show("The same again, s", [f"{seconds:.3f}" for seconds, _ in again])
            hits = [sum(each > 0.85 * BATCH_TOKENS for each in reused) for _, reused in again]
            show("Prompts that hit", list(map(str, hits)))


def stored_prompts(engines: list[Engine], length: int, rounds: int) -> None:
    """The prompt is the nearest whole number of blocks, and one token for the model."""
    block = engines[0].call(block_tokens)
    job = [length], round(length / block) * block + 1, 1
    for engine in engines:
        engine.call(ask, *job)
    times: list[list[float]] = [[] for _ in engines]
    for turn in range(rounds):
        # Without a cache it takes long, and varies little.
        for engine, own in list(zip(engines, times, strict=True))[turn > 1 :]:
            own.append(engine.call(ask, *job)[0])
    cells = [f"{1e3 * statistics.median(own):.1f}" for own in times]
    show(f"First token of a stored prompt of {length // 1024}K, ms", cells)


def conversations(engines: list[Engine], options: argparse.Namespace) -> None:
    requests = vllm_trace.sample(options.trace, options.requests, seed=0)
    served = [engine.call(vllm_trace.serve, requests, options.clients) for engine in engines]
    predicted = [
        vllm_trace.predicted_hit_rate(requests, options.shape, codec, options.ram)
        for codec in ["raw", *CACHES[2:]]
    ]
    show(f"{len(requests)} turns, requests a second", [f"{each[0]:.3f}" for each in served])
    show("Prompt tokens reused, %", [f"{100 * each[1]:.1f}" for each in served])
    show("Predicted by `replay`, %", ["", *(f"{100 * each:.1f}" for each in predicted)])
    show("p99 to the first token, s", [f"{each[2]:.2f}" for each in served])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--gpu", type=int, default=12, help="GiB of each engine's own KV cache")
    parser.add_argument("--ram", type=int, default=24, help="GiB of each engine's RAM tier")
    parser.add_argument("--batches", type=int, default=3)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--trace", type=Path, help="Mooncake's conversation_trace.jsonl")
    parser.add_argument("--requests", type=int, default=80)
    parser.add_argument("--clients", type=int, default=8)
    options = parser.parse_args()
    engines = [Engine(options.shape, cache, options.gpu, options.ram) for cache in CACHES]
    try:
        show(options.shape, CACHES)
        show("Start-up, s", [f"{engine.wait():.1f}" for engine in engines])
        show("GPU cache, tokens", [str(engine.call(cache_tokens)) for engine in engines])
        new_prompts(engines, options.batches)
        for length in (1024, 8192, 32768):
            stored_prompts(engines, length, options.rounds)
        if options.trace:
            conversations(engines, options)
    finally:
        for engine in engines:
            engine.close()


if __name__ == "__main__":
    main()
