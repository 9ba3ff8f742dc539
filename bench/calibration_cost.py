"""Time and memory to calibrate at Llama-3.1-8B's shape, and to dump and load with that profile.

The weights are random and the tokenizer is a smaller model's, so the profile says nothing of
quality.
"""

import argparse
import resource
import time

import torch
from llama_shape import CONFIG, race
from transformers import AutoModelForCausalLM, AutoTokenizer

import widelane.transformers as wt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = AutoTokenizer.from_pretrained(parser.parse_args().tokenizer)
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).eval()
    weights = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    start = time.perf_counter()
    profile = wt.calibrate(model, tokenizer=tokenizer)
    on_gpu = (torch.cuda.max_memory_allocated() - weights) / 2**30
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{torch.cuda.get_device_name()}: {time.perf_counter() - start:.0f} s, {on_gpu:.1f} GiB of "
        f"tensors on the GPU beside the weights, {on_host:.1f} GiB on the host, "
        f"a profile of {profile.nbytes / 2**20:.0f} MiB"
    )

    ids = torch.randint(CONFIG.vocab_size, (1, 4096))
    with torch.no_grad():
        cache = model.model(ids.cuda(), use_cache=True).past_key_values
    for codec in ("raw", "calibrated:1.5"):
        data = wt.dump_cache(cache, model, ids, codec, profile=profile)
        pinned = torch.frombuffer(bytearray(data), dtype=torch.uint8).pin_memory().numpy()
        calls = {
            "dump_cache": lambda c=codec: wt.dump_cache(cache, model, ids, c, profile=profile),
            "load_cache": lambda d=data: wt.load_cache(d, model, profile=profile),
            "load_cache from pinned memory": lambda d=pinned: wt.load_cache(
                d, model, profile=profile
            ),
        }
        times = ", ".join(f"{name} {ms:.1f} ms" for name, ms in race(calls, 5).items())
        print(f"{codec}, {len(data) / 1e6:.0f} MB: {times}")


if __name__ == "__main__":
    main()
