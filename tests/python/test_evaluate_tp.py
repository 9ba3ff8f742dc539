"""What evaluate computes for the sums of tensor parallelism, on small random models."""

import copy
import threading

import pytest
import torch
import transformers as tf
from tiny_models import SIZES, Letters, make_model, profile_of, random_ids

import widelane as wl
import widelane.transformers as wt
from widelane.transformers._all_reduce import ThreadRanks, baseline_all_reduce
from widelane.transformers._baselines import SUM_BASELINES
from widelane.transformers._row_parallel import row_parallel_layers

WINDOW = {"windows": 1, "prefix": 250, "tail": 6}


def fixed_4(piece):
    frame = wl.encode(piece, "fixed:4")
    return wl.decode(frame), frame.nbytes


def random_terms(ranks, rows, width):
    generator = torch.Generator().manual_seed(0)
    return list(torch.randn(ranks, rows, width, generator=generator).bfloat16())


def communicator_sum(terms, codec):
    ranks = ThreadRanks(len(terms))
    try:
        return ranks.all_reduce(terms, codec)
    finally:
        ranks.close()


@torch.no_grad()
def predictions_on_two_ranks(model, ids, code):
    model = copy.deepcopy(model)
    for layer in model.model.layers:
        for linear in (layer.self_attn.o_proj, layer.mlp.down_proj):

            def forward(x, linear=linear):
                halves = zip(x[0].chunk(2, 1), linear.weight.chunk(2, 1), strict=True)
                first, second = (code((a @ w.T).bfloat16()) for a, w in halves)
                return (first + second).float()[None] + linear.bias

            linear.forward = forward
    return torch.distributions.Categorical(logits=model(ids).logits[0])


def test_its_figures_are_those_of_a_model_split_by_hand():
    model, ids = make_model("llama-3.1", attention_bias=True, mlp_bias=True), random_ids(1, 256)
    for layer in row_parallel_layers(model):
        torch.nn.init.normal_(layer.bias, std=0.05)
    raw, fp8, int8, found = wt.evaluate(model, ids, ["fixed:4"], tp=2, **WINDOW)
    p = predictions_on_two_ranks(model, ids, lambda term: term)
    q = predictions_on_two_ranks(model, ids, lambda term: fixed_4(term)[0])
    kl = torch.distributions.kl_divergence(p, q).mean().item()
    assert found.kl == pytest.approx(kl, rel=0.02)
    assert found.top1 == pytest.approx((p.mode == q.mode).float().mean().item(), abs=0.02)
    assert found.bits == 8 * fixed_4(random_terms(1, 256, 64)[0])[1] / (256 * 64)
    assert (raw.bits, fp8.bits, int8.bits) == (16, 8.25, 8.5)


@pytest.mark.parametrize(
    ("name", "ranks", "dtype"),
    [
        ("qwen3", 2, torch.float16),
        ("gemma3", 3, torch.float32),
        ("partial-rope", 4, torch.bfloat16),
        ("mla", 8, torch.float32),
    ],
)
def test_exact_codecs_do_no_damage_and_coarser_ones_more(name, ranks, dtype, device):
    model, codecs = make_model(name).to(device, dtype), ["INT8-block32", "lossless", "fixed:3"]
    results = wt.evaluate(model, random_ids(500), codecs, tp=ranks, **WINDOW)
    names = ["raw", "fp8-block64", "int8-block32", "lossless", "fixed:3"]
    assert [r.codec for r in results] == names
    raw, fp8, int8, lossless, coarse = (r.kl for r in results)
    assert 0 == raw == lossless < int8 < fp8 < coarse
    assert 9 < results[3].bits < 16


@pytest.mark.parametrize(("ranks", "rows"), [(2, 300), (3, 301), (4, 515), (8, 1000)])
def test_the_baselines_algorithm_and_its_count_are_the_communicators(ranks, rows):
    terms = random_terms(ranks, rows, 128)
    real, simulated = communicator_sum(terms, "fixed:4"), baseline_all_reduce(terms, fixed_4)
    assert torch.equal(real.total, simulated.total)
    assert real.nbytes == simulated.nbytes
    assert real.values == simulated.values == ranks * rows * 128


@pytest.mark.parametrize("ranks", [2, 4])
def test_every_piece_of_a_large_sum_has_its_header_counted(ranks):
    pieces = 8  # Of 1 MiB each.
    terms = random_terms(ranks, pieces * 256, 2048)
    found = communicator_sum(terms, "fixed:4")
    assert found.nbytes == ranks * pieces * wl.max_frame_bytes(terms[0][:256], "fixed:4")


def test_there_may_be_fewer_tokens_than_ranks():
    sizes = {"windows": 1, "prefix": 1, "tail": 2}
    raw, fp8, _, fine = wt.evaluate(make_model("qwen3"), random_ids(9), ["fixed:8"], tp=8, **sizes)
    assert (raw.bits, fp8.bits) == (16, 8.25)
    assert 0 < fine.kl < 0.01


@pytest.mark.parametrize(
    ("name", "size", "block", "expected"),
    [
        ("int8-block32", 32, [127, -3.4, 0.6], [127, -3, 1]),
        ("fp8-block64", 64, [448, -17.5, 1.1], [448, -18, 1.125]),
    ],
)
def test_a_baseline_scales_each_block_by_itself(name, size, block, expected):
    tensor, wanted = torch.zeros(2, 3, size)
    scales = torch.tensor([[1], [2**-10], [0]])
    tensor[:, :3], wanted[:, :3] = torch.tensor(block) * scales, torch.tensor(expected) * scales
    restored, nbytes = SUM_BASELINES[name](tensor)
    assert torch.equal(restored, wanted)
    assert nbytes == 3 * (size + 2)


def test_facts_are_asked_for_through_lossy_sums():
    results = wt.evaluate(make_model("qwen3"), "abc " * 200, [], Letters(), tp=2, facts=2, **WINDOW)
    assert [r.recall for r in results] == [0, 0, 0]


def test_compiling_or_offloading_the_model_changes_no_figure():
    accelerate = pytest.importorskip("accelerate")
    model = make_model("llama-3.1")

    def figures(model):
        return wt.evaluate(model, random_ids(256), ["fixed:4"], tp=2, **WINDOW)

    plain = figures(model)
    assert figures(torch.compile(model, backend="eager")) == plain
    assert figures(accelerate.cpu_offload(model, torch.device("cpu"))) == plain


@torch.no_grad()
@pytest.mark.parametrize("failure", [None, RuntimeError, KeyboardInterrupt])
def test_the_model_is_left_as_it_was_and_no_thread_remains(failure):
    model, ids = make_model("llama-3.1").train(), random_ids(1, 256)
    before = model(ids).logits
    if failure is None:
        wt.evaluate(model, ids, ["fixed:4"], tp=4, **WINDOW)
    else:

        def fail(*_):
            raise failure("halfway")

        with (
            model.model.layers[2].mlp.down_proj.register_forward_hook(fail),
            pytest.raises((wl.Error, KeyboardInterrupt), match="halfway"),
        ):
            wt.evaluate(model, ids, ["fixed:4"], tp=4, **WINDOW)
    assert torch.equal(model(ids).logits, before)
    assert all(module.training for module in model.modules())
    assert not [t for t in threading.enumerate() if t.name.startswith("widelane-rank")]


def test_a_model_whose_sums_are_not_known_is_refused():
    experts = {"num_experts_per_tok": 2}
    mixtral = tf.MixtralConfig(**SIZES, **experts, num_local_experts=2)
    # This family's plan says nothing of its experts.
    qwen = tf.Qwen2MoeConfig(**SIZES, **experts, num_experts=2, moe_intermediate_size=16)
    unknown, wrapped = make_model("qwen3"), make_model("qwen3")
    unknown.tp_plan["model.layers.*.mlp"] = "all_reduce"
    mlp = wrapped.model.layers[1].mlp
    mlp.down_proj = torch.nn.Sequential(mlp.down_proj)
    for model, message in [
        (make_model("gpt2"), "no tensor-parallel plan"),
        (tf.MixtralForCausalLM(mixtral), r"has experts \(model.layers.0.mlp.experts\)"),
        (tf.Qwen2MoeForCausalLM(qwen), "has experts"),
        (unknown, "model.layers.0.mlp the style 'all_reduce'"),
        (wrapped, r"layers.1.mlp.down_proj \(Sequential\) is not a plain"),
    ]:
        with pytest.raises(wl.Error, match=message):
            wt.evaluate(model, random_ids(256), [], tp=2, **WINDOW)


def test_wrong_arguments_are_named():
    for codecs, keywords, message in [
        ([], {"tp": 1}, "tp must be from 2 to 8"),
        ([], {"tp": 9}, "tp must be from 2 to 8"),
        ([], {"tp": 2, "split": 0}, "tp and split"),
        ([], {"tp": 2, "profile": profile_of("qwen3")}, "cannot be used with tp"),
        (["calibrated:1"], {"tp": 2}, "calibrated:1 cannot carry"),
        (["video:22"], {"tp": 2}, "video:22 cannot carry"),
    ]:
        with pytest.raises(wl.Error, match=message):
            wt.evaluate(make_model("qwen3"), random_ids(256), codecs, **WINDOW | keywords)
