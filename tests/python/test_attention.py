import copy
import functools
import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import transformers as tf
from tiny_models import cache_of, make_model, random_ids
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import widelane as wl
import widelane.transformers as wt
from widelane._arguments import parse_codec, parse_device
from widelane.attention._worker import Call, Edit, LocalWorker

WIDE = {"head_dim": 64}


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("channels", [64, 128, 256])
def test_the_error_is_within_twice_torchs(dtype, channels, device):
    torch.manual_seed(0)
    tokens, queries = (
        torch.randn(2, 2, 3000, channels).to(dtype),
        torch.randn(1, 2, 4, channels).mul(2).to(dtype),
    )
    call = Call([(Edit.APPEND, 0, 3000)], tokens, [(0, 0)], queries, channels**-0.5)
    ours, _ = LocalWorker(parse_codec("raw", -1), None, parse_device(device)).answer(call)
    attend = torch.nn.functional.scaled_dot_product_attention
    exact = attend(queries.double(), *tokens[:, None].double())
    assert (ours - exact).norm() <= 2 * (
        attend(queries.to(device), *tokens[:, None].to(device)).cpu() - exact
    ).norm()


def generated(model, ids, **options):
    torch.manual_seed(0)
    out = model.generate(
        ids, max_new_tokens=12, output_logits=True, return_dict_in_generate=True, **options
    )
    return out.sequences, torch.stack(out.logits)


def assert_same(found, wanted):
    assert torch.equal(found[0], wanted[0])
    assert torch.allclose(found[1], wanted[1], atol=2e-4)


@pytest.mark.parametrize(
    "name", ["llama-3.1", "qwen3", "gemma3", "mistral", "gpt2", "partial-rope"]
)
@pytest.mark.parametrize(
    "options",
    [
        {"workers": ["cpu"]},
        {"workers": ["cpu"] * 2, "share": "requests"},
        {"workers": ["cpu"] * 2, "overlap": True, "local_tokens": 16},
        {"workers": ["cpu"] * 2, "overlap": True},
        {"workers": ["cpu"] * 3, "local_tokens": 5},
        {"workers": ["cpu"] * 3, "share": "heads", "local_tokens": 1},
    ],
    ids=str,
)
def test_a_padded_batch_generates_as_before(name, options, device):
    model, ids = make_model(name).to(device), random_ids(3, 60).to(device)
    mask = (torch.arange(60) >= torch.tensor([[0], [57], [20]])).long().to(device)
    wanted = generated(model, ids, attention_mask=mask)
    with wt.offload_attention(model, **options) as offloaded:
        assert_same(generated(model, ids, attention_mask=mask), wanted)
        assert offloaded.link_bytes > 0
    assert torch.equal(generated(model, ids, attention_mask=mask)[1], wanted[1])


@pytest.mark.parametrize("name", ["llama-3.1", "gemma3"])
@pytest.mark.parametrize(
    "how",
    [
        {"num_beams": 3},
        {"do_sample": True, "num_return_sequences": 2},
        {"prompt_lookup_num_tokens": 5},
        {"prefill_chunk_size": 17},
        {"assistant_model": "another"},
    ],
    ids=str,
)
def test_ways_to_generate(name, how, device):
    model, ids = make_model(name), random_ids(1, 20).repeat(1, 3)
    if "assistant_model" in how:
        how = {"assistant_model": make_model("llama-3.1", seed=5)}
    wanted = generated(model, ids, **how)
    with wt.offload_attention(model, ["cpu", device], local_tokens=2, overlap=True):
        assert_same(generated(model, ids, **how), wanted)


@pytest.mark.parametrize("name", ["llama-3.1", "gemma3"])
def test_a_cache_from_before_is_taken_over_copied_and_continued(name, device):
    model, ids = make_model(name), random_ids(1, 1300)
    wanted, cache = model(ids).logits, cache_of(model, ids[:, :600])
    with wt.offload_attention(model, [device]):
        for first, last in ((600, 1100), (1100, 1101), (1101, 1300)):
            for own in (copy.deepcopy(cache), cache):
                found = model(ids[:, first:last], past_key_values=own).logits
                assert torch.allclose(found, wanted[:, first:last], atol=1e-3)
    with pytest.raises(wl.Error, match="detached"):
        cache.layers[0].pool.drain()


def test_an_offloaded_cache_is_refused_and_keeps_its_tokens():
    model, ids = make_model("llama-3.1"), random_ids(1, 40)
    cache = wt.OffloadedCache(model)
    model(ids[:, :30], past_key_values=cache)
    with wt.offload_attention(model), pytest.raises(wl.Error, match="OffloadedCache"):
        model(ids[:, 30:], past_key_values=cache)
    assert cache.get_seq_length() == 30


def test_fixed_pages_are_small_and_marked(device):
    model, ids = make_model("llama-3.1", **WIDE), random_ids(1, 2100)
    wanted = model(ids).logits[:, -1]
    with wt.offload_attention(model, [device], "fixed:6") as offloaded:
        cache = cache_of(model, ids[:, :-1])
        found = model(ids[:, -1:], past_key_values=cache).logits[:, -1]
        assert 0 < (found - wanted).norm() < 0.1 * wanted.norm()
        page = 4 * 2 * 2 * 512 * 64 * 4
        assert offloaded.held_bytes[0] < (1 + 4 * 0.22) * page
        assert cache.widelane_lossy == ("fixed:6",)
        with pytest.raises(wl.Error, match="AttendedLayer"):
            wt.dump_cache(cache, model)


def test_a_full_worker_refuses_one_request_and_finished_ones_free_their_pages(device):
    model, ids, page = make_model("llama-3.1", **WIDE), random_ids(1, 2000), 2 * 2 * 512 * 64 * 4
    wanted = model(ids[:, :101]).logits[:, -1]
    with wt.offload_attention(model, [device], capacity=10 * page) as offloaded:
        kept = cache_of(model, ids[:, :100])
        refused = tf.DynamicCache()
        with pytest.raises(wl.Error, match=f"worker {device}: it is full"):
            model(ids, past_key_values=refused)
        with pytest.raises(wl.Error, match="emptied by a failure"):
            model(ids[:, :1], past_key_values=refused)
        gc.collect()
        assert offloaded.held_bytes == [4 * page]
        assert torch.allclose(
            model(ids[:, 100:101], past_key_values=kept).logits[:, -1], wanted, atol=1e-4
        )
        del kept
        model.generate(ids[:, :50], max_new_tokens=3)
        assert offloaded.held_bytes == [0]


def test_what_workers_do_not_compute_is_refused_when_attaching():
    sinks = tf.GptOssConfig(
        vocab_size=50,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=2,
        num_local_experts=4,
        pad_token_id=0,
    )
    for model, options, cause in [
        (make_model("gemma2"), {}, "soft caps"),
        (tf.AutoModelForCausalLM.from_config(sinks), {}, "sinks"),
        (make_model("mla"), {}, "MLA"),
        (make_model("gated-delta"), {}, "linear_attention"),
        (make_model("llama-3.1", is_causal=False), {}, "later tokens"),
        (make_model("llama-3.1", is_causal=False, attn_implementation="eager"), {}, "later tokens"),
        (make_model("gemma3", use_bidirectional_attention=True), {}, "later tokens"),
        (tf.BloomForCausalLM(tf.BloomConfig(vocab_size=50)), {}, "attention interface"),
        (make_model("qwen3"), {"codec": "fixed:4"}, "multiple of 64, not 32"),
        (make_model("qwen3"), {"codec": "lossless"}, "raw or fixed"),
        (make_model("qwen3"), {"workers": ["tpu"]}, "'tpu'"),
        (make_model("qwen3"), {"workers": ["cuda:99"]}, "cuda:99"),
        (make_model("qwen3"), {"workers": ["rank:1"]}, "no process group"),
    ]:
        with pytest.raises(wl.Error, match=cause):
            wt.offload_attention(model, **options)
        assert model.generate(random_ids(1, 4) % 50, max_new_tokens=1).shape == (1, 5)


def test_the_models_own_attention_is_the_judge():
    def sharper(module, query, *args, **kwargs):
        return sdpa_attention_forward(module, 3 * query, *args, **kwargs)

    tf.AttentionInterface.register("sharper", sharper)
    tf.AttentionMaskInterface.register("sharper", tf.masking_utils.sdpa_mask)
    model = make_model("llama-3.1")
    model.set_attn_implementation("sharper")
    with pytest.raises(wl.Error, match="not the causal softmax"):
        wt.offload_attention(model)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_the_trial_allows_for_huge_scores_in_bfloat16_and_leaves_no_trace(attention, device):
    model = make_model("qwen3", attention_dropout=0.5).to(device, torch.bfloat16).train()
    model.set_attn_implementation(attention)
    model.model.layers[0].self_attn.k_norm.weight *= 300
    state = torch.get_rng_state()
    with wt.offload_attention(model):
        assert torch.equal(torch.get_rng_state(), state)
        assert all(module.training for module in model.modules())
        assert not any(module._forward_hooks for module in model.modules())


def add_keyword(_, args, kwargs):
    return args, kwargs | {"temperature": 2.0}


def test_a_call_that_is_refused_leaves_its_cache_as_it_was():
    model, ids = make_model("llama-3.1", attention_dropout=0.5), random_ids(1, 40)
    model.set_attn_implementation("eager")
    wanted, cache = model(ids).logits, cache_of(model, ids[:, :30])
    first = model.model.layers[0].self_attn
    with wt.offload_attention(model):
        # The first round finds a DynamicCache, and the second one that is on the workers.
        for at in (30, 35):
            step = functools.partial(model, ids[:, at : at + 5], past_key_values=cache)
            for arguments, cause in [
                ({"attention_mask": torch.zeros(1, 1, 5, at + 5)}, "no other mask"),
                ({"is_causal": False}, "later tokens"),
                ({"output_attentions": True}, "its weights"),
                ({"softcap": 5.0}, "soft caps"),
            ]:
                with pytest.raises(wl.Error, match=cause):
                    step(**arguments)
            with (
                first.register_forward_pre_hook(add_keyword, with_kwargs=True),
                pytest.raises(wl.Error, match="'temperature'"),
            ):
                step()
            first.train()
            with pytest.raises(wl.Error, match="dropout"):
                step()
            first.eval()
            found = step(token_type_ids=torch.zeros(1, 5)).logits
            assert torch.allclose(found, wanted[:, at : at + 5], atol=1e-4)
        with pytest.raises(wl.Error, match="attention_mask has changed"):
            model(ids[:, :1], past_key_values=cache, attention_mask=(torch.arange(41) != 7)[None])
        assert cache.get_seq_length() == 40


def test_a_cache_on_workers_serves_no_other_model():
    model, ids = make_model("llama-3.1"), random_ids(1, 20)
    with wt.offload_attention(model):
        cache = cache_of(model, ids)
    with pytest.raises(wl.Error, match="until that is detached"):
        model(ids[:, :1], past_key_values=cache)
    with wt.offload_attention(model), pytest.raises(wl.Error, match="another attachment"):
        model(ids[:, :1], past_key_values=cache)


@pytest.mark.parametrize("local_tokens", [0, 3])
def test_padding_may_be_anywhere(local_tokens, device):
    model, ids = make_model("gemma3").to(device), random_ids(2, 50).to(device)
    mask = torch.ones_like(ids)
    mask[0, 25:34], mask[1, 45:] = 0, 0
    wanted, cache = model(ids, attention_mask=mask).logits, tf.DynamicCache(config=model.config)
    with wt.offload_attention(model, local_tokens=local_tokens):
        for first, last in ((0, 30), (30, 31), (31, 46), (46, 50)):
            found = model(ids[:, first:last], mask[:, :last], past_key_values=cache).logits
            assert torch.allclose(found, wanted[:, first:last], atol=2e-4)


@pytest.mark.parametrize("local_tokens", [0, 40])
def test_a_sliding_cache_limits_what_a_wider_mask_shows(local_tokens):
    """Llama's masks ignore `sliding_window`, and its cache does not."""
    model, parts = (
        make_model("llama-3.1", sliding_window=24),
        random_ids(1, 60).split([40, 1, 18, 1], 1),
    )

    def logits():
        cache = tf.DynamicCache(config=model.config)
        return torch.cat([model(part, past_key_values=cache).logits for part in parts], 1)

    wanted = logits()
    with wt.offload_attention(model, local_tokens=local_tokens):
        assert torch.allclose(logits(), wanted, atol=2e-4)


def test_a_crop_never_reaches_pages_that_a_window_has_freed():
    model, ids = make_model("mistral", num_hidden_layers=1), random_ids(1, 640)
    wanted = model(ids[:, :101]).logits[:, -1:]
    sliding, full = tf.DynamicCache(config=model.config), tf.DynamicCache()
    with wt.offload_attention(model):
        for cache in (sliding, full):
            for part in ids.split(639, 1):
                model(part, past_key_values=cache)
        with pytest.raises(wl.Error, match="activate_past_recording"):
            sliding.crop(-540)
        full.crop(-540)
        assert torch.allclose(
            model(ids[:, 100:101], past_key_values=full).logits, wanted, atol=1e-4
        )


@pytest.mark.parametrize("tokens", [1, 4])
@torch.enable_grad()
def test_only_a_backward_pass_through_workers_is_refused(tokens):
    model, ids = make_model("llama-3.1"), random_ids(2, 20)
    weight = model.model.layers[0].self_attn.v_proj.weight
    whole = model(ids).logits
    (wanted,) = torch.autograd.grad(whole[:, :-tokens].sum(), weight)
    with wt.offload_attention(model, overlap=True):
        prompt = model(ids[:, :-tokens])
        found = model(ids[:, -tokens:], past_key_values=prompt.past_key_values).logits
        assert torch.allclose(found, whole[:, -tokens:], atol=1e-4)
        (gradient,) = torch.autograd.grad(prompt.logits.sum(), weight, retain_graph=True)
        assert (gradient - wanted).norm() < 1e-4 * wanted.norm()
        with pytest.raises(wl.Error, match="gradients do not pass"):
            found.sum().backward()


@pytest.mark.parametrize("how", ["autocast", "compile"])
def test_it_runs_under(how):
    model, parts = (
        make_model("llama-3.1", num_hidden_layers=1),
        random_ids(2, 20).split([15, 1, 4], 1),
    )
    wanted, cache = model(torch.cat(parts, 1)).logits, tf.DynamicCache()
    if how == "compile":
        model = torch.compile(model, backend="eager")
    with wt.offload_attention(model), torch.autocast("cpu", enabled=how == "autocast"):
        found = torch.cat([model(part, past_key_values=cache).logits for part in parts], 1)
    assert (found - wanted).norm() < (0.03 if how == "autocast" else 1e-5) * wanted.norm()


def test_threads_share_an_attached_model():
    model, ids = make_model("llama-3.1"), random_ids(4, 30)
    mask = (torch.arange(30) >= 5)[None].long()

    def answer(row):
        options = {"attention_mask": mask, "use_cache": row > 0}
        return generated(model, ids[row : row + 1], **options)

    wanted = list(map(answer, range(4)))
    with wt.offload_attention(model), ThreadPoolExecutor(4) as threads:
        for pair in zip(threads.map(answer, range(4)), wanted, strict=True):
            assert_same(*pair)
    assert model.config._attn_implementation == "sdpa"


def test_smollm2_gives_the_same_tokens():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = tf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = (Path(__file__).parents[2] / "LICENSE").read_text()[:3000]
    ids = tf.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    wanted = model.generate(ids, max_new_tokens=20)
    for count in (1, 2, 3):
        with wt.offload_attention(model, ["cpu"] * count):
            assert torch.equal(model.generate(ids, max_new_tokens=20), wanted)


SERVE = """
import sys, torch, torch.distributed as dist, widelane.attention
dist.init_process_group("gloo", sys.argv[1], world_size=3, rank=int(sys.argv[2]))
device = "cuda" if sys.argv[2] == "2" and torch.cuda.is_available() else "cpu"
while True:
    widelane.attention.serve(device=device, capacity="16MiB")
"""


@pytest.fixture
def ranks(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    meeting = f"file://{tmp_path}/meeting"
    processes = [
        subprocess.Popen([sys.executable, "-c", SERVE, meeting, rank], stderr=subprocess.DEVNULL)
        for rank in "12"
    ]
    torch.distributed.init_process_group("gloo", meeting, world_size=3, rank=0)
    yield processes
    for process in processes:
        process.kill()
        process.wait()
    torch.distributed.destroy_process_group()


def test_workers_in_other_processes(ranks):
    sizes = {
        "hidden_size": 1024,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "num_hidden_layers": 2,
    }
    model, ids = make_model("llama-3.1", **sizes, initializer_range=0.03), random_ids(2, 1500)
    wanted = generated(model, ids[:, :80], num_beams=2)
    with wt.offload_attention(model, ["rank:1", "cpu", "rank:2"], overlap=True):
        assert_same(generated(model, ids[:, :80], num_beams=2), wanted)

    formula = (2 + 2 / 4) * 4 * 1024 * 2 * 2
    with wt.offload_attention(model, ["rank:1", "rank:2"], "fixed:4") as offloaded:
        for tokens in (40, 1499):
            cache = cache_of(model, ids[:, :tokens])
            before = offloaded.held_bytes and offloaded.link_bytes
            model(ids[:, -1:], past_key_values=cache)
            assert offloaded.link_bytes - before == pytest.approx(formula, rel=0.1)
        with pytest.raises(wl.Error, match="worker rank:1: it is full"):
            cache_of(model, random_ids(20, 40))
        model(ids[:, -1:], past_key_values=cache)

    for rank, fault in ((1, signal.SIGKILL), (2, signal.SIGSTOP)):
        with wt.offload_attention(model, [f"rank:{rank}"], timeout=3):
            cache = cache_of(model, ids[:, :40])
            os.kill(ranks[rank - 1].pid, fault)
            with pytest.raises(wl.Error, match=f"worker rank:{rank}: it has died or stalled"):
                model(ids[:, -1:], past_key_values=cache)
