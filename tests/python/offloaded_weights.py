"""Models and budgets for the tests of offload_weights."""

import copy
import re
import shutil
import subprocess
import sysconfig

import pytest
import torch
import transformers as tf
from tiny_models import CONFIGS, SIZES

import widelane as wl
from widelane.torch import offload_weights

#: Coded in RAM; mostly coded on a GPU; and with the least budget, so that nearly all is streamed.
PLACES = ["cpu", "cuda-resident", "cuda-streamed"]
everywhere = pytest.mark.parametrize("place", PLACES)

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128, "intermediate_size": 128}
LANGUAGE_MODELS = {
    name: CONFIGS[name] for name in ("llama-3.1", "gemma3", "gpt2", "gated-delta", "mla")
} | {
    "tied": (tf.LlamaConfig, {"tie_word_embeddings": True}),
    "mixtral": (tf.MixtralConfig, EXPERTS | {"num_local_experts": 8}),
    "qwen3-moe": (tf.Qwen3MoeConfig, EXPERTS | {"num_experts": 16}),
    "gpt-oss": (tf.GptOssConfig, EXPERTS | {"num_local_experts": 8, "head_dim": 16}),
    "mamba": (tf.MambaConfig, {"state_size": 8}),
}


def device_of(place):
    if place != "cpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return torch.device("cpu" if place == "cpu" else "cuda:0")


def compiler_options(place):
    """Inductor must not choose reductions by timing them, or two compilations may round apart."""
    if place == "cpu":
        return {"fullgraph": True, "backend": "aot_eager"}
    return {"fullgraph": True, "options": {"deterministic": True}}


def language_model(name, **options):
    config, own = LANGUAGE_MODELS[name]
    torch.manual_seed(0)
    config = config(**SIZES | own)
    return tf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, **options).eval()


def least_budget(model, **options):
    with pytest.raises(wl.Error, match="too small") as refusal:
        offload_weights(model, 0, **options)
    number, unit = re.search(r"at least (\d+) (KiB|MiB)", str(refusal.value)).groups()
    return int(number) << (10 if unit == "KiB" else 20)


def offload(model, place, **options):
    device = device_of(place)
    if place == "cpu":
        return offload_weights(model, device=device, **options)
    budget = least_budget(model, **options)
    if place == "cuda-resident":
        parts = getattr(model, "components", {"": model}).values()
        modules = [part for part in parts if isinstance(part, torch.nn.Module)]
        raw = sum(p.nbytes for module in modules for p in module.parameters())
        budget = max(budget, int(0.9 * raw))
    handle = offload_weights(model, budget, device=device, **options)
    statistics = handle.statistics
    assert statistics.host_bytes or (place == "cuda-resident" and statistics.resident_coded_bytes)
    return handle


def twins(model, place, **options):
    """A resident copy of the model, and the handle that offloads the model itself."""
    return copy.deepcopy(model).to(device_of(place)), offload(model, place, **options)


def assert_same(found, wanted):
    assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
    bits = (t.detach().cpu().contiguous().view(-1).view(torch.uint8) for t in (found, wanted))
    assert torch.equal(*bits)


def assert_same_state(model, resident):
    found, wanted = model.state_dict(), resident.state_dict()
    assert list(found) == list(wanted)
    for name, tensor in wanted.items():
        assert_same(found[name], tensor)


def pack(source, *options):
    command = shutil.which("widelane", path=sysconfig.get_path("scripts")) or "widelane"
    subprocess.run([command, "pack", source, f"{source}.wl", *options], check=True)
    return source.with_name(f"{source.name}.wl")


def is_coded(tensor):
    return type(tensor) not in (torch.Tensor, torch.nn.Parameter)


class Stack(torch.nn.Module):
    """Linear layers that are used in any order."""

    def __init__(self, layers=12, width=128, dtype=torch.bfloat16):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(
            torch.nn.Linear(width, width, dtype=dtype) for _ in range(layers)
        )

    def forward(self, x, order=None):
        for index in range(len(self.layers)) if order is None else order:
            x = x + self.layers[index](x).tanh()
        return x


def noise(place, *shape, dtype=torch.bfloat16):
    values = torch.randn(shape, generator=torch.Generator().manual_seed(1))
    return values.to(device_of(place), dtype)
