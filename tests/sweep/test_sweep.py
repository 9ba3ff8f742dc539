"""The popular families, through every feature. sweep.py runs all the others."""

import functools

import families
import pytest
import torch
import trials
from trials import Trial, generate

import widelane as wl
import widelane.transformers as wt

#: A model with only recurrent layers has no tokens to offload.
NO_GAIN = {("offloaded", "mamba2")}
#: Every other pair of a feature and a popular family works.
REFUSALS = {
    ("attention", "qwen3_5_text"): "linear_attention layers",
    ("attention", "qwen3_next"): "linear_attention layers",
    ("attention", "nemotron_h"): "linear_attention layers",
    ("attention", "mamba2"): "linear_attention layers",
    ("attention", "lfm2"): "conv layers",
    ("attention", "llama4_text"): "chunked_attention layers",
    ("attention", "gemma2"): "soft caps",
    ("attention", "gemma4_text"): "share",
    ("attention", "gpt_oss"): "sinks",
    ("attention", "deepseek_v3"): "MLA",
    ("attention", "gemma3"): "picture",
}
FLEX_FAMILIES = ["llama", "qwen3_moe", "gemma3_text"]

trial_of = functools.cache(Trial)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return request.param


def assert_outcome(feature, name, cause):
    kind, reason = trials.outcome_of(feature, trial_of(name))
    if cause is None:
        assert kind == (trials.MISS if (feature, name) in NO_GAIN else trials.WORKS), reason
    else:
        assert kind == trials.REFUSED, reason
        assert cause in reason


@pytest.mark.parametrize("feature", trials.FEATURES)
@pytest.mark.parametrize("name", families.POPULAR)
def test_a_popular_family_works_or_is_refused_for_its_known_cause(name, feature):
    assert_outcome(feature, name, REFUSALS.get((feature, name)))


@pytest.mark.parametrize(
    ("feature", "name", "cause"),
    [
        ("offloaded", "falcon_h1", None),
        ("offloaded", "deepseek_v32", "state beside its keys and values"),
        ("attention", "diffllama", "change after they are cached"),
        ("attention", "doge", "outside transformers' attention interface"),
        ("attention", "afmoe", None),
        ("attention", "modernbert-decoder", None),
        ("attention", "bart", None),
    ],
)
def test_a_family_that_caches_or_attends_in_an_unusual_way(feature, name, cause):
    assert_outcome(feature, name, cause)


@pytest.mark.parametrize("name", families.POPULAR)
def test_the_sweep_would_notice_the_cache_of_another_prompt(name):
    trial = trial_of(name)
    ids, inputs, _ = trial.prompt(trials.LONGER_PROMPT)
    first, first_inputs, _ = trial.prompt(trials.PROMPT)
    first[0, -3] = 3 + (first[0, -3] == 3)
    model = trial.model()
    cache = generate(model, first, first_inputs, tokens=1).cache
    found = generate(model, ids, trials.without_pictures(inputs), cache)
    assert trials.error_of(found, trial.plain(ids, inputs)) > 5 * trials.TOLERANCE


@pytest.mark.parametrize("attention", ["eager", "sdpa", "flex_attention"])
@pytest.mark.parametrize("name", families.POPULAR)
def test_bfloat16_raises_no_false_alarm(name, attention, device):
    if attention == "flex_attention" and (device == "cpu" or name not in FLEX_FAMILIES):
        pytest.skip("each shape is compiled, so only a few families run, on a GPU")
    if attention == "sdpa" and trial_of(name).model().config._attn_implementation != "sdpa":
        pytest.skip("transformers has no sdpa for this family")
    model = families.make(name, attention=attention).to(device, torch.bfloat16)
    ids, inputs, scope = families.prompt(name, model, trials.PROMPT)
    answer = generate(model, ids, inputs, tokens=8)
    held = answer.ids.shape[1] - 1
    longer, inputs, _ = families.prompt(name, model, trials.LONGER_PROMPT)
    longer[:, : held + 1] = answer.ids

    dump = wt.dump_cache(answer.cache, model, answer.ids[:, :held])
    with wl.Store(["ram:64MiB"], chunk_tokens=16) as store:
        wt.save_prefix(store, model, answer.ids, answer.cache, scope=scope)
        hit, reused = wt.load_prefix(store, model, longer, scope=scope, policy="fetch")
    assert reused == held
    inputs = trials.without_pictures(inputs)
    wanted = generate(model, longer, inputs, answer.cache)
    for cache in (hit, wt.load_cache(dump, model)):
        found = generate(model, longer, inputs, cache)
        # The first token's logits do not depend on how a near tie was broken.
        assert (found.logits[0] - wanted.logits[0]).norm() <= 0.02 * wanted.logits[0].norm()


WAYS = {
    "beams": {"num_beams": 2},
    "several sequences": {"do_sample": True, "num_return_sequences": 2},
    "prompt lookup": {"prompt_lookup_num_tokens": 4},
    "chunked prefill": {"prefill_chunk_size": 150},
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("name", ["gemma4_text", "qwen3_5_text", "lfm2", "falcon_h1"])
def test_offloaded_cache_keeps_shared_and_recurrent_layers_in_step(name, way):
    model = families.make(name, window=trials.LONG_WINDOW)
    ids = families.prompt(name, model, trials.LONG_PROMPT // 2)[0].repeat(1, 2)
    torch.manual_seed(0)
    try:
        wanted = generate(model, ids, {}, **WAYS[way])
    except ValueError as error:
        pytest.skip(f"transformers refuses it: {error}")
    cache = wt.OffloadedCache(model)
    torch.manual_seed(0)
    assert trials.error_of(generate(model, ids, {}, cache, **WAYS[way]), wanted) < 1e-5
    assert cache.host_bytes > 0


@pytest.mark.parametrize("rows", [3, 4])
def test_overlap_cuts_a_vision_models_positions_by_rows(rows):
    """Its position_ids have three or four sets in front, which are easily taken for the batch."""
    model = families.make("qwen2_5_vl")
    ids, inputs, _ = families.prompt("qwen2_5_vl", model, trials.PROMPT)
    wanted = generate(model, ids, inputs, num_beams=rows)
    with wt.offload_attention(model, overlap=True):
        found = generate(model, ids, inputs, num_beams=rows)
    assert trials.error_of(found, wanted) <= trials.TOLERANCE
