"""A second question on a stored document, on sliding and recurrent models, beside a plain run.

Each model has its family's pattern of layers and its window, random weights, and random tokens.
Times are those to the first token, from a ram tier. A gap is the largest error of that token's
logits against the plain run, as a share of the largest logit.
"""

import argparse
import inspect
import itertools
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers as tf

import widelane as wl
import widelane.transformers as wt

VOCABULARY, LAYERS, HEAD, PREFILL_CHUNK = 1024, 6, 64, 512
FULL, SLIDING, LINEAR = "full_attention", "sliding_attention", "linear_attention"
COLUMNS = [
    "Family", "Fetched, %", "Gap", "Gap of chunked prefill", "Plain run, ms", "Second question, ms",
    "First question, ms", "without checkpoints", "Save, ms", "without", "Stored, MB", "without",
]  # fmt: skip


def families(width: int) -> dict[str, dict[str, Any]]:
    """The fields of each family's config, beside those that all share."""
    heads = width // HEAD
    mamba = {"mamba_d_state": 64, "mamba_n_heads": 2 * heads, "mamba_chunk_size": 64}
    scan = {"n_groups": 1, "chunk_size": 64}
    gemma = {"hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCABULARY}
    return {
        "gemma3_text": {"sliding_window": 1024, "layer_types": [SLIDING] * 5 + [FULL]},
        "gemma4_text": gemma
        | {"sliding_window": 512, "layer_types": [SLIDING, SLIDING, FULL] * 2}
        | {"num_kv_shared_layers": 2, "global_head_dim": HEAD},
        "gpt_oss": {"sliding_window": 128, "num_local_experts": 4, "num_experts_per_tok": 2},
        "mistral": {"sliding_window": 4096},
        "qwen3_5_text": {"layer_types": [LINEAR] * 3 + [FULL] + [LINEAR] * 2}
        | {"linear_num_key_heads": width // 256, "linear_num_value_heads": width // 128},
        "nemotron_h": scan
        | {"hybrid_override_pattern": "M-M*M-", "mamba_num_heads": 2 * heads}
        | {"mamba_head_dim": HEAD, "ssm_state_size": 64},
        "bamba": mamba | {"attn_layer_indices": [3]},
        "falcon_h1": mamba | {"mamba_d_ssm": 2 * width},
        "lfm2": {"layer_types": ["conv", "conv", FULL] * 2},
        "mamba2": scan | {"num_heads": 2 * heads, "state_size": 64},
        "zaya": {"sliding_window": 1024, "layer_types": ["hybrid_sliding", "hybrid"] * 3}
        | {"num_experts": 4, "moe_intermediate_size": width},
        "jamba": {"attn_layer_offset": 3, "num_experts": 1, "num_experts_per_tok": 1},
    }


def make(name: str, arguments: argparse.Namespace) -> Any:
    width = arguments.width
    shared = {
        "vocab_size": VOCABULARY,
        "hidden_size": width,
        "intermediate_size": 3 * width,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": width // HEAD,
        "num_key_value_heads": max(width // HEAD // 4, 2),
        "head_dim": HEAD,
        "max_position_embeddings": 131072,
    }
    config = tf.AutoConfig.for_model(name, **shared | families(width)[name])
    torch.manual_seed(0)
    with torch.device(arguments.device):
        model = tf.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, arguments.dtype))
    model.generation_config.update(eos_token_id=None, pad_token_id=0)
    return model.eval()


def cache_input(model: Any, cache: Any) -> dict[str, Any]:
    names = inspect.signature(model.forward).parameters
    return {next(n for n in ("cache", "past_key_values", "cache_params") if n in names): cache}


def first_logits(model: Any, ids: torch.Tensor, cache: Any) -> torch.Tensor:
    options = {"max_new_tokens": 1, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(ids, do_sample=False, **cache_input(model, cache), **options).logits[0]


def chunked_logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """transformers' own chunked prefill. `prefill_chunk_size` does not take every family."""
    inputs = cache_input(model, tf.DynamicCache(config=model.config))
    for positions in torch.arange(ids.shape[1], device=ids.device).split(PREFILL_CHUNK):
        logits = model(ids[:, positions], position_ids=positions[None], **inputs).logits
    return logits[:, -1]


def counter(store: wl.Store, name: str) -> int:
    series = re.findall(rf"^widelane_store_{name}_total\S* (\d+)$", store.metrics(), re.MULTILINE)
    return sum(map(int, series))


@torch.no_grad()
def measure(name: str, arguments: argparse.Namespace) -> list[str]:
    model, times = make(name, arguments), dict[str, list[float]]()
    document, *questions = (
        torch.randint(3, VOCABULARY, (1, tokens), device=arguments.device)
        for tokens in (arguments.document, arguments.question, arguments.question)
    )
    first, second = (torch.cat([document, question], 1) for question in questions)

    def timed(step: str, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        start = time.perf_counter()
        result = call(*args, **kwargs)
        if model.device.type == "cuda":
            torch.cuda.synchronize()
        times.setdefault(step, []).append(1e3 * (time.perf_counter() - start))
        return result

    def ask(store: wl.Store, ids: torch.Tensor, **options: Any) -> tuple[torch.Tensor, Any]:
        cache, _ = wt.load_prefix(store, model, ids, policy="fetch", **options)
        return first_logits(model, ids, cache), cache

    stored = {}
    for _, checkpoints in itertools.product(range(arguments.rounds + 1), ([], None)):
        way = "without" if checkpoints == [] else "with"
        with wl.Store(["ram:4GiB"]) as store:
            _, cache = timed(f"first {way}", ask, store, first, checkpoints=checkpoints)
            timed(f"save {way}", wt.save_prefix, store, model, first, cache)
            stored[way] = counter(store, "written_bytes")
            if checkpoints is None:
                plain = timed("plain", first_logits, model, second, None)
                found, _ = timed("second", ask, store, second)
                fetched = counter(store, "hit_tokens")

    def gap(logits: torch.Tensor) -> str:
        return f"{float((logits - plain).abs().max() / plain.abs().max()):.1e}"

    # The first round hashes and measures the model, so it does not count.
    steps = ("plain", "second", "first with", "first without", "save with", "save without")
    return [
        name,
        f"{100 * fetched / second.shape[1]:.1f}",
        gap(found),
        gap(chunked_logits(model, second)),
        *(f"{statistics.median(times[step][1:]):.0f}" for step in steps),
        *(f"{stored[way] / 1e6:.1f}" for way in ("with", "without")),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--families", nargs="+", choices=families(256), default=families(256))
    parser.add_argument("--width", type=int, choices=[256, 512, 1024, 2048, 4096], default=256)
    parser.add_argument("--document", type=int, default=4096, help="its length in tokens")
    parser.add_argument("--question", type=int, default=48, help="the length of each, in tokens")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if min(arguments.document, arguments.question, arguments.rounds) < 1:
        parser.error("--document, --question and --rounds must be at least 1")
    tf.logging.set_verbosity_error()
    print(f"| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for name in arguments.families:
        print(f"| {' | '.join(measure(name, arguments))} |", flush=True)


if __name__ == "__main__":
    main()
