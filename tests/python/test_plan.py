import json
import math
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
import transformers
from torch.utils.flop_counter import FlopCounterMode

import widelane as wl
from widelane import plan

PUBLISHED = Path(__file__).resolve().parents[3] / "shared" / "data" / "model-configs"
LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
LLAMA_8B = LLAMA_70B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
}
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
    def write(fields=LLAMA_8B, **changes):
        (tmp_path / "config.json").write_text(json.dumps(fields | changes))
        return tmp_path

    return write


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


@pytest.mark.parametrize(("tflops", "gigabytes"), [(2496, 6), (7912, 19)])
def test_mooncakes_worked_example(config, tflops, gigabytes):
    answer = sizes_of(config(LLAMA_70B), 8192, tflops=tflops)
    assert answer["kv_bytes"] == 8192 * 80 * 2 * 8 * 128 * 2
    assert answer["break_even_bytes_per_second"] == pytest.approx(gigabytes * 1e9, rel=0.15)


def test_the_decision_follows_the_link_and_the_codec(config):
    def ask(link, **options):
        return plan.fetch(config(), tokens="8k", gpu="A100", link=link, **options)

    even = ask("1Gbps")["break_even_bytes_per_second"]
    assert ask(even / 100)["decision"] == "recompute"
    assert ask("NVLink 3")["decision"] == "fetch"
    both = ask(even)
    assert both["decision"] == "both"
    assert both["both_seconds"] == pytest.approx(both["recompute_seconds"] / 2, rel=0.1)
    assert both["meeting_token"] == pytest.approx(4096, rel=0.1)
    coded = ask(even / 100, codec="fixed:4")
    assert coded["fetch_seconds"] == pytest.approx(ask(even / 100)["fetch_seconds"] / 3.57, 0.02)
    assert coded["break_even_bytes_per_second"] == even


def test_shared_uplinks_limit_a_fetch(config):
    def seconds(**options):
        return plan.fetch(config(), tokens="128k", machine="hgx-h100", **options)["fetch_seconds"]

    assert seconds(nics=1) == pytest.approx(2 * seconds(nics=2), rel=0.02)
    assert seconds(nics=8) == seconds(nics=16)
    assert seconds(uplinks=2) == pytest.approx(2 * seconds(), rel=0.05)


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


def test_an_mlp_turns_compute_bound_where_arithmetic_says():
    answer = plan.batch("mlp:4096,4096", tflops=65, memory_bandwidth="300GB/s")
    ridge = answer["ridge_flops_per_byte"]
    assert round(ridge) == 217
    assert answer["operators"][0]["compute_bound_batch"] == math.ceil(1 / (1 / ridge - 2 / 4096))
    assert ElementTree.fromstring(answer.svg).tag.endswith("svg")


def test_the_best_batch_keeps_within_memory_and_latency(config):
    def ask(**options):
        return plan.batch(config(), gpu="rtx-4090", tokens="4k", phase="decode", **options)

    full = ask()
    assert full["limited_by"] == "memory"
    assert full["largest_batch"] == (24 * 2**30 - 16_060_522_496) // (4096 * 131072)
    quick = ask(latency="20ms")
    assert quick["limited_by"] == "latency"
    assert quick["seconds"] <= 0.02 < full["seconds"]


def test_a_traced_module_matches_the_built_in_one():
    with torch.device("meta"):
        layers = [
            torch.nn.Linear(512, 2048, False),
            torch.nn.ReLU(),
            torch.nn.Linear(2048, 8, False),
        ]
        resnet = transformers.ResNetForImageClassification(
            transformers.ResNetConfig(num_labels=1000)
        )
    traced = plan.batch(torch.nn.Sequential(*layers).half(), torch.ones(1, 512).half(), gpu="T4")
    assert traced["throughput"] == pytest.approx(
        plan.batch("mlp:512,2048,8", gpu="T4")["throughput"]
    )

    def flops(answer):
        return sum(o["flops"] * o["runs"] for o in answer["operators"]) / answer["best_batch"]

    traced = plan.batch(resnet.eval(), {"pixel_values": torch.ones(1, 3, 224, 224)})
    assert flops(traced) == flops(plan.batch("resnet50")) == pytest.approx(8.18e9, rel=0.01)


def test_tracing_leaves_a_module_alone_and_counts_attention():
    module = torch.nn.TransformerEncoderLayer(64, 4, 128, dropout=0, batch_first=True)
    before = {name: weight.clone() for name, weight in module.state_dict().items()}
    answer = plan.batch(module, torch.ones(3, 50, 64))
    flops = sum(o["flops"] * o["runs"] for o in answer["operators"]) / answer["best_batch"]
    assert flops == 2 * 50 * 64 * (4 * 64 + 2 * 128 + 2 * 50)
    assert all(torch.equal(module.state_dict()[name], weight) for name, weight in before.items())


def test_offloading_pays_on_cheap_memory_and_a_fast_link(config):
    def ask(**options):
        options = {"price": 4, "worker_price": 1.5, "link": "400Gbps"} | options
        return plan.offload(config(LLAMA_70B), tokens="8k", gpu="H100", worker="H20", **options)

    answer = ask()
    assert answer["decision"] == "offload"
    design = answer["offload"]
    assert design["link_bytes_per_step"] == (2 + 2 / 8) * 2 * 8192 * design["batch"] * 80
    hourly = 4 * design["gpus"] + 1.5 * design["workers"]
    cost = hourly / 3600 / design["tokens_per_second"] * 1e6
    assert design["cost_per_million_tokens"] == pytest.approx(cost)
    assert ask(link="1Gbps")["decision"] == ask(worker_price=40)["decision"] == "no offload"


def test_tensor_parallelism_loses_prefill_on_a_narrow_link(config):
    def prefills(**options):
        answer = plan.split(config(), tokens="8k", **options)
        assert answer["best"]["codec"] in ("raw", "lossless")
        return {(o["split"], o["codec"]): o["prefill_seconds"] for o in answer["options"]}

    narrow = prefills(machine="2x4090", link="PCIe 3 x4")
    assert narrow["tensor parallel", "raw"] > 1.5 * narrow["layers", "raw"]
    assert narrow["tensor parallel", "fixed:4"] < 0.6 * narrow["tensor parallel", "raw"]
    wide = prefills(gpu="A100")
    assert wide["tensor parallel", "raw"] < 0.6 * wide["layers", "raw"]


def test_every_input_says_where_it_is_from(config):
    answer = plan.fetch(config(), tokens=100, gpu="RTX 5090", link="100Gbps", tflops=100)
    origins = {name: given["origin"] for name, given in answer["inputs"].items()}
    assert (origins["flops_per_second"], origins["memory_bandwidth"]) == ("given", "datasheet")
    assert "modelled" in str(answer)


@pytest.mark.parametrize(
    ("changes", "field"),
    [
        ({"hidden_size": None}, "hidden_size"),
        ({"num_hidden_layers": -1}, "num_hidden_layers"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"num_attention_heads": "many"}, "num_attention_heads"),
        ({"num_key_value_heads": 0}, "num_key_value_heads"),
        ({"model_type": "lama"}, "model_type.*llama"),
        ({"layer_types": ["full_attention"]}, "layer_types"),
        ({"layer_types": ["novel_attention"] * 32}, "layer_types"),
    ],
)
def test_a_config_that_cannot_be_read_exactly_names_the_field(config, changes, field):
    with pytest.raises(wl.FormatError, match=field):
        sizes_of(config(**changes))


def test_the_tuner_starts_from_the_roofline():
    options = {"gpu": "T4", "latency": "5ms"}
    tuner = plan.BatchTuner.from_roofline("mlp", **options)
    best = plan.batch("mlp", **options)["best_batch"]
    assert best >= tuner.batch > 0.8 * best > 100
    for _ in range(60):
        tuner.observe(tuner.batch, 0.002 + 1e-4 * tuner.batch)
    assert tuner.is_settled
    assert 26 <= tuner.batch <= 30
    tuner.out_of_memory(tuner.batch)
    assert tuner.batch <= 15
    with pytest.raises(wl.Error, match="latency"):
        plan.BatchTuner(latency=0)
