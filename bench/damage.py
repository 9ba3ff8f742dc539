"""What `fixed` does to a model's predictions, beside fp8 and int4: KL from the uncoded run."""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

import widelane as wl

# Takes a bfloat16 tensor. Returns what is left of it, and the bytes that it took.
Method = Callable[[torch.Tensor], tuple[torch.Tensor, float]]

PREFIX, TAIL, CACHE_WINDOWS = 768, 128, 16
SPLIT_TOKENS, SPLIT_WINDOWS = 384, 6


def by_codec(codec: str) -> Method:
    def method(t: torch.Tensor) -> tuple[torch.Tensor, float]:
        frame = wl.encode(t, codec)
        return wl.decode(frame), frame.nbytes

    return method


def fp8(t: torch.Tensor) -> tuple[torch.Tensor, float]:
    scale = t.float().abs().amax() / 448
    return (t / scale).to(torch.float8_e4m3fn).float() * scale, t.numel()


def int4(t: torch.Tensor) -> tuple[torch.Tensor, float]:
    """Blocks of 32 with a 16-bit scale."""
    blocks = t.float().reshape(-1, 32)
    scale = blocks.abs().amax(1, keepdim=True).clamp_min(1e-30) / 7
    return ((blocks / scale).round() * scale).view(t.shape), t.numel() * 4.5 / 8


class Tally:
    def __init__(self, method: Method) -> None:
        self.method = method
        self.divergences: list[float] = []
        self.bytes = 0.0
        self.values = 0

    def code(self, t: torch.Tensor) -> torch.Tensor:
        restored, size = self.method(t.bfloat16())
        self.bytes += size
        self.values += t.numel()
        return restored.to(t.dtype)

    def compare(self, reference: torch.Tensor, logits: torch.Tensor) -> None:
        p, q = reference.log_softmax(-1), logits.log_softmax(-1)
        self.divergences.append((p.exp() * (p - q)).sum(-1).mean().item())

    def __str__(self) -> str:
        mean = sum(self.divergences) / len(self.divergences)
        return f"{8 * self.bytes / self.values:5.2f} bits  KL {mean:.5f}"


def windows(ids: torch.Tensor, length: int, count: int) -> Iterator[torch.Tensor]:
    for start in torch.linspace(0, ids.shape[1] - length, count).long():
        yield ids[:, start : start + length]


def after_cache(model: PreTrainedModel, window: torch.Tensor) -> Callable[[Tally], torch.Tensor]:
    prefix = model(window[:, :PREFIX], use_cache=True, logits_to_keep=1).past_key_values

    def logits(tally: Tally) -> torch.Tensor:
        cache = DynamicCache()
        for i, layer in enumerate(prefix.layers):
            cache.update(tally.code(layer.keys), tally.code(layer.values), i)
        return model(window[:, PREFIX:], past_key_values=cache).logits

    return logits


def after_split(model: PreTrainedModel, window: torch.Tensor) -> Callable[[Tally], torch.Tensor]:
    layers = next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList))

    def logits(tally: Tally) -> torch.Tensor:
        with layers[len(layers) // 2].register_forward_pre_hook(
            lambda _, inputs: (tally.code(inputs[0]), *inputs[1:])
        ):
            return model(window, use_cache=False).logits

    return logits


@torch.inference_mode()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--codec", nargs="+", default=["fixed:6", "fixed:4"])
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text.read_text(encoding="utf-8")
    ids = tokenizer(text, return_tensors="pt", verbose=False).input_ids
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    methods = {"fp8": fp8, "int4": int4} | {codec: by_codec(codec) for codec in arguments.codec}
    for place, prepare, length, count in (
        ("KV cache", after_cache, PREFIX + TAIL, CACHE_WINDOWS),
        ("mid-model split", after_split, SPLIT_TOKENS, SPLIT_WINDOWS),
    ):
        tallies = {name: Tally(method) for name, method in methods.items()}
        for window in windows(ids, length, count):
            logits = prepare(model, window)
            reference = logits(Tally(by_codec("raw")))
            for tally in tallies.values():
                tally.compare(reference, logits(tally))
        for name, tally in tallies.items():
            print(f"{place:16} {name:8} {tally}", flush=True)


if __name__ == "__main__":
    main()
