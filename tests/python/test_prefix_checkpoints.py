"""Sliding and recurrent models resume at the checkpoints that a cache from load_prefix records."""

import families
import pytest
import torch
from hybrids import HYBRIDS, ONE_OF_EACH, model_of, prompt_of, reused_rightly, three_lines
from pools import Server
from sequences import counted
from trials import error_of, generate

import widelane as wl
import widelane.transformers as wt
from widelane.transformers._checkpoints import MOST_CHECKPOINTS
from widelane.transformers._form import Form
from widelane.transformers._layers import take_apart
from widelane.transformers._model import cache_keyword


@pytest.fixture
def store():
    with torch.no_grad(), wl.Store(["ram:64MiB"], chunk_tokens=16) as store:
        yield store


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_shared_document_a_repeated_prompt_and_a_rewritten_turn_hit(store, name, device):
    model = model_of(name, device)
    assert reused_rightly(store, model, prompt_of(model)) == 0
    saved = three_lines(store, model, prompt_of(model))
    assert (saved.tokens, saved.checkpoints[-2:], saved.reason) == (302, (299, 302), None)
    # The store shares 12 chunks with this prompt, and has no state in the last two of them.
    assert reused_rightly(store, model, prompt_of(model, 207)) == 160
    assert reused_rightly(store, model, prompt_of(model)) == 299
    assert reused_rightly(store, model, prompt_of(model, 297, 330)) == 256
    assert counted(store, "hit_tokens") == 160 + 299 + 256
    assert counted(store, "asked_tokens") == 4 * 299 + 329


@pytest.mark.parametrize(("name", "window"), [("lfm2", 0), ("mistral", 24), ("mistral", 200)])
def test_three_quarters_of_any_shared_chunks_are_fetched(store, name, window):
    model = families.make(name, window=window or families.WINDOW)
    three_lines(store, model, prompt_of(model, 700, 700))
    # The promise holds from a sixteenth of the prompt on.
    for chunks in range(3, 43):
        ids = prompt_of(model, 16 * chunks + 5, 700)
        assert 12 * chunks < wt.load_prefix(store, model, ids, policy="fetch")[1] <= 16 * chunks + 5


def test_a_window_that_is_not_full_needs_no_state(store):
    model = families.make("mistral", window=200)
    assert three_lines(store, model, prompt_of(model, 100, 100)) == wt.SavedPrefix(102)
    assert three_lines(store, model, prompt_of(model, 199, 199)).checkpoints == (201,)
    assert reused_rightly(store, model, prompt_of(model, 150)) == 144


def test_a_long_prompt_keeps_a_bounded_number_of_checkpoints(store):
    model = model_of("lfm2")
    saved = three_lines(store, model, prompt_of(model, 2000, 2000))
    assert len(saved.checkpoints) == MOST_CHECKPOINTS + 1
    assert saved.checkpoints[0] < 2000 / 16


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_the_caller_may_choose_the_checkpoints(store, name):
    model = model_of(name)
    assert three_lines(store, model, prompt_of(model), checkpoints=[]).checkpoints == (302,)
    assert reused_rightly(store, model, prompt_of(model, 250)) == 0
    assert three_lines(store, model, prompt_of(model), checkpoints=[101]).checkpoints == (101, 302)
    assert reused_rightly(store, model, prompt_of(model, 101)) == 101
    assert reused_rightly(store, model, prompt_of(model, 250), checkpoints=[101]) == 101
    for given, cause in [
        (101, "list of token counts"),
        ([0], "from 1 to 300"),
        ([301], "from 1 to 300"),
        ([1.5], "an integer"),
        (range(1, 18), "at most 16"),
    ]:
        with pytest.raises(wl.Error, match=cause):
            wt.load_prefix(store, model, prompt_of(model), checkpoints=given)


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"do_sample": True, "num_return_sequences": 2},
        {"prefill_chunk_size": 80},
        {"prompt_lookup_num_tokens": 3},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.parametrize("name", ["gemma3_text", "lfm2"])
def test_every_way_to_generate_records_the_prompt(store, name, options):
    model = model_of(name)
    saved = three_lines(store, model, prompt_of(model), options)
    if {"num_beams", "num_return_sequences"} & options.keys():
        assert saved.tokens == 299
        assert "recorded earlier" in saved.reason
    assert reused_rightly(store, model, prompt_of(model, 170)) == 160
    assert reused_rightly(store, model, prompt_of(model)) == 299


def test_beams_of_a_model_with_only_recurrent_layers_save_the_prompt(store):
    model = model_of("mamba2")
    assert not three_lines(store, model, prompt_of(model), {"num_beams": 2}, checkpoints=[])
    assert three_lines(store, model, prompt_of(model), {"num_beams": 2}).tokens == 299
    assert reused_rightly(store, model, prompt_of(model)) == 299


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_cache_that_goes_on_to_the_next_turn_records_that_too(store, name):
    model = model_of(name)
    cache, _ = wt.load_prefix(store, model, prompt_of(model, 50, 50))
    first = generate(model, prompt_of(model, 50, 50), {}, cache).ids
    second = torch.cat([first, prompt_of(model, 0, 100)], 1)
    wt.save_prefix(store, model, generate(model, second, {}, cache).ids, cache)
    assert reused_rightly(store, model, second) == 152
    assert reused_rightly(store, model, prompt_of(model, 50, 50)) == 49


def test_a_hit_that_does_not_suit_the_call_records_from_the_start(store):
    model = model_of("qwen3_5_text")
    three_lines(store, model, prompt_of(model, 100, 100), checkpoints=[99])
    three_lines(store, model, prompt_of(model), {"output_hidden_states": True})
    assert reused_rightly(store, model, prompt_of(model, 70)) == 64
    assert reused_rightly(store, model, prompt_of(model, 170)) == 160


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_only_the_prompt_of_a_longer_cache_can_be_saved(store, name):
    model = model_of(name)
    ids = prompt_of(model)
    for wanted in (299, 0):
        cache, _ = wt.load_prefix(store, model, ids)
        generate(model, ids, {}, cache)
        saved = wt.save_prefix(store, model, ids, cache)
        assert (saved.tokens, bool(saved)) == (wanted, wanted > 0)
        assert "in these 300 tokens" in saved.reason
    assert reused_rightly(store, model, ids) == 299


def test_a_model_that_continues_one_token_at_a_time_hits_only_on_a_repeated_prompt(store):
    model = model_of("jamba")
    assert reused_rightly(store, model, prompt_of(model)) == 0
    assert three_lines(store, model, prompt_of(model)).checkpoints == (299, 302)
    assert reused_rightly(store, model, prompt_of(model, 290)) == 0
    assert reused_rightly(store, model, prompt_of(model)) == 299


def test_a_state_that_several_tokens_ignore_is_noticed_below_the_noise(store):
    model = families.make("jamba").bfloat16()
    for layer in model.model.layers:
        if hasattr(layer, "mamba"):
            layer.mamba.out_proj.weight /= 16
    assert three_lines(store, model, prompt_of(model, 60, 60)).checkpoints == (59, 62)
    assert wt.load_prefix(store, model, prompt_of(model, 60, 70))[1] == 0


def test_a_mixer_that_decodes_differently_is_never_left_one_token(store):
    model = families.make("qwen3_5_text")
    projection = model.model.layers[0].linear_attn.out_proj
    plain = projection.forward
    projection.forward = lambda hidden: plain(hidden) * (1.1 if hidden.shape[1] == 1 else 1)
    ids = prompt_of(model, 321, 321)
    assert reused_rightly(store, model, ids) == 0
    assert three_lines(store, model, ids).checkpoints[-3:] == (288, 319, 323)
    assert reused_rightly(store, model, ids) == 319


def test_a_model_that_loops_over_its_layers_records_each_pass(store):
    if "inkling2_loop_text" not in families.every_family():
        pytest.skip("needs a later transformers")
    loop = {"loop_layer_index_start": 1, "loop_layer_index_end": 3}
    model = families.make("inkling2_loop_text", n_layers_per_attn_res_block=1, **loop)
    three_lines(store, model, prompt_of(model))
    assert reused_rightly(store, model, prompt_of(model, 170)) == 160


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_attends_beyond_its_caches_window_saves_no_checkpoints(store, dtype, caplog):
    model = families.make("llama", sliding_window=100).to(dtype)
    assert three_lines(store, model, prompt_of(model)).checkpoints == (302,)
    assert "attends to tokens that its cache drops" in caplog.text
    assert reused_rightly(store, model, prompt_of(model)) == 0


def test_a_second_question_about_a_picture_starts_after_it(store):
    model = families.make("gemma3", window=8)
    ids, inputs, scope = families.prompt("gemma3", model, 100)
    cache, _ = wt.load_prefix(store, model, ids, scope=scope)
    wt.save_prefix(store, model, generate(model, ids, inputs, cache).ids, cache, scope=scope)
    for shared, wanted in ((90, 80), (23, 22)):
        ids[0, shared] += 1
        cache, reused = wt.load_prefix(store, model, ids, scope=scope, policy="fetch")
        assert reused == wanted
        assert error_of(generate(model, ids, inputs, cache), generate(model, ids, inputs)) < 1e-4


def test_a_lossy_store_keeps_the_states_exact(device):
    model = model_of("qwen3_5_text", device)
    hits = []
    for codec in ("lossless", "fixed:4"):
        with torch.no_grad(), wl.Store(["ram:16MiB"], codec, chunk_tokens=16) as store:
            three_lines(store, model, prompt_of(model))
            hit, reused = wt.load_prefix(store, model, prompt_of(model, 170), policy="fetch")
        assert reused == 160
        hits.append(take_apart(hit))
    for exact, lossy in zip(*hits, strict=True):
        for name, tensor in exact.tensors.items():
            assert torch.equal(tensor, lossy.tensors[name]) != exact.is_by_token(name)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_damaged_state_gives_the_checkpoint_before_it(tmp_path, name):
    model = model_of(name)
    with torch.no_grad(), wl.Store([f"disk:{tmp_path}"], chunk_tokens=16) as store:
        three_lines(store, model, prompt_of(model), checkpoints=[96])
        store.flush()
        before = set(tmp_path.glob("*/*/*"))
        three_lines(store, model, prompt_of(model, 300, 161), {"num_beams": 2}, checkpoints=[160])
        store.flush()
        (state,) = set(tmp_path.glob("*/*/*")) - before
        assert reused_rightly(store, model, prompt_of(model, 170)) == 160
        state.write_bytes(state.read_bytes()[:-40] + bytes(range(40)))
        assert reused_rightly(store, model, prompt_of(model, 170)) == 96


def test_a_pool_that_dies_after_the_lookup_gives_a_miss(tmp_path, monkeypatch):
    model, empty = model_of("qwen3_5_text"), Form.empty
    with (
        torch.no_grad(),
        Server(tmp_path) as server,
        wl.Store([server.url], chunk_tokens=16) as store,
    ):
        three_lines(store, model, prompt_of(model))
        assert store.flush()
        assert reused_rightly(store, model, prompt_of(model, 207)) == 160
        # Form.empty is called between the lookup and the load.
        monkeypatch.setattr(Form, "empty", lambda *given: server.kill() or empty(*given))
        assert reused_rightly(store, model, prompt_of(model, 207)) == 0


def test_a_tier_too_small_for_the_checkpoints_keeps_the_whole_sequence(store):
    model = model_of("qwen3_5_text")
    ids = prompt_of(model)
    cache, _ = wt.load_prefix(store, model, ids)
    out = generate(model, ids, {}, cache).ids
    wt.save_prefix(store, model, out, cache)
    size = counted(store, "written_bytes") * 2 // 3
    with wl.Store([f"ram:{size}B"], chunk_tokens=16) as small:
        wt.save_prefix(small, model, out, cache)
        assert counted(small, "evictions") > 0
        assert reused_rightly(small, model, out) == 302
        assert reused_rightly(small, model, prompt_of(model, 50)) == 0


@pytest.mark.parametrize("name", ["mistral", "mamba2"])
def test_a_wrong_id_that_only_a_checkpoint_still_shows_is_found(store, name):
    model = model_of(name)
    ids, other = prompt_of(model), prompt_of(model)
    other[0, 31] += 1
    cache, _ = wt.load_prefix(store, model, ids)
    model(other, **{cache_keyword(model): cache}, use_cache=True)
    with pytest.raises(wl.Error, match="ids"):
        wt.save_prefix(store, model, ids, cache)
    assert wt.load_prefix(store, model, prompt_of(model, 40))[1] == 0
