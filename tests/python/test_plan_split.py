"""`plan split` offers only what can run, and its times follow the hardware."""

import ast
import itertools
import json
import random
import re

import pytest
import torch
import transformers
from plan_configs import LLAMA_8B, LLAMA_70B, MIXTRAL, saved

import widelane as wl
from widelane import plan
from widelane._arguments import parse_codec, parse_size
from widelane.torch._split import stages_of, weight_bytes
from widelane.torch._weights.inventory import choose_forms, components_of, entries_of
from widelane.torch._weights.working_memory import divide_budget

GIB = 1 << 30
KV_BYTES_A_TOKEN = 131072
TIMES = ("prefill_seconds", "decode_seconds", "request_seconds")


@pytest.fixture
def rows(tmp_path):
    def ask(fields=LLAMA_8B, **options):
        answer = plan.split(saved(tmp_path, fields), **options)
        return {(row["split"], row["codec"]): row for row in answer["options"]}

    return ask


def ways(rows):
    return {split for split, _ in rows}


def on_meta(fields):
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**fields)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def test_a_way_has_rows_only_if_it_fits(rows):
    everything = {"one card", "streamed weights", "layers", "tensor parallel"}
    assert ways(rows(gpu="4090")) == everything
    assert ways(rows(gpu="4090", gpus=1)) == {"one card", "streamed weights"}
    assert ways(rows(gpu="3060")) == everything - {"one card"}
    assert ways(rows(LLAMA_70B, gpu="4090")) == {"streamed weights"}
    deeper = LLAMA_8B | {"num_hidden_layers": 60}
    assert ways(rows(deeper, gpu="4090+3060")) == {"streamed weights", "layers"}
    for row in rows(gpu="3060", tokens="8k").values():
        assert GIB < row["memory_bytes"] <= 0.92 * 12 * GIB + 1


def test_a_way_has_rows_only_if_it_takes_the_quantisation(rows):
    def with_scheme(**scheme):
        return ways(rows(LLAMA_8B | {"quantization_config": scheme}))

    served = {"one card", "tensor parallel"}
    assert with_scheme(quant_method="modelopt", quant_algo="FP8") == served
    assert with_scheme(quant_method="bitsandbytes", load_in_4bit=True) == served | {"layers"}


def test_what_fits_in_no_way_is_an_error_with_each_reason(rows):
    with pytest.raises(wl.Error, match=r"(?s)one card.*of the host's 16 GiB.*layers.*tensor"):
        rows(LLAMA_70B, gpu="3060", host_memory="16GiB")


def test_a_lossy_codec_is_recommended_only_if_it_is_named(tmp_path):
    options = {"gpu": "4090", "gpus": 1, "host_memory": "64GiB"}
    answer = plan.split(saved(tmp_path, LLAMA_70B), **options)
    assert answer["best"] is None
    assert "Only a lossy codec" in str(answer)
    assert plan.split(tmp_path, codec="fixed:6", **options)["best"]["codec"] == "fixed:6"


@pytest.mark.parametrize(
    ("heads", "kv_heads", "cards", "used"),
    [(64, 8, 3, 2), (64, 8, 7, 4), (48, 8, 6, 4), (48, 2, 6, 6), (28, 4, 8, 4), (9, 3, 2, None)],
)
def test_tensor_parallelism_divides_the_heads(rows, heads, kv_heads, cards, used):
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": 128}
    found = rows(LLAMA_8B | sizes | {"intermediate_size": 13440}, gpu="H100", gpus=cards)
    row = found.get(("tensor parallel", "raw"))
    assert (row and row["gpus"]) == used
    assert not row or row["call"].endswith(f"-tp {used}")


def test_tensor_parallelism_does_not_cut_through_a_group_of_scales(rows):
    fields = LLAMA_8B | {"intermediate_size": 1536}
    awq = {"quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128}}
    assert rows(fields, gpus=8)["tensor parallel", "raw"]["gpus"] == 8
    assert rows(fields | awq, gpus=8)["tensor parallel", "raw"]["gpus"] == 4


def test_each_card_holds_a_whole_kv_head(rows):
    def cache_of_a_card(cards):
        options = {"gpu": "H100", "gpus": cards, "tokens": 8192}
        few, many = (
            rows(LLAMA_8B | {"num_key_value_heads": 2}, output_tokens=n, **options)
            for n in (1, 1001)
        )
        key = ("tensor parallel", "raw")
        return many[key]["memory_bytes"] - few[key]["memory_bytes"]

    assert cache_of_a_card(2) == cache_of_a_card(8) == 1000 * KV_BYTES_A_TOKEN / 8


def test_tensor_parallelism_loses_prefill_on_a_narrow_link(rows):
    def prefills(**options):
        return {key: row["prefill_seconds"] for key, row in rows(tokens="8k", **options).items()}

    narrow = prefills(machine="2x4090", link="PCIe 3 x4")
    assert narrow["tensor parallel", "raw"] > 1.5 * narrow["layers", "raw"]
    assert narrow["tensor parallel", "fixed:4"] < 0.6 * narrow["tensor parallel", "raw"]
    wide = prefills(gpu="A100")
    assert wide["tensor parallel", "raw"] < 0.6 * wide["layers", "raw"]


def test_a_streamed_token_waits_for_all_but_the_embeddings(rows):
    found = rows(LLAMA_70B, gpu="4090", gpus=1, link="10GB/s")
    for codec, ratio in (("raw", 1), ("lossless", 1.495)):
        row = found["streamed weights", codec]
        crossing = row["host_bytes"] - 2 * 128256 * 8192 / ratio
        assert row["decode_seconds"] == pytest.approx(crossing / 8.7e9, rel=0.001)
        assert 17 * GIB < 2 * 70.55e9 / ratio - row["host_bytes"] < 20 * GIB


def test_a_streamed_token_reads_only_its_experts(rows):
    row = rows(MIXTRAL, gpu="4090", gpus=1, link="1GB/s")["streamed weights", "raw"]
    assert row["decode_seconds"] == pytest.approx(row["prefill_seconds"] * 2 / 8, rel=0.02)


def test_python_sets_the_pace_of_a_small_model(rows, tmp_path):
    card = {
        "name": "card",
        "flops_per_second": 1e15,
        "bytes_per_second": 1e13,
        "memory_bytes": 1e11,
    }
    machine = {"widelane_machine": 1, "cpu": card, "gpu": card | {"multiprocessors": 1000}}
    machine |= {"gpus": 2, "to_gpu": {"bytes_per_second": 1e12}}

    def token(way, fields=LLAMA_8B, **host):
        (path := tmp_path / "machine.json").write_text(json.dumps(machine | host))
        return rows(fields, machine=path)[way, "raw"]["decode_seconds"]

    for way in ("streamed weights", "layers"):
        assert token(way) == pytest.approx(32 * 700e-6, rel=0.01)
        assert token(way, python_layer_seconds=2e-3) == pytest.approx(32 * 2e-3, rel=0.01)
        assert token(way, LLAMA_8B | {"model_type": "qwen3"}) > 1.3 * token(way)
        assert token(way, MIXTRAL | {"intermediate_size": 1024}) > 2 * token(way)
    assert token("one card", python_layer_seconds=2e-3) == token("one card")
    with pytest.raises(wl.Error, match="python_layer_seconds"):
        token("layers", python_layer_seconds=0)


@pytest.mark.parametrize("fields", [LLAMA_8B, MIXTRAL])
@pytest.mark.parametrize("inner", [2048, 4096])
def test_an_up_projection_as_wide_as_the_hidden_state_is_nothing_special(rows, fields, inner):
    # The gate and the up-projection have 4,096 outputs together: in the model, or on each card.
    below, equal, above = (
        rows(
            fields | {"intermediate_size": inner + step}, gpu="5090", tokens="8k", link="PCIe 4 x8"
        )
        for step in (-16, 0, 16)
    )
    assert ways(equal) >= {"layers", "tensor parallel"}
    for key, row in equal.items():
        between = (below[key]["prefill_seconds"] + above[key]["prefill_seconds"]) / 2
        assert row["prefill_seconds"] == pytest.approx(between, rel=0.002), key


def test_a_preset_is_no_slower_than_a_narrower_link(rows):
    narrow, own = rows(machine="2x4090", link="PCIe 3 x1"), rows(machine="2x4090")
    assert own == rows(machine="2x4090", link="PCIe 4 x8")
    assert all(own[key][name] <= narrow[key][name] for key in own for name in TIMES)


@pytest.mark.parametrize("cards", ["2x3060", "4070+4080", "4080+3060+3060"])
def test_attach_places_the_layers_as_planned(rows, cards):
    row = rows(gpu=cards, tokens=1, output_tokens=32767)["layers", "raw"]
    shares = ast.literal_eval(re.search(r"shares=(\[.*\])", row["call"])[1])
    model = on_meta(LLAMA_8B)
    needs = [
        sum(map(weight_bytes, stage.values())) + len(stage) * 1024 * KV_BYTES_A_TOKEN
        for stage in stages_of(model, shares)
    ]
    needs[0] += weight_bytes(model) - weight_bytes(model.model.layers)
    assert row["card_memory_bytes"] == pytest.approx(needs, rel=0.001)


def division_of(row, fields):
    """How offload_weights divides the budget in a row's call, and the raw bytes that it codes."""
    asked = parse_size("", re.search(r'model, "(\w+)"', row["call"])[1])
    components, codec = components_of(on_meta(fields)), parse_codec(row["codec"], -1)
    choose_forms(components, entries := entries_of(components))
    budget, uncoded = divide_budget(asked, entries, codec, torch.device("cuda", 0))
    return budget, sum(e.tensor.nbytes for e in entries if e.form and e not in uncoded)


@pytest.mark.parametrize("fields", [LLAMA_8B, MIXTRAL, LLAMA_8B | {"vocab_size": 1000}])
@pytest.mark.parametrize("codec", ["raw", "lossless", "fixed:8"])
def test_offload_weights_accepts_the_smallest_budget_that_is_planned(rows, fields, codec):
    for mebibytes in range(256, 8192, 16):
        try:
            found = rows(fields, memory=mebibytes << 20, gpus=1, tokens=16, codec=codec)
        except wl.Error:
            continue
        break
    budget, _ = division_of(found["streamed weights", codec], fields)
    assert budget.ring_bytes <= budget.room < budget.total / 2 + budget.ring_bytes


@pytest.mark.parametrize("vocabulary", [16000, 32000, 128256, 256000])
@pytest.mark.parametrize("codec", ["raw", "lossless"])
def test_the_plan_streams_what_offload_weights_has_no_room_for(rows, vocabulary, codec):
    """The planner has its own model of a budget's parts, and of when a head stays raw."""
    fields = LLAMA_8B | {"vocab_size": vocabulary}
    row = rows(fields, memory=8 * GIB, gpus=1, tokens=16, codec=codec)["streamed weights", codec]
    budget, coded = division_of(row, fields)
    ratio = 1 if codec == "raw" else 1.495
    streamed = coded / ratio - budget.room + budget.ring_bytes
    # It allows for a segment of staging, which only a weight of several frames needs.
    assert streamed <= row["host_bytes"] < streamed + (140 << 20)


def random_question(seed):
    draw = random.Random(seed)
    fields = draw.choice([LLAMA_8B, MIXTRAL, LLAMA_70B, LLAMA_8B | {"num_hidden_layers": 4}])
    return fields, {
        "gpu": draw.choice(
            ["3090", "4090", "5090", "RTX PRO 6000", "A100", "H100", "T4", "5090+4080"]
        ),
        "gpus": draw.choice([1, 2, 2, 3, 4, 8]),
        "tokens": draw.choice([1, 30, 256, 1024, 8192]),
        "output_tokens": draw.choice([1, 256]),
        "batch": draw.choice([1, 1, 3]),
    }


SPEEDS = {
    "link": ["1Gbps", "10Gbps", "5GB/s", "20GB/s", "40GB/s", "400GB/s"],
    "lanes": [1, 2, 4, 8, 16],
    "link_latency": ["5ms", "100us", "12us", "10us", "1us"],
    "tflops": [5, 20, 21, 70, 200, 990, 5000],
    "memory_bandwidth": [50e9, 300e9, 310e9, 1e12, 3e12, 4e12, 20e12],
}


NAMED_LINKS = [
    "1Gbps",
    "PCIe 3 x1",
    "PCIe 3 x2",
    "PCIe 4 x2",
    "PCIe 4 x8",
    "PCIe 4 x16",
    "PCIe 5 x16",
    "NVLink 3",
    "NVLink 5",
]


@pytest.mark.parametrize(("option", "values"), [*SPEEDS.items(), ("link", NAMED_LINKS)])
def test_a_slower_link_or_card_never_gives_a_faster_split(tmp_path, option, values):
    for seed in range(60):
        fields, options = random_question(seed)
        saved(tmp_path, fields)
        answers = [plan.split(tmp_path, **options, **{option: value}) for value in values]
        for slow, fast in itertools.pairwise(answers):
            pairs = zip(
                [slow["best"], *slow["options"]], [fast["best"], *fast["options"]], strict=True
            )
            for before, after in pairs:
                # With other cards or another way, only the whole request has to be quicker.
                is_same = all(
                    before[key] == after[key]
                    for key in ("split", "codec", "card_memory_bytes", "cards")
                )
                for name in TIMES if is_same else TIMES[-1:]:
                    assert before[name] >= after[name] * (1 - 1e-12), (seed, before, after)


@pytest.mark.parametrize("option", SPEEDS)
def test_nor_a_faster_fetch_or_offload(tmp_path, option):
    for seed in range(20):
        _, options = random_question(seed)
        shared = {
            "gpu": options["gpu"],
            "tokens": options["tokens"],
            "weight_bits": 4,
            "link": "host",
        }
        found = []
        for value in SPEEDS[option]:
            fetched = plan.fetch(saved(tmp_path), **shared | {option: value})
            designs = plan.offload(
                tmp_path, gpus=2 if "+" in shared["gpu"] else 1, **shared | {option: value}
            )
            found.append(
                [fetched[f"{way}_seconds"] for way in ("fetch", "recompute", "both")]
                + [1 / designs[way]["tokens_per_second"] for way in ("no_offload", "offload")]
            )
        for slow, fast in itertools.pairwise(found):
            assert all(a >= b * (1 - 1e-12) for a, b in zip(slow, fast, strict=True)), (
                seed,
                slow,
                fast,
            )
