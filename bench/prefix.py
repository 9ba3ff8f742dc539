"""Time to first token from a store, beside recomputing: SmolLM2-135M on the CPU, 4,096 tokens.

python bench/prefix.py TEXT [PROFILE]. It needs root, `ip`, `tc` and `redis-server`.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
from shaped_link import inside, shape, two_hosts
from transformers import AutoModelForCausalLM, AutoTokenizer

import widelane as wl
import widelane.transformers as wt

MODEL, TOKENS, POOL = "HuggingFaceTB/SmolLM2-135M-Instruct", 4096, "valkey://192.0.2.2"


def seconds(call: Callable[[], object], rounds: int = 3) -> float:
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


@torch.no_grad()
def measure(arguments: argparse.Namespace, folder: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=arguments.dtype)
    text = arguments.text.read_text()[: 10 * TOKENS]
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids[:, : TOKENS + 1]

    def first_token(store: wl.Store | None = None, policy: str = "auto") -> torch.Tensor:
        cache, reused = wt.load_prefix(store, model, ids, policy=policy) if store else (None, 0)
        return model(ids[:, reused:], past_key_values=cache, logits_to_keep=1).logits

    def open_store(tier: str, codec: str = "lossless") -> wl.Store:
        return wl.Store([tier], codec, profile=arguments.profile if "cal" in codec else None)

    codecs = ["raw", "lossless", "fixed:4", *(["calibrated:1.5"] if arguments.profile else [])]
    saved = model(ids[:, :-1], logits_to_keep=1).past_key_values
    hashing = seconds(lambda: wt.load_prefix(wl.Store(["ram:1MiB"]), model, ids), 1)
    for tier, codec in [(f"disk:{folder}", "lossless"), *((POOL, codec) for codec in codecs)]:
        with open_store(tier, codec) as store:
            wt.save_prefix(store, model, ids[:, :-1], saved)
    with open_store("ram:2GiB") as store:
        tenants = map(str, itertools.count())
        saving = seconds(lambda: wt.save_prefix(store, model, ids, saved, scope=next(tenants)), 5)
    exact = model(ids[:, -1:], past_key_values=saved).logits
    computing = seconds(first_token)
    print(f"recomputing: {computing:.2f} s; a process's first call also takes {hashing:.2f} s")
    print(f"a save to ram: {saving:.3f} s, {saving / computing:.1%} of that")
    for tier in (f"disk:{folder}", POOL):
        with open_store(tier) as store:
            taken = seconds(lambda store=store: first_token(store), 5)
            same = torch.equal(first_token(store), exact)
        print(f"{tier[:4]}: {taken:.3f} s, {computing / taken:.1f}x; the same logits: {same}")

    shape("100mbit", arguments.server)
    loads = {}
    for codec in codecs:
        with open_store(POOL, codec) as store:
            loads[codec] = seconds(lambda s=store: wt.load_prefix(s, model, ids, policy="fetch"), 1)
        print(
            f"100mbit, {codec}: loads in {loads[codec]:.2f} s, {loads['raw'] / loads[codec]:.1f}x"
        )

    for rate in ("10mbit", "30mbit", "100mbit", "300mbit", "1gbit", "10gbit", None):
        shape(rate, arguments.server)
        is_fast = not rate or "gbit" in rate
        times = []
        # The rivals take turns. On a slow link, one fetch is enough to show that it loses.
        # On a fast one, recomputing is not timed again.
        for turn in range(9 if is_fast else 5):
            if is_fast or turn == 0:
                with open_store(POOL) as store:
                    fetching = seconds(lambda s=store: first_token(s, "fetch"), 1)
            computing = computing if is_fast else seconds(first_token, 1)
            with open_store(POOL) as store:
                auto = [seconds(lambda s=store: first_token(s), 1) for _ in range(2)]
            times.append((fetching, computing, *auto))
        fetching, computing, cold, warm = map(statistics.median, zip(*times, strict=True))
        best = min(fetching, computing)
        print(
            f"{rate or 'unshaped'}: fetch {fetching:.3f} s, recompute {computing:.2f} s; auto "
            f"takes {cold / best:.2f} of the better on a new link, then {warm / best:.2f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("profile", nargs="?")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--server", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.server:
            return measure(arguments, folder)
        AutoModelForCausalLM.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)
        with two_hosts() as (near, far):
            options = ["--bind", "192.0.2.2", "--protected-mode", "no", "--save", ""]
            server = subprocess.Popen(
                [*inside(far), "redis-server", *options], stdout=subprocess.DEVNULL
            )
            try:
                own = ["env", "HF_HUB_OFFLINE=1", sys.executable, *sys.argv, "--server", far]
                subprocess.run([*inside(near), *own], check=True)
            finally:
                server.kill()
    return None


if __name__ == "__main__":
    main()
