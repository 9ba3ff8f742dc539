"""offload_weights on diffusers' models and pipelines."""

import copy
import runpy
from pathlib import Path

import accelerate
import huggingface_hub
import peft
import pytest
import torch
from offloaded_weights import (
    assert_same,
    assert_same_state,
    compiler_options,
    device_of,
    everywhere,
    is_coded,
    noise,
    offload,
    pack,
    twins,
)

import widelane as wl
from widelane.torch import offload_weights

diffusers = pytest.importorskip("diffusers")
EXAMPLE = runpy.run_path(f"{Path(__file__).parents[2]}/examples/diffusion_in_a_budget.py")


def draw(pipeline, inputs):
    own = {k: v.to(pipeline.device) if torch.is_tensor(v) else v for k, v in inputs.items()}
    own |= {"height": 8, "width": 8, "num_inference_steps": 2, "output_type": "pt"}
    return pipeline(**own, generator=torch.Generator().manual_seed(0)).images


def qwen_image():
    torch.manual_seed(0)
    sizes = {"num_layers": 4, "attention_head_dim": 32, "num_attention_heads": 2}
    shapes = {"joint_attention_dim": 64, "axes_dims_rope": (8, 12, 12)}
    return diffusers.QwenImageTransformer2DModel(**sizes, **shapes).to(torch.bfloat16)


def denoise(model, place):
    text, time = noise(place, 1, 8, 64), noise(place, 1).sigmoid()
    return model(noise(place, 1, 16, 64), text, timestep=time, img_shapes=[(1, 4, 4)]).sample


def lora_for(transformer, seed):
    torch.manual_seed(seed)
    tuned = copy.deepcopy(transformer)
    tuned.add_adapter(peft.LoraConfig(target_modules=["to_q", "proj_mlp"], init_lora_weights=False))
    return {f"transformer.{k}": v for k, v in peft.get_peft_model_state_dict(tuned).items()}


@everywhere
def test_a_pipeline_with_loras_that_are_swapped_and_fused(place):
    pipeline, inputs = EXAMPLE["small_pipeline"]()
    first, second = (lora_for(pipeline.transformer, seed) for seed in (1, 2))
    resident, handle = twins(pipeline, place)
    pictures = []
    for step in (
        lambda p: None,
        lambda p: p.load_lora_weights(dict(first), adapter_name="first"),
        lambda p: p.load_lora_weights(dict(second), adapter_name="second"),
        lambda p: p.set_adapters(["first", "second"], [0.5, 2]),
        lambda p: p.fuse_lora(),
        lambda p: p.unfuse_lora(),
        lambda p: p.unload_lora_weights(),
    ):
        step(pipeline), step(resident)
        pictures.append(draw(pipeline, inputs))
        assert_same(pictures[-1], draw(resident, inputs))
    assert not torch.equal(pictures[0], pictures[1])
    assert any(map(is_coded, pipeline.transformer.parameters()))
    handle.detach()
    assert pipeline.device.type == "cpu"
    assert_same_state(pipeline.transformer, resident.transformer)


@everywhere
@pytest.mark.parametrize("checkpointing", [False, True])
def test_a_loras_gradients(place, checkpointing):
    model = qwen_image()
    resident, _ = twins(model, place)
    gradients = []
    for each in (model, resident):
        torch.manual_seed(1)
        each.add_adapter(peft.LoraConfig(target_modules=["to_v"], init_lora_weights=False))
        if checkpointing:
            each.enable_gradient_checkpointing()
        denoise(each, place).float().square().mean().backward()
        gradients.append([p.grad for p in each.parameters() if p.requires_grad])
    assert len(gradients[0]) == 8
    for pair in zip(*gradients, strict=True):
        assert_same(*pair)


@everywhere
def test_compiled_blocks(place):
    model = qwen_image()
    resident, _ = twins(model, place)
    torch.compiler.reset()
    for each in (model, resident):
        each.compile_repeated_blocks(**compiler_options(place))
    with torch.no_grad():
        assert_same(denoise(model, place), denoise(resident, place))


@everywhere
@pytest.mark.parametrize("given", ["the pipeline", "its transformer"])
def test_a_pipelines_pack_fills_its_parts(place, given, tmp_path):
    resident, inputs = EXAMPLE["small_pipeline"]()
    resident.save_pretrained(tmp_path / "flux", max_shard_size="1MB")
    pipeline = copy.deepcopy(resident)
    with accelerate.init_empty_weights():
        empty = type(resident.transformer).from_config(resident.transformer.config)
    pipeline.transformer = empty.to(torch.bfloat16)
    offload(
        pipeline if given == "the pipeline" else empty, place, checkpoint=pack(tmp_path / "flux")
    )
    pipeline.vae.to(device_of(place))
    assert_same(draw(pipeline, inputs), draw(resident.to(device_of(place)), inputs))


@pytest.mark.parametrize("name", ["us/flux", "us/flux/transformer"])
def test_a_hub_name_downloads_only_the_models_own_part(name, tmp_path, monkeypatch):
    saved = EXAMPLE["small_pipeline"]()[0]
    saved.save_pretrained(tmp_path, max_shard_size="1MB")
    fetched = set()

    def download(repository, file, subfolder):
        path = tmp_path / (subfolder or "") / file
        if repository != "us/flux" or not path.exists():
            raise huggingface_hub.errors.LocalEntryNotFoundError(file)
        fetched.add(subfolder)
        return str(path)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with accelerate.init_empty_weights():
        model = type(saved.transformer).from_config(saved.transformer.config).to(torch.bfloat16)
    offload_weights(model, checkpoint=name, device="cpu")
    assert_same_state(model, saved.transformer)
    assert fetched - {None} == {"transformer"}


def test_diffusers_own_hooks_are_refused_by_name():
    model = qwen_image()
    model.enable_layerwise_casting(torch.float8_e4m3fn)
    with pytest.raises(wl.Error, match="layerwise_casting"):
        offload_weights(model, device="cpu")
