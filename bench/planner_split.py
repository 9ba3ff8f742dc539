"""The predictions of `plan split` after a probe, against real runs on one large GPU.

    python bench/planner_split.py weights MACHINE.json
    python bench/planner_split.py sums MACHINE.json [--ranks 4]

`widelane probe` writes the machine's file. `weights` plans for smaller cards than this one, and
runs the call that the plan prints. `sums` runs tensor-parallel prefill on the ranks of
collectives.py. The models have real shapes and random weights. The planner's constants were set
without the last three shapes.

On a shared host the link's speed drifts after the probe. So `weights` also times a plain copy
before and after each run, and gives a second error, for a plan that is told that speed.
"""

import argparse
import copy
import json
import statistics
import tempfile
from pathlib import Path

import torch
import transformers
from llama_shape import CONFIG
from weights import milliseconds, release, with_random_weights

import collectives
from widelane import plan

GIB = 1 << 30


def dense(kind, hidden, inner, layers, heads, kv_heads, vocabulary, **more):
    sizes = {"hidden_size": hidden, "intermediate_size": inner, "vocab_size": vocabulary}
    counts = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return kind(num_hidden_layers=layers, **sizes, **counts, **more)


SHAPES = {
    "Llama-3.1-8B": CONFIG,
    "Qwen3-14B": dense(transformers.Qwen3Config, 5120, 17408, 40, 40, 8, 151936, head_dim=128),
    "Qwen2.5-7B": dense(transformers.Qwen2Config, 3584, 18944, 28, 28, 4, 152064, head_dim=128),
    "OLMoE-1B-7B": dense(transformers.OlmoeConfig, 2048, 1024, 16, 16, 16, 50304, num_experts=64),
    "Qwen1.5-MoE": dense(transformers.Qwen2MoeConfig, 2048, 5632, 24, 16, 16, 151936),
    "Mistral-Nemo": dense(
        transformers.MistralConfig,
        5120,
        14336,
        40,
        32,
        8,
        131072,
        head_dim=128,
        sliding_window=None,
    ),
    "Phi-4": dense(transformers.Phi3Config, 5120, 17920, 40, 40, 10, 100352, head_dim=128),
    "Qwen3-30B-A3B": dense(
        transformers.Qwen3MoeConfig, 2048, 6144, 48, 32, 4, 151936, head_dim=128
    ),
}
# For each shape: the GiB of a card, and a codec.
CARDS = {
    "Llama-3.1-8B": [(8, "lossless"), (12, "raw"), (16, "lossless")],
    "Qwen3-14B": [(12, "lossless"), (12, "fixed:6"), (24, "raw"), (24, "lossless")],
    "Qwen2.5-7B": [(8, "raw"), (12, "lossless")],
    "OLMoE-1B-7B": [(8, "lossless"), (12, "raw")],
    "Qwen1.5-MoE": [(12, "lossless"), (24, "raw")],
    "Mistral-Nemo": [(12, "lossless"), (16, "raw")],
    "Phi-4": [(16, "lossless"), (24, "lossless")],
    "Qwen3-30B-A3B": [(24, "lossless")],
}
STEPS = 4


class Errors:
    def __init__(self):
        self._errors = {}

    def add(self, kind, name, predicted, measured, unit="ms"):
        error = predicted / measured - 1
        self._errors.setdefault(kind, []).append(abs(error))
        print(f"{name + ', ' + kind:80}{predicted:9.1f}{measured:9.1f} {unit:4}{error:+7.1%}")

    def summarise(self):
        for kind, errors in self._errors.items():
            median, worst = statistics.median(errors), max(errors)
            print(f"{kind}: {len(errors)} cases, median error {median:.1%}, worst {worst:.1%}")


def planned(config, split, codec, machine, **options):
    with tempfile.TemporaryDirectory() as folder:
        config.dtype = torch.bfloat16
        config.save_pretrained(folder)
        (file := Path(folder, "machine.json")).write_text(json.dumps(machine))
        rows = plan.split(folder, codec=codec, machine=file, **options)["options"]
    return next(row for row in rows if (row["split"], row["codec"]) == (split, codec))


def time_passes(model, tokens):
    """The milliseconds of a prefill and of a token after it."""
    ids = torch.randint(model.config.vocab_size, (1, tokens + STEPS), device="cuda")
    prefills, steps = [], []
    for _ in range(4):
        cache = transformers.DynamicCache(config=model.config)
        for part in ids.split([tokens] + [1] * STEPS, 1):

            def run(part=part, cache=cache):
                model(part, past_key_values=cache, logits_to_keep=1)

            (steps if part.shape[1] == 1 else prefills).extend(milliseconds(run, 1))
    return statistics.median(prefills[1:]), statistics.median(steps[STEPS:])


def copy_rate(host):
    """The bytes a second of plain copies from this pinned tensor to the GPU."""
    there = host.cuda()
    return 1e3 * host.nbytes / statistics.mean(milliseconds(lambda: there.copy_(host, True), 40))


def with_link(machine, rate):
    return machine | {"to_gpu": machine["to_gpu"] | {"bytes_per_second": rate}}


def streamed_weights(machine, shapes, errors):
    host = torch.empty(GIB // 4, dtype=torch.uint8, pin_memory=True)
    for name in shapes:
        config = SHAPES[name]
        model = with_random_weights(
            lambda config=config: transformers.AutoModelForCausalLM.from_config(config)
        )
        for size, codec in CARDS[name]:
            for tokens in (1024, 8192):
                asked = (config, "streamed weights", codec)
                options = {
                    "gpus": 1,
                    "memory": size * GIB,
                    "tokens": tokens,
                    "output_tokens": STEPS,
                }
                row = planned(*asked, machine, **options)
                *setup, call = row["call"].split("; ")
                exec("; ".join(setup), names := {"model": model})
                with eval(call, names):
                    before = copy_rate(host)
                    release()
                    torch.cuda.reset_peak_memory_stats()
                    prefill, token = time_passes(model, tokens)
                    peak = torch.cuda.max_memory_allocated()
                    rate = (before + copy_rate(host)) / 2
                case = f"{name} in {size} GiB, {codec}, {tokens} tokens"
                told = planned(*asked, with_link(machine, rate), **options)
                print(f"{case}: the link copies {rate / 1e9:.1f} GB/s")
                for suffix, each in (("", row), (", told the link", told)):
                    errors.add("prefill" + suffix, case, 1e3 * each["prefill_seconds"], prefill)
                    errors.add("a token" + suffix, case, 1e3 * each["decode_seconds"], token)
                errors.add("memory", case, row["memory_bytes"] / GIB, peak / GIB, "GiB")
        model = names = None
        release()


def rig_of(machine, ranks):
    """The probe's machine, with its card cut into ranks that share its link."""
    found = copy.deepcopy(machine)
    gpu = found["gpu"]
    share = gpu["multiprocessors"] // ranks // 8 * 8 / gpu["multiprocessors"]
    gpu["multiprocessors"] = round(share * gpu["multiprocessors"])
    gpu["flops_per_second"] *= share
    gpu["bytes_per_second"] /= ranks
    for codec in found["codecs"]:
        codec["encode_bytes_per_second"] *= share
        codec["decode_bytes_per_second"] *= share
    return found | {"gpus": ranks, "uplinks": 1}


def tensor_parallel(machine, shapes, count, errors):
    torch.zeros(1, device="cuda")
    ranks = collectives.Ranks(count, 0)
    rig = rig_of(machine, count)
    for name in shapes:
        config = SHAPES[name]
        if hasattr(config, "num_experts"):
            continue
        for tokens in (2048, 8192):
            times = collectives.prefill_milliseconds(ranks, config, tokens, 5)
            for codec in ("raw", "lossless", "fixed:6"):
                row = planned(config, "tensor parallel", codec, rig, tokens=tokens)
                case = f"{name} on {count} ranks, {codec}, {tokens} tokens"
                measured = times[f"{codec} with overlap"]
                errors.add("prefill", case, 1e3 * row["prefill_seconds"], measured)
            computing = 1e3 * (row["prefill_seconds"] - row["prefill_link_seconds"])
            case = f"{name} on {count} ranks, {tokens} tokens"
            errors.add("without sums", case, computing, times["no sums"])


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=("weights", "sums"))
    parser.add_argument("machine", type=Path)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    options, errors = parser.parse_args(), Errors()
    print(f"{torch.cuda.get_device_name():80}predicted measured")
    machine = json.loads(options.machine.read_text())
    if options.job == "weights":
        streamed_weights(machine, options.shapes, errors)
    else:
        tensor_parallel(machine, options.shapes, options.ranks, errors)
    errors.summarise()


if __name__ == "__main__":
    main()
