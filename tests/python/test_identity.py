"""What makes two models the same one, in dumps and stores, and what does not."""

import copy
import os
import random
import subprocess
import sys
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers as tf
from tiny_models import cache_of, make_model, profile_of, random_ids, same

import widelane as wl
import widelane.transformers as wt
from widelane._config_identity import settings_of
from widelane.torch import attach
from widelane.transformers._identity import Identity

IDS = random_ids(1, 40)


class Saved:
    """A model's cache, in a dump and in a store."""

    def __init__(self, model):
        self.cache, self.store = cache_of(model, IDS), wl.Store(["ram:16MiB"], chunk_tokens=16)
        self.dump = wt.dump_cache(self.cache, model, IDS)
        wt.save_prefix(self.store, model, IDS, self.cache)

    def assert_serves(self, model):
        assert wt.load_prefix(self.store, model, IDS, policy="fetch")[1] == 39
        assert wt.load_cache(self.dump, model).get_seq_length() == 40

    def assert_refuses(self, model, cause="other weights or settings"):
        assert wt.load_prefix(self.store, model, IDS, policy="fetch")[1] == 0
        with pytest.raises(wl.Error, match=f"dump is for another model.*{cause}"):
            wt.load_cache(self.dump, model)


@pytest.mark.parametrize(
    "change",
    [
        {"hidden_act": "gelu"},
        {"rms_norm_eps": 2e-6},
        {"max_position_embeddings": 4000},
        {"a_field_of_remote_code": 1},
    ],
)
def test_any_config_field_counts(change):
    Saved(make_model("qwen3")).assert_refuses(make_model("qwen3", **change))


def test_harmless_fields_and_the_path_do_not(tmp_path):
    model = make_model("qwen3")
    saved = Saved(model)
    model.save_pretrained(tmp_path)
    moved = tf.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    moved.config.use_cache, moved.config.pad_token_id = False, 7
    saved.assert_serves(moved)


def test_a_field_that_a_later_release_adds_counts_only_once_it_is_set():
    class Later(tf.LlamaConfig):
        new_switch: bool = False
        new_derived: int | None = None

        def __post_init__(self, **kwargs):
            self.new_derived = self.new_derived or 2 * self.num_hidden_layers
            super().__post_init__(**kwargs)

    today = settings_of(tf.LlamaConfig(num_hidden_layers=3))
    assert today == {"model_type": "llama", "num_hidden_layers": 3}
    assert settings_of(Later(num_hidden_layers=3)) == today
    assert settings_of(Later(num_hidden_layers=3, new_switch=True)) == today | {"new_switch": True}
    assert settings_of(Later(num_hidden_layers=3, new_derived=1)) == today | {"new_derived": 1}


def swap_two_embeddings(model):
    table = model.get_input_embeddings().weight.data
    table[[198, 199]] = table[[199, 198]]


IN_PLACE = {
    "one value": lambda m: m.model.layers[3].mlp.up_proj.weight.data[5, 7].add_(0.01),
    "a norm": lambda m: m.model.layers[1].input_layernorm.weight.data[3].mul_(1.5),
    "a column's sign": lambda m: m.model.layers[0].mlp.down_proj.weight.data[:, 3].neg_(),
    "two rows": swap_two_embeddings,
    "two layers": lambda m: m.model.layers.insert(0, m.model.layers.pop(1)),
}


@pytest.mark.parametrize("change", IN_PLACE)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_change_in_place_counts(change, dtype, device):
    with torch.inference_mode():
        model = make_model("qwen3").to(device, dtype)
        saved, before = Saved(model), copy.deepcopy(model)
        IN_PLACE[change](model)
        saved.assert_refuses(model)
        saved.assert_serves(before)


@pytest.mark.parametrize("shape", [(), (3,), (5, 3), (70, 4, 6), (600_000, 1), (600_001,)])
def test_a_change_shows_in_a_buffer_of_any_shape(shape, device):
    model = make_model("qwen3").to(device)
    model.register_buffer("packed", torch.zeros(shape, dtype=torch.uint8, device=device))
    before = Identity(model).fingerprint
    model.packed.data.view(-1)[-1] = 128
    assert Identity(model).fingerprint != before
    model.packed.data.zero_()
    assert Identity(model).fingerprint == before


def test_another_device_is_the_same_model(device):
    Saved(make_model("gemma3", sliding_window=64)).assert_serves(
        make_model("gemma3", sliding_window=64).to(device)
    )


def test_packed_weights_count():
    def packed(change):
        model = make_model("qwen3")
        model.model.layers[3].mlp.up_proj.weight.data[0, 0] += change
        return torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear}, torch.qint8)

    if not hasattr(torch.ao.quantization, "quantize_dynamic"):
        pytest.skip("this torch has no quantised modules")
    saved = Saved(packed(0))
    saved.assert_serves(packed(0))
    saved.assert_refuses(packed(0.1))


class Scaled(torch.Tensor):
    """A wrapper subclass with no values of its own, as quantisation libraries make them."""

    def __new__(cls, values, scale):
        return torch.Tensor._make_wrapper_subclass(cls, values.shape, dtype=values.dtype)

    def __init__(self, values, scale):
        self.inner, self.scale = values, scale

    @classmethod
    def __torch_dispatch__(cls, operator, types, args, kwargs=None):
        if operator is torch.ops.aten.detach.default:
            return cls(args[0].inner, args[0].scale)
        plain = [a.inner * a.scale if isinstance(a, cls) else a for a in args]
        return operator(*plain, **kwargs or {})


def test_the_tensors_inside_a_subclass_count():
    model = make_model("qwen3")
    layer = model.model.layers[3].mlp.up_proj
    layer.weight = torch.nn.Parameter(Scaled(layer.weight.data, torch.ones(1)), False)
    saved = Saved(model)
    saved.assert_serves(model)
    layer.weight.scale += 0.001
    saved.assert_refuses(model)


@pytest.mark.parametrize("where", ["ram", "disk"])
def test_offloaded_weights_are_those_of_the_model(where, tmp_path, device):
    model = make_model("qwen3")
    saved = Saved(model)
    if where == "ram":
        accelerate.cpu_offload(model, device)
    else:
        accelerate.disk_offload(model, tmp_path, device)
    saved.assert_serves(model)
    assert all(weight.is_meta for weight in model.parameters())
    with torch.no_grad():
        cache = model(IDS, use_cache=True).past_key_values
    restored = wt.load_cache(wt.dump_cache(cache, model, IDS), model)
    assert same(restored, cache)
    assert restored.layers[0].keys.device == device


def lora_model(*modules):
    def config():
        return peft.LoraConfig(r=4, target_modules=[*modules], init_lora_weights=False)

    model = peft.PeftModelForCausalLM(make_model("qwen3"), config(), "first")
    model.add_adapter("second", config())
    return model.eval()


def test_the_adapters_that_are_on_count():
    model = lora_model("up_proj")
    saved = Saved(model)
    with model.disable_adapter():
        saved.assert_refuses(model, "other adapters")
    model.set_adapter("second")
    saved.assert_refuses(model, "other adapters")
    model.set_adapter("first")
    saved.assert_serves(model)


def steer(model, strength):
    return model.model.layers[1].mlp.register_forward_hook(lambda _, __, out: out * (1 + strength))


@pytest.mark.parametrize(("dtype", "strength"), [(torch.float32, 0.002), (torch.bfloat16, 0.02)])
def test_a_hooked_model_shares_a_store_but_no_chunks(dtype, strength):
    plain, hooked = make_model("qwen3").to(dtype), make_model("qwen3").to(dtype)
    steer(hooked, strength)
    saved = Saved(hooked)
    saved.assert_refuses(plain, "a hook")
    wt.save_prefix(saved.store, plain, IDS, cache_of(plain, IDS))
    for model in (plain, hooked):
        hit, reused = wt.load_prefix(saved.store, model, IDS, policy="fetch")
        assert reused == 39
        assert torch.equal(hit.layers[3].values, cache_of(model, IDS).layers[3].values[:, :, :39])


def test_a_hook_that_only_watches_changes_nothing():
    model = make_model("qwen3")
    saved = Saved(model)
    steer(model, 0)
    saved.assert_serves(model)


def test_what_no_key_lists_counts():
    model = make_model("qwen3")
    saved = Saved(model)
    for change in (
        lambda m: m.model.rotary_emb.inv_freq[4:].mul_(0.9),
        lambda m: setattr(m.model.layers[0].self_attn, "scaling", 0.1),
        lambda m: setattr(m.model.layers[2].mlp, "forward", torch.zeros_like),
    ):
        changed = copy.deepcopy(model)
        change(changed)
        saved.assert_refuses(changed, "computes other keys")


def test_a_lossy_attach_counts():
    model = make_model("qwen3").bfloat16()
    with attach(model, "fixed:8", boundaries="model.layers.1"):
        saved = Saved(model)
        saved.assert_serves(model)
    saved.assert_refuses(model, "lossy attach")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_profile_matches_its_model_in_another_dtype(dtype):
    model = make_model("qwen3").to(dtype)
    data = wt.dump_cache(
        cache_of(model, IDS), model, IDS, "calibrated:4", profile=profile_of("qwen3")
    )
    assert wt.load_cache(data, model, profile=profile_of("qwen3")).layers[0].keys.dtype == dtype


def test_the_checks_leave_the_model_and_the_generators_alone(device):
    model = make_model("dynamic-rope", attention_dropout=0.1).to(device)
    cache = cache_of(model, IDS)
    # A long prompt leaves other frequencies on the model, which a short pass would reset.
    cache_of(model, random_ids(1, 200))
    model.model.layers[2].train()
    model.model.norm.register_forward_hook(lambda *_: (torch.rand(1, device=device), None)[1])
    model.model.norm.register_forward_hook(lambda *_: (random.random(), None)[1])

    def state():
        rotary = model.model.rotary_emb
        generators = [torch.get_rng_state()]
        if device.type == "cuda":
            generators.append(torch.cuda.get_rng_state())
        flags = [module.training for module in model.modules()]
        tensors = [tensor.tolist() for tensor in (*generators, rotary.inv_freq)]
        return flags, tensors, int(rotary.max_seq_len_cached), random.getstate()

    before = state()
    with wl.Store(["ram:16MiB"]) as store:
        wt.save_prefix(store, model, IDS, cache)
        assert wt.load_prefix(store, model, IDS)[1] == 39
    wt.load_cache(wt.dump_cache(cache, model, IDS), model)
    assert state() == before


def test_every_ranks_shard_counts(tmp_path):
    script = tmp_path / "rank.py"
    script.write_text(f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent)!r})
import torch, torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from tiny_models import cache_of, make_model, random_ids
import widelane as wl, widelane.transformers as wt

rank, ids, model = int(sys.argv[1]), random_ids(1, 40), make_model("qwen3")
dist.init_process_group("gloo", "file://{tmp_path}/meeting", rank=rank, world_size=2)
mesh = dist.init_device_mesh("cpu", (2,))
for part in (*model.model.layers, model):
    fully_shard(part, mesh=mesh, reshard_after_forward=True)
with wl.Store(["ram:16MiB"]) as store, torch.no_grad():
    wt.save_prefix(store, model, ids, cache_of(model, ids))
    assert wt.load_prefix(store, model, ids, policy="fetch")[1] == 39
    if rank == 1:
        model.model.layers[3].mlp.up_proj.weight.to_local()[0, 0] += 1e-4
    assert wt.load_prefix(store, model, ids, policy="fetch")[1] == 0
dist.destroy_process_group()
""")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    ranks = [subprocess.Popen([sys.executable, script, rank], env=environment) for rank in "01"]
    try:
        assert [rank.wait(200) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_an_attribute_that_changes_between_calls_counts_and_costs_nobody_a_chunk(name):
    model, longer = make_model(name), torch.cat([IDS, IDS], 1)
    saved, attention = Saved(model), model.model.layers[0].self_attn
    usual, attention.scaling = attention.scaling, 0.01
    assert wt.load_prefix(saved.store, model, longer)[1] == 0
    attention.scaling = usual
    assert wt.load_prefix(saved.store, model, longer)[1] == 40
    attention.scaling = 0.01
    cache, reused = wt.load_prefix(saved.store, model, longer)
    assert reused == 0
    out = model.generate(longer, past_key_values=cache, max_new_tokens=2)
    wt.save_prefix(saved.store, model, out, cache)
    attention.scaling = usual
    hit, reused = wt.load_prefix(saved.store, model, torch.cat([out, IDS], 1))
    assert reused == 40
    assert same(hit, saved.cache)
