"""How the planner reads models."""

import dataclasses
import functools
import json
import re
from pathlib import Path

import plan_fields
import plan_sizes
import pytest
import safetensors.torch
import torch
import transformers
from plan_configs import LLAMA_8B, saved
from torch.utils.flop_counter import FlopCounterMode

import widelane as wl
from widelane import plan

ROOT = Path(__file__).resolve().parents[2]
PUBLISHED = ROOT.parent / "shared" / "data" / "model-configs"
NEWER = PUBLISHED.with_name("newer-configs")
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 320,
    "pad_token_id": 0,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
LATENT = {
    "num_key_value_heads": 4,
    "head_dim": None,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 48,
    "first_k_dense_replace": 1,
    "n_group": 2,
    "topk_group": 1,
}
WITHOUT_HEAD_DIM = {"head_dim": None}
FAMILIES = {
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
    "falcon": {"head_dim": None, "num_key_value_heads": None, "intermediate_size": None},
    "gemma": {},
    "gemma2": {"sliding_window": 8},
    "gemma3_text": {"sliding_window": 8, "num_hidden_layers": 7},
    "gpt2": {"head_dim": None, "num_key_value_heads": None, "intermediate_size": None},
    "gpt_neox": {"head_dim": None, "num_key_value_heads": None},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 8},
    "granite": WITHOUT_HEAD_DIM,
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "ministral": {"sliding_window": 8},
    "mistral": {"sliding_window": 8},
    "mixtral": {"num_local_experts": 4},
    "olmo2": WITHOUT_HEAD_DIM,
    "olmo3": {"head_dim": None, "sliding_window": 8},
    "olmoe": {"head_dim": None, "num_experts": 4, "num_experts_per_tok": 2},
    "phi3": WITHOUT_HEAD_DIM,
    "qwen2": {"sliding_window": 8, "use_sliding_window": False},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 80},
    "qwen3": {"sliding_window": 8, "use_sliding_window": True, "max_window_layers": 1},
    "qwen3_5_text": {},
    "qwen3_5_moe_text": EXPERTS | {"shared_expert_intermediate_size": 80},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [1]},
    "qwen3_next": EXPERTS | {"shared_expert_intermediate_size": 80},
    "smollm3": WITHOUT_HEAD_DIM,
    "starcoder2": WITHOUT_HEAD_DIM,
}


@pytest.fixture
def config(tmp_path):
    return functools.partial(saved, tmp_path)


def sizes_of(model, tokens=1, **options):
    return plan.fetch(model, tokens=tokens, link="1GB/s", **options)


@pytest.mark.parametrize("family", FAMILIES)
def test_sizes_are_those_of_the_model_that_transformers_builds(family, tmp_path):
    fields = {name: v for name, v in (SMALL | FAMILIES[family]).items() if v is not None}
    settings = transformers.AutoConfig.for_model(family, **fields)
    model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.float32)
    settings.dtype = torch.float32
    settings.save_pretrained(tmp_path)
    with torch.no_grad():
        cache = model.eval()(torch.arange(1, 21)[None]).past_key_values
    held = 0
    for layer in cache.layers:
        if getattr(layer, "keys", None) is not None and layer.keys.dim() == 4:
            # A window has room for the token that is being computed.
            tokens = layer.keys.shape[2] + (layer.keys.shape[2] < 20)
            held += tokens * (layer.keys[:, :, 0].nbytes + layer.values[:, :, 0].nbytes)
    answer = sizes_of(tmp_path, 20)
    assert answer["parameters"] == sum(weight.numel() for weight in model.parameters())
    assert answer["kv_bytes"] == held


def test_flops_are_those_that_torch_counts(tmp_path):
    settings = transformers.LlamaConfig(**SMALL, attn_implementation="eager")
    settings.save_pretrained(tmp_path)
    with FlopCounterMode(display=False) as counter:
        transformers.LlamaForCausalLM(settings)(torch.arange(100)[None], logits_to_keep=1)
    masked = 4 * (100 * 99 // 2) * 4 * 32 * 4
    # Some versions of transformers compute the rotary angles as a product, which torch counts.
    counts = counter.get_flop_counts()
    rope = sum(sum(counts[name].values()) for name in counts if name.endswith("rotary_emb"))
    assert sizes_of(tmp_path, 100)["prefill_flops"] == counter.get_total_flops() - masked - rope


# Parameters as transformers counts them, and KV bytes of 8,192 tokens.
@pytest.mark.parametrize(
    ("name", "parameters", "kv_bytes"),
    [
        ("Qwen--Qwen3-0.6B", 596_049_920, 8192 * 28 * 8 * 128 * 4),
        ("Qwen--Qwen3-8B", 8_190_735_360, 8192 * 36 * 8 * 128 * 4),
        ("Qwen--Qwen3-32B", 32_762_123_264, 8192 * 64 * 8 * 128 * 4),
        ("Qwen--Qwen3-30B-A3B", 30_532_122_624, 8192 * 48 * 4 * 128 * 4),
        ("Qwen--Qwen3-VL-8B-Instruct", 8_767_123_696, 8192 * 36 * 8 * 128 * 4),
        ("Qwen--Qwen3.5-27B", 27_356_728_560, 8192 * 16 * 4 * 256 * 4),
        ("deepseek-ai--DeepSeek-V3", 671_026_404_352, 8192 * 61 * 576 * 2),
        ("google--gemma-4-26B-A4B", 25_805_933_872, (8192 * 5 * 2 * 512 + 1024 * 25 * 8 * 256) * 4),
        ("meta-llama--Meta-Llama-3.1-8B", 8_030_261_248, 8192 * 32 * 8 * 128 * 4),
        ("meta-llama--Meta-Llama-3.1-70B", 70_553_706_496, 8192 * 80 * 8 * 128 * 4),
        ("mistralai--Mixtral-8x7B-v0.1", 46_702_792_704, 8192 * 32 * 8 * 128 * 4),
        ("nvidia--NVIDIA-Nemotron-3-Nano-30B-A3B-BF16", 31_577_937_344, 8192 * 6 * 2 * 128 * 4),
        ("nvidia--Nemotron-H-56B-Base-8K", 56_324_350_464, 8192 * 10 * 8 * 128 * 4),
        ("openai--gpt-oss-20b", 20_914_757_184, (8192 + 128) * 12 * 8 * 64 * 4),
    ],
)
def test_published_configs(name, parameters, kv_bytes):
    if not PUBLISHED.is_dir():
        pytest.skip("needs the published configs")
    answer = sizes_of(PUBLISHED / f"{name}.json", 8192)
    assert (answer["parameters"], answer["kv_bytes"]) == (parameters, kv_bytes)
    active = answer["inputs"]["active_parameters"]["value"]
    assert 0.6 < answer["prefill_flops"] / (2 * active * 8192) < 2


def test_quantisation_and_the_kv_dtype(config):
    def weights(answer):
        return answer["inputs"]["weight_bytes"]["value"]

    plain = sizes_of(config())
    assert weights(plain) == 2 * plain["parameters"]
    assert weights(sizes_of(config(), weight_bits=4)) == plain["parameters"] / 2
    assert sizes_of(config(), kv_dtype="fp8")["kv_bytes"] == plain["kv_bytes"] / 2
    awq = config(quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128})
    assert weights(sizes_of(awq)) == pytest.approx(5.73e9, rel=0.01)
    with pytest.raises(wl.FormatError, match="quant_method"):
        sizes_of(config(quantization_config={"quant_method": "unheard-of"}))


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": -1}, "num_hidden_layers"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"num_attention_heads": "many"}, "num_attention_heads"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"model_type": "lama"}, "model_type.*llama.*transformers .* has no 'lama'"),
        ({"model_type": "phi", "vocab_size": -3}, "vocab_size"),
        ({"model_type": "phi", "num_hidden_layers": 10**6}, "num_hidden_layers"),
        ({"model_type": "vit"}, "no language model of type 'vit'"),
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, "an encoder"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "never run"),
        ({"num_experts": 8, "auto_map": {"AutoConfig": "own.Config"}}, "num_experts"),
        (
            {"model_type": "new", "text_config": SMALL | {"model_type": "phi", "x_size": 8}},
            "x_size",
        ),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"layer_types": ["novel_attention"] * 32}, "layer_types"),
    ],
)
def test_a_config_that_cannot_be_read_exactly_names_the_field(config, changes, field):
    with pytest.raises(wl.FormatError, match=field):
        sizes_of(config(**changes))


def weights_of(model, **options):
    found = sizes_of(model, **options)["inputs"]["weight_bytes"]
    return found["value"], found["origin"]


# Between them: chunks, indexers, compressed and shared caches, looped layers, every place that a
# state is kept, stacked experts, and a vision tower. tests/sweep/plan_sizes.py tries every type.
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "family",
    [
        "bloom",
        "cpmant",
        "deepseek_v32",
        "deepseek_v4",
        "falcon_h1",
        "gemma3n_text",
        "gemma4_text",
        "granitemoe",
        "hrm_text",
        "lfm2",
        "llama4_text",
        "mamba",
        "nemotron_h",
        "qwen3_next",
        "recurrent_gemma",
        "xlm",
    ],
)
def test_caches_are_those_of_a_real_model(family, tmp_path):
    assert plan_sizes.judge(family, tmp_path) == (plan_sizes.EQUAL, "")


@pytest.mark.parametrize("family", ["deepseek_v3", "gemma4_text", "gpt_oss", "qwen2_moe"])
def test_a_measured_model_costs_what_the_same_model_does_when_it_is_read(family, tmp_path):
    plan_sizes.tiny(family, tmp_path)
    read = sizes_of(tmp_path, 1000)
    measured = sizes_of(tmp_path, 1000, description=plan_sizes.measured_description(tmp_path))
    assert measured["inputs"]["model"]["origin"] == "transformers"
    assert measured["prefill_flops"] == read["prefill_flops"]
    active = [answer["inputs"]["active_parameters"]["value"] for answer in (measured, read)]
    assert active[0] == active[1]


@pytest.mark.parametrize(
    "family", ["deepseek_v3", "gemma3_text", "gpt2", "olmoe", "qwen3", "qwen3_next"]
)
def test_python_takes_as_long_for_a_measured_model_as_for_one_that_is_read(family, tmp_path):
    plan_sizes.tiny(family, tmp_path)
    tokens = []
    for source in ({}, {"description": plan_sizes.measured_description(tmp_path)}):
        rows = plan.split(tmp_path, gpu="4090", tokens=8, output_tokens=8, **source)["options"]
        tokens += [row["decode_seconds"] for row in rows if row["split"] == "layers"][:1]
    assert tokens[0] == pytest.approx(tokens[1])


@pytest.mark.filterwarnings("ignore")
def test_no_field_is_misread(tmp_path):
    assert list(plan_fields.disagreements("qwen3_moe", tmp_path)) == []


def test_the_readers_defaults_are_those_of_transformers():
    source = (ROOT / "src" / "plan" / "family_fields.cpp").read_text()
    table = json.loads(re.search(r'R"\((.*)\)"', source, re.DOTALL)[1])
    assert len(table) > 30
    for family, fields in table.items():
        for field in dataclasses.fields(transformers.CONFIG_MAPPING[family]):
            assert fields.get(field.name, field.default) == field.default, (family, field.name)


def test_defaults_that_a_config_leaves_out_are_named(config):
    text = {"model_type": "gemma3_text", "hidden_size": 2560, "num_hidden_layers": 34}
    answer = sizes_of(config({"model_type": "gemma3", "text_config": text}), 8192)
    assert answer["kv_bytes"] == 4 * 4 * 256 * (5 * 8192 + 29 * 4096)
    assert re.match("config; .*default for head_dim", answer["inputs"]["model"]["origin"])


def test_a_type_that_transformers_lacks_is_read_by_its_class(config):
    answer = sizes_of(config(model_type="own", architectures=["LlamaForCausalLM"]))
    assert answer["parameters"] == sizes_of(config())["parameters"]
    assert answer["inputs"]["model"]["origin"] == "transformers; read as llama"


def test_a_field_that_the_reader_does_not_know_is_measured(config):
    answer = sizes_of(config(attention_chunk_size=512), 8192)
    assert answer["kv_bytes"] == 512 * 32 * 8 * 128 * 4
    assert answer["inputs"]["model"]["origin"] == "transformers"


@pytest.mark.parametrize(
    ("name", "billions", "kv_bytes", "gigabytes"),
    [
        ("MiniMaxAI--MiniMax-M2.5.json", 229, 8192 * 62 * 8 * 128 * 4, 230),
        ("Qwen--Qwen3-32B-FP8-Static-PerTensor.json", 32.8, 8192 * 64 * 8 * 128 * 2, 34.3),
        ("deepseek-ai--DeepSeek-V3.2.json", 672, 8192 * 61 * (576 + 128) * 2, 674),
        ("meta-llama--Llama-4-Scout-17B-16E-Instruct.json", 108, 8192 * 48 * 8 * 128 * 4, 217),
        ("moonshotai--Kimi-K3.json", 2780, 8192 * 24 * 576 * 2, 1560),
        ("nvidia--NVIDIA-Nemotron-3-Super-120B-A12B-FP8.json", 121, 8192 * 8 * 2 * 128 * 4, 241),
        ("nvidia--Qwen3-235B-A22B-NVFP4", 235, 8192 * 94 * 4 * 128 * 2, 134),
        ("nvidia--Qwen3.6-35B-A3B-NVFP4.json", 35.1, 8192 * 10 * 2 * 256 * 4, 21.7),
    ],
)
def test_newer_published_configs(name, billions, kv_bytes, gigabytes):
    if not NEWER.is_dir():
        pytest.skip("needs the published configs")
    answer = sizes_of(NEWER / name, 8192)
    assert answer["kv_bytes"] == kv_bytes
    assert answer["parameters"] == pytest.approx(billions * 1e9, rel=0.01)
    assert answer["inputs"]["weight_bytes"]["value"] == pytest.approx(gigabytes * 1e9, rel=0.01)


def integers(bits, **fields):
    return {"weights": {"num_bits": bits, "type": "int"}} | fields


# The parameters of LLAMA_8B's parts: attention and the MLP in one layer, and the head.
ATTENTION, MLP, HEAD = 4096 * (2 * 4096 + 2 * 1024), 3 * 4096 * 14336, 4096 * 128256
LAYERS = 32 * (ATTENTION + MLP)
FP8 = {"quant_method": "fp8"}
TENSORS = {"quant_method": "compressed-tensors", "config_groups": {"a": integers(8)}}


@pytest.mark.parametrize(
    ("scheme", "saved_bytes"),
    [
        (FP8, LAYERS),
        (FP8 | {"modules_to_not_convert": ["gate", "self_attn"]}, 32 * MLP),
        (FP8 | {"modules_to_not_convert": ["model.layers.1"]}, LAYERS - ATTENTION - MLP),
        (FP8 | {"ignored_layers": ["model.layers.*.mlp.down_proj"]}, LAYERS - 32 * MLP / 3),
        (TENSORS | {"ignore": ["re:.*layers\\.[0-3]\\.mlp"]}, LAYERS - 4 * MLP),
        (TENSORS | {"ignore": ["re:visual|model.layerss?.0.mlp"]}, LAYERS - MLP),
        (TENSORS | {"ignore": ["re:.*layersx?.0.mlp"]}, LAYERS - MLP),
        (TENSORS | {"ignore": ["re:(.*)*(.*)*x", "re:visual.*"]}, LAYERS),
        (
            TENSORS | {"config_groups": {"a": integers(8), "b": integers(4, targets=["re:.*mlp"])}},
            32 * (ATTENTION + 1.5 * MLP),
        ),
        ({"quant_algo": "NVFP4", "exclude_modules": ["*self_attn*"]}, 32 * MLP * 11.5 / 8),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"lm_head": {"quant_algo": "FP8"}},
            },
            HEAD,
        ),
        ({"quant_method": "gptq", "bits": 8, "dynamic": {"-:.*attn.*": {}}}, 32 * MLP),
    ],
)
@pytest.mark.parametrize("changes", [{}, {"attention_chunk_size": 64}], ids=["read", "measured"])
def test_a_quantisation_converts_the_modules_that_it_names(config, scheme, saved_bytes, changes):
    found, _ = weights_of(config(quantization_config=scheme, **changes))
    assert 16_060_522_496 - found == saved_bytes


@pytest.mark.parametrize("pattern", ["re:((.?){99}){99}", "re:(", "x" * 2000])
def test_patterns_that_cannot_be_matched_quickly_are_refused(config, pattern):
    with pytest.raises(wl.FormatError, match=r"ignore.*--weight-bits"):
        sizes_of(config(quantization_config=TENSORS | {"ignore": [pattern]}))


def test_modules_with_a_scheme_of_their_own(config):
    own = {"model.layers.0.mlp": {"bits": 16}, "lm_head": {"bits": 8}}
    scheme = {"quant_method": "auto-round", "bits": 8, "extra_config": own}
    assert 16_060_522_496 - weights_of(config(quantization_config=scheme))[0] == LAYERS - MLP + HEAD
    # MLX has a 16-bit scale and offset for each group, and converts the embeddings too.
    scheme = {"bits": 4, "group_size": 64, "model.layers.0.mlp": False}
    saved = (LAYERS - MLP + 2 * HEAD) * 11.5 / 8
    assert 16_060_522_496 - weights_of(config(quantization=scheme))[0] == saved


def test_experts_with_a_dtype_of_their_own(config):
    fields = LLAMA_8B | {"model_type": "mixtral", "quantization_config": FP8}
    in_fp8, in_fp4 = (weights_of(config(fields, expert_dtype=name))[0] for name in ("fp8", "fp4"))
    assert in_fp8 - in_fp4 == 32 * 8 * MLP * (8 - 4.25) / 8


def test_model_optimizers_own_file(config):
    folder = config()
    scheme = {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}), "utf-16")
    assert weights_of(folder) == (16_060_522_496 - LAYERS, "hf_quant_config.json")
    assert sizes_of(folder)["kv_bytes"] == 32 * 8 * 128 * 2
    scheme["kv_cache_quant_algo"] = "NVFP4"
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    with pytest.raises(wl.FormatError, match=r"kv_cache_quant_algo.*--kv-dtype"):
        sizes_of(folder)
    assert sizes_of(folder, kv_dtype="bf16")["kv_bytes"] == 32 * 8 * 128 * 4


def small_model(family="llama", dtype=torch.bfloat16, **changes):
    settings = transformers.AutoConfig.for_model(family, **SMALL | changes)
    return transformers.AutoModelForCausalLM.from_config(settings, dtype=dtype)


def bytes_of(model):
    return sum(weight.nbytes for weight in model.parameters())


def save(tensors, path):
    safetensors.torch.save_file({name: value.clone() for name, value in tensors.items()}, path)


@pytest.mark.parametrize("family", ["llama", "glm4"])
def test_a_checkpoint_is_counted_once(family, tmp_path):
    model = small_model(family)
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    save(model.state_dict(), tmp_path / "consolidated.safetensors")
    assert weights_of(tmp_path) == (bytes_of(model), "checkpoint")
    (tmp_path / "consolidated.safetensors").unlink()
    (tmp_path / "model.safetensors.index.json").unlink()
    assert weights_of(tmp_path) == (bytes_of(model), "checkpoint")
    min(tmp_path.glob("*.safetensors")).unlink()
    assert weights_of(tmp_path)[1].endswith("is missing")


def test_a_checkpoint_gives_the_bytes_of_a_scheme_that_is_not_known(config):
    model = small_model()
    folder = config(model.config.to_dict(), quantization_config={"quant_method": "unheard-of"})
    packed = {
        name: torch.zeros(len(weight), 7, dtype=torch.uint8) if "proj" in name else weight
        for name, weight in model.state_dict().items()
    }
    save(packed, folder / "model.safetensors")
    assert weights_of(folder) == (sum(each.nbytes for each in packed.values()), "checkpoint")
    assert weights_of(folder, weight_bits=8) == (bytes_of(model) / 2, "given")


def test_a_checkpoint_is_counted_as_it_is_loaded(config):
    model = small_model(dtype=torch.float32, tie_word_embeddings=True)
    fields = model.config.to_dict()
    unused = {"model.layers.4.eh_proj.weight": torch.ones(9, 9), "mtp.fc.weight": torch.ones(9, 9)}
    save(model.state_dict() | unused, config(fields) / "model.safetensors")
    for dtype in (None, "bfloat16"):
        folder = config(fields, dtype=dtype)
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder)
        assert weights_of(folder)[0] == bytes_of(loaded)
        assert f"torch.{sizes_of(folder)['inputs']['kv_dtype']['value']}" == str(loaded.dtype)


def test_weights_that_are_not_there_or_are_damaged(config):
    file = config() / "model.safetensors"
    file.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert weights_of(config()) == (
        16_060_522_496,
        "config; model.safetensors is a Git LFS pointer",
    )
    save({"a": torch.ones(99)}, file)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(wl.FormatError, match=r"model\.safetensors"):
        sizes_of(config())


@pytest.mark.parametrize("family", ["llama", "glm4"])
def test_a_model_or_config_in_python(family, tmp_path):
    model = small_model(family, torch.float32).half()
    model.save_pretrained(tmp_path)
    wanted = sizes_of(tmp_path, 100)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    random = torch.get_rng_state()
    with torch.inference_mode():
        for given in (model, torch.compile(model), model.config):
            answer = sizes_of(given, 100)
            for name in ("kv_bytes", "parameters", "prefill_flops"):
                assert answer[name] == wanted[name]
    assert weights_of(model) == (bytes_of(model), "the loaded model")
    assert plan.batch(model)["phases"] == plan.batch(tmp_path)["phases"]
    assert all(torch.equal(model.state_dict()[name], weight) for name, weight in before.items())
    assert torch.equal(torch.get_rng_state(), random)
    with pytest.raises(wl.Error, match="model must be"):
        sizes_of(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("family", ["mamba", "openai-gpt", "deepseek_v4", "gemma3n_text"])
def test_every_question_is_answered_for_unusual_caches(family, tmp_path):
    plan_sizes.tiny(family, tmp_path)
    description = plan_sizes.measured_description(tmp_path)
    assert plan.batch(tmp_path, description=description)["throughput"] > 0
    assert plan.split(tmp_path, description=description, machine="2x4090")["best"]
    assert plan.offload(tmp_path, description=description)["decision"]
