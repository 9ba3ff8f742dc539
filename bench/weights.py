"""Whole steps of large models with offloaded weights, each beside its peers in the same run.

    python bench/weights.py qwen-image | flux | llama | llama-8gib

The models have the real shapes and random weights. It needs a GPU of 80 GB, on which the resident
model fits, 128 GB of RAM, diffusers and accelerate. `flux` also times EntroPack, if it is there.
"""

import argparse
import gc
import importlib.util
import re
import statistics
import time
from collections.abc import Callable
from typing import Any
from unittest import mock

import accelerate
import torch
import transformers
from llama_shape import CONFIG

import widelane as wl
from widelane.torch import offload_weights

GIB = 1 << 30
IMAGE_SIDE, TEXT_TOKENS, NEW_TOKENS = 64, 512, 12


def with_random_weights(build: Callable[[], torch.nn.Module]) -> Any:
    torch.manual_seed(0)
    with accelerate.init_empty_weights():
        model = build()
    for module in model.modules():
        for name, blank in module._parameters.items():
            if blank is not None:
                values = noise(*blank.shape).mul_(0.02).add_(blank.dim() == 1 and name == "weight")
                module._parameters[name] = torch.nn.Parameter(values, requires_grad=False)
    return model.cuda().eval()


def noise(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def milliseconds(call: Callable[[], object], rounds: int) -> list[float]:
    times = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        call()
        torch.cuda.current_stream().synchronize()
        times.append(1e3 * (time.perf_counter() - start))
    return times


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()


class Table:
    """Times a step, and compares its result with that of the first row of its kind."""

    def __init__(self, title: str) -> None:
        print(f"{title}, on {torch.cuda.get_device_name()}")
        columns = ("median ms", "least ms", "most ms", "GiB held", "GiB peak", "same bits")
        print(" " * 44 + "".join(f"{column:>11}" for column in columns), flush=True)
        self._wanted: dict[str, torch.Tensor] = {}

    def row(
        self,
        name: str,
        step: Callable[[], torch.Tensor],
        rounds: int = 21,
        per: int = 1,
        kind: str = "",
    ) -> float:
        step()
        result = step()
        wanted = self._wanted.setdefault(kind, result)
        assert wanted.isfinite().all()
        release()
        held = torch.cuda.memory_reserved()
        step()
        torch.cuda.reset_peak_memory_stats()
        times = [spent / per for spent in milliseconds(step, rounds)]
        peak, is_same = torch.cuda.max_memory_allocated(), torch.equal(result, wanted)
        figures = (statistics.median(times), min(times), max(times), held / GIB, peak / GIB)
        print(f"{name:44}{''.join(f'{x:11.2f}' for x in figures)}{is_same!s:>11}", flush=True)
        return figures[0]


def qwen_image() -> None:
    from diffusers import QwenImageTransformer2DModel
    from diffusers.hooks import apply_group_offloading

    model = with_random_weights(QwenImageTransformer2DModel)
    inputs = {
        "hidden_states": noise(1, IMAGE_SIDE**2, 64),
        "encoder_hidden_states": noise(1, TEXT_TOKENS, 3584),
        "timestep": noise(1).sigmoid(),
        "img_shapes": [(1, IMAGE_SIDE, IMAGE_SIDE)],
    }
    budget = 18 * GIB

    def step() -> torch.Tensor:
        return model(**inputs).sample

    table = Table("Qwen-Image's shape, a step of 4,096 + 512 tokens, 18 GiB for weights")
    # Otherwise Inductor chooses its reductions by timing them, and each compilation may round anew.
    model.compile_repeated_blocks(fullgraph=True, options={"deterministic": True})

    def eager_and_compiled(name: str) -> None:
        with torch.compiler.set_stance("force_eager"):
            table.row(name, step)
        table.row(f"{name}, compiled", step, kind="compiled")

    eager_and_compiled("resident")
    for codec in ("lossless", "raw"):
        with offload_weights(model, budget, codec) as handle:
            eager_and_compiled(f"{codec}, {handle.statistics.host_bytes / GIB:.1f} GiB streamed")
    del handle
    torch.compiler.set_stance("force_eager")

    # Group offloading takes no budget, so it gets one by hand: it sees only every so many blocks.
    blocks = model.transformer_blocks
    block_bytes = sum(p.nbytes for p in blocks[0].parameters())
    others = sum(p.nbytes for p in model.parameters()) - len(blocks) * block_bytes
    count = len(blocks) - ((budget - others) // block_bytes - 2)
    chosen = torch.nn.Module()
    chosen.blocks = torch.nn.ModuleList(blocks[i * len(blocks) // count] for i in range(count))
    # Without a module beside the blocks, diffusers neither prefetches nor waits for its copies.
    chosen.other = torch.nn.Identity()
    chosen.forward = step
    # Its fastest settings. Leaf level is slower, and record_stream lets the host run ahead.
    options = {"num_blocks_per_group": 1, "use_stream": True, "record_stream": True}
    apply_group_offloading(chosen, torch.device("cuda"), **options)
    table.row(f"group offloading of {count} blocks, by hand", chosen, rounds=5)
    chosen = blocks = model = None
    release()

    model = with_random_weights(QwenImageTransformer2DModel)
    model.enable_group_offload(torch.device("cuda"), **options)
    table.row("group offloading", step, rounds=5)


def flux() -> None:
    from diffusers import FluxTransformer2DModel

    model = with_random_weights(lambda: FluxTransformer2DModel(guidance_embeds=True))
    side = torch.arange(IMAGE_SIDE, device="cuda")
    inputs = {
        "hidden_states": noise(1, IMAGE_SIDE**2, 64),
        "encoder_hidden_states": noise(1, TEXT_TOKENS, 4096),
        "pooled_projections": noise(1, 768),
        "timestep": noise(1).sigmoid(),
        "guidance": noise(1).sigmoid(),
        "img_ids": torch.cartesian_prod(side[:1], side, side),
        "txt_ids": side.new_zeros(TEXT_TOKENS, 3),
    }
    raw_bytes = sum(p.nbytes for p in model.parameters())

    def step() -> torch.Tensor:
        return model(**inputs).sample

    table = Table("FLUX.1's shape, a step of 4,096 + 512 tokens")
    table.row("resident", step)
    for share in (0.674, 0.71):
        with offload_weights(model, int(share * raw_bytes)) as handle:
            now = handle.statistics
            raw, streamed = now.resident_raw_bytes / raw_bytes, now.host_bytes / raw_bytes
            table.row(f"lossless, {raw:.1%} raw, {streamed:.1%} streamed", step)
    table.row("resident again", step)
    if importlib.util.find_spec("entropack"):
        time_entropack(model, lambda name: table.row(name, step))


def time_entropack(model: torch.nn.Module, row: Callable[[str], object]) -> None:
    import entropack

    places = [
        (parent, name, child.cpu())
        for parent in model.modules()
        for name, child in parent.named_children()
        if isinstance(child, torch.nn.Linear)
    ]
    for config in (entropack.DFloat11Config(), entropack.TileANSConfig()):
        for parent, name, linear in places:
            plain = torch.nn.Linear(1, 1, device="meta")
            plain.in_features, plain.out_features = linear.in_features, linear.out_features
            plain.weight, plain.bias = (torch.nn.Parameter(p.cuda()) for p in linear.parameters())
            setattr(parent, name, entropack.CompressedLinear.from_linear(plain, config=config))
        del plain
        row(f"EntroPack, {type(config).__name__}")


def least_budget(model: torch.nn.Module, codec: str) -> str:
    try:
        offload_weights(model, 0, codec)
    except wl.Error as refusal:
        return re.search(r"at least (\d+ MiB)", str(refusal))[1]
    raise AssertionError("a budget of nothing was accepted")


def generation(model: Any) -> Callable[[], torch.Tensor]:
    prompt = torch.randint(CONFIG.vocab_size, (1, 16), device="cuda")
    options = {"output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    options |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    return lambda: torch.stack(model.generate(prompt, **options).logits)


def offload_by_accelerate(parts: list[torch.nn.Module]) -> None:
    for part in parts:
        pinned = {name: tensor.cpu().pin_memory() for name, tensor in part.state_dict().items()}
        accelerate.cpu_offload(part, torch.device("cuda"), state_dict=pinned)


def llama_in_a_budget() -> None:
    """The budget is about what a card of 10 GiB can spare for weights."""
    model, budget = with_random_weights(lambda: transformers.LlamaForCausalLM(CONFIG)), 8 * GIB
    generate = generation(model)
    table = Table("Llama-3.1-8B's shape, a generated token, 8 GiB for weights")
    table.row("resident", generate, 3, NEW_TOKENS)
    for codec in ("lossless", "raw"):
        with offload_weights(model, budget, codec) as handle:
            name = f"{codec}, {handle.statistics.host_bytes / GIB:.1f} GiB streamed"
            table.row(name, generate, 5, NEW_TOKENS)
    # accelerate gets the same budget by hand, and looks the embedding up on the CPU.
    layers, embedding = model.model.layers, model.model.embed_tokens.cpu()
    embedding.register_forward_pre_hook(lambda _, inputs: inputs[0].cpu())
    embedding.register_forward_hook(lambda _, __, output: output.cuda())
    layer_bytes = sum(p.nbytes for p in layers[0].parameters())
    room = budget - model.lm_head.weight.nbytes - layers[0].mlp.up_proj.weight.nbytes
    count = len(layers) - room // layer_bytes
    offload_by_accelerate(layers[-count:])
    with mock.patch.object(type(model), "device", torch.device("cuda", 0)):
        table.row(f"accelerate, {count} layers from pinned memory", generate, 3, NEW_TOKENS)


def llama() -> None:
    model = with_random_weights(lambda: transformers.LlamaForCausalLM(CONFIG))
    generate = generation(model)
    host, there = (
        torch.empty(GIB, dtype=torch.uint8).pin_memory(),
        noise(GIB // 2).view(torch.uint8),
    )
    link = GIB / min(milliseconds(lambda: there.copy_(host, non_blocking=True), 21)) / 1e6
    host = there = None

    table = Table(f"Llama-3.1-8B's shape, a generated token; a plain copy does {link:.1f} GB/s")
    table.row("resident", generate, 7, NEW_TOKENS)
    for codec in ("lossless", "raw"):
        with offload_weights(model, least_budget(model, codec), codec) as handle:
            spent = table.row(f"{codec}, all streamed", generate, 7, NEW_TOKENS)
            # A token needs one row of the embedding. Copies that go unused do not count.
            embedding = model.get_input_embeddings().weight.nbytes / handle.statistics.model_bytes
            needed = handle.statistics.host_bytes * (1 - embedding)
            print(f"    {needed / spent / 1e4 / link:.1f}% of the link", flush=True)
    offload_by_accelerate([*model.model.layers, model.lm_head])
    table.row("accelerate, from pinned memory", generate, 1, NEW_TOKENS)


if __name__ == "__main__":
    jobs = {"qwen-image": qwen_image, "flux": flux, "llama": llama, "llama-8gib": llama_in_a_budget}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=jobs)
    with torch.no_grad():
        jobs[parser.parse_args().job]()
