"""attach's named boundary beside a plain `.to()` through the host, on one GPU.

The models have the shapes of FLUX.1 and Llama-3.1-8B, with random weights. It needs diffusers.
"""

from collections.abc import Callable
from typing import Any

import torch
from diffusers import FluxTransformer2DModel
from llama_shape import CONFIG, race
from transformers import AutoModelForCausalLM

from widelane.torch import attach

CODECS = ("auto", "lossless", "fixed:4")


def through_host(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    def move(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(move, value))
        if not isinstance(value, torch.Tensor):
            return value
        return value.to("cpu", non_blocking=True).to("cuda", non_blocking=True)

    return move(args), {name: move(value) for name, value in kwargs.items()}


class Lookup(torch.nn.Module):
    """The smallest model in which `attach` takes a given tensor for a hidden state."""

    def __init__(self, hidden: torch.Tensor) -> None:
        super().__init__()
        self.table = torch.nn.Embedding.from_pretrained(hidden.flatten(0, -2))
        self.layer = torch.nn.Identity()
        self.layer.weight = torch.nn.Parameter(torch.empty(0))

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.layer(self.table(rows))


def times(
    model: torch.nn.Module, boundary: str, step: Callable[[], object], turns: int
) -> dict[str, float]:
    """Times each codec and `.to()`. They alternate, so that clock drift affects all alike."""
    found: dict[str, list[float]] = {}
    module = model.get_submodule(boundary)
    for _ in range(turns):
        with module.register_forward_pre_hook(through_host, with_kwargs=True):
            found.setdefault(".to()", []).append(race({"": step}, 5)[""])
        for codec in CODECS:
            with attach(model, codec, boundaries=boundary):
                found.setdefault(codec, []).append(race({"": step}, 5)[""])
    return {name: sorted(each)[turns // 2] for name, each in found.items()}


def compare(
    title: str, model: torch.nn.Module, boundary: str, step: Callable[[], object], turns: int = 3
) -> None:
    hidden = []

    def keep(_: Any, args: Any, kwargs: dict[str, Any]) -> None:
        hidden.append(args[0] if args else kwargs["hidden_states"])

    with model.get_submodule(boundary).register_forward_pre_hook(keep, with_kwargs=True):
        step()
    lone = Lookup(hidden[0])
    rows = torch.arange(lone.table.num_embeddings, device=hidden[0].device)
    print(f"{title}: {list(hidden[0].shape)}; a step alone {race({'': step}, 5)['']:.2f} ms")
    for what, found in {
        "hidden state alone": times(lone, "layer", lambda: lone(rows), 15),
        "whole step": times(model, boundary, step, turns),
    }.items():
        cells = (f"{name} {t:.3f} ms ({found['.to()'] / t:.2f}x)" for name, t in found.items())
        print(f"  {what}: {', '.join(cells)}")


def flux() -> None:
    with torch.device("cuda"):
        model = FluxTransformer2DModel()
    inputs = {
        "hidden_states": torch.randn(1, 4096, 64),
        "encoder_hidden_states": torch.randn(1, 512, 4096),
        "pooled_projections": torch.randn(1, 768),
        "timestep": torch.ones(1),
        "img_ids": torch.cartesian_prod(torch.arange(1), torch.arange(64), torch.arange(64)),
        "txt_ids": torch.zeros(512, 3, dtype=torch.int64),
    }
    inputs = {name: tensor.cuda() for name, tensor in inputs.items()}
    compare("FLUX", model, "transformer_blocks.18", lambda: model(**inputs))


def llama() -> None:
    with torch.device("cuda"):
        model = AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16)
    ids, boundary = torch.randint(CONFIG.vocab_size, (1, 8192)).cuda(), "model.layers.16"
    compare("8B prefill", model, boundary, lambda: model(ids, logits_to_keep=1))
    cache = model(ids[:, :1024], logits_to_keep=1).past_key_values

    def token() -> None:
        model(ids[:, :1], past_key_values=cache)
        cache.crop(-1)

    compare("8B decode", model, boundary, token, 21)


if __name__ == "__main__":
    torch.set_default_dtype(torch.bfloat16)

    with torch.no_grad():
        flux()
        llama()
