import copy

import pytest
import torch
from pools import Server
from sequences import counted
from tiny_models import CONFIGS, cache_of, make_model, profile_of, random_ids, relative_error, same

import widelane as wl
import widelane.transformers as wt
from widelane.transformers._form import Form
from widelane.transformers._groups import unwindowed_cache

pytestmark = pytest.mark.usefixtures("_no_grad")


@pytest.fixture
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def store():
    with wl.Store(["ram:64MiB"], chunk_tokens=16) as store:
        yield store


def logits_after(model, ids, cache, reused):
    return model(ids[:, reused:].to(model.device), past_key_values=cache).logits[0, -1]


def save(store, model, ids, **options):
    cache = cache_of(model, ids)
    wt.save_prefix(store, model, ids, cache, **options)
    return cache


@pytest.mark.parametrize("name", CONFIGS)
@pytest.mark.parametrize("tokens", [5, 48, 61])
def test_a_hit_is_the_cache_that_was_saved(store, name, tokens, device):
    model, ids = make_model(name).to(device), random_ids(1, 70)
    saved = save(store, model, ids[:, :tokens])
    cache, reused = wt.load_prefix(store, model, ids)
    assert reused == tokens
    assert same(cache, saved)
    assert torch.equal(
        logits_after(model, ids, cache, reused), logits_after(model, ids, saved, reused)
    )


@pytest.mark.parametrize("tokens", [1, 2, 16, 17, 40])
def test_a_full_hit_leaves_one_token_and_generates_the_same(store, tokens):
    model, ids = make_model("llama-3.1"), random_ids(1, tokens)
    save(store, model, ids)
    cache, reused = wt.load_prefix(store, model, ids)
    assert reused == cache.get_seq_length() == tokens - 1
    out = model.generate(ids, past_key_values=cache, max_new_tokens=20)
    assert torch.equal(out, model.generate(ids, max_new_tokens=20))
    wt.save_prefix(store, model, out, cache)
    assert wt.load_prefix(store, model, out)[1] == tokens + 19


@pytest.mark.parametrize("name", ["gemma3", "mistral", "gated-delta"])
def test_a_state_is_served_only_where_it_was_saved(store, name):
    model, ids = make_model(name), random_ids(1, 120)
    for tokens in (40, 100):
        save(store, model, ids[:, :tokens])
    assert wt.load_prefix(store, model, ids)[1] == 100
    assert wt.load_prefix(store, model, torch.cat([ids[:, :55], ids], 1))[1] == 40
    assert wt.load_prefix(store, model, ids[:, :40])[1] == 0
    with pytest.raises(wl.Error, match="needs all its 120 tokens"):
        wt.save_prefix(store, model, ids[:, :50], cache_of(model, ids))


def test_sliding_layers_that_forgot_nothing_serve_any_chunk(store):
    model, ids = make_model("gemma3"), random_ids(1, 120)
    wt.save_prefix(
        store, model, ids, model(ids, past_key_values=unwindowed_cache(model)).past_key_values
    )
    cache, reused = wt.load_prefix(store, model, ids[:, :70])
    assert reused == 64
    assert torch.allclose(logits_after(model, ids, cache, 64), model(ids).logits[0, -1], atol=1e-4)


def test_only_the_same_model_and_scope_hit(store, tmp_path):
    model, ids = make_model("llama-3.1"), random_ids(1, 40)
    scope = {"tenant": "a", "adapter": "b", "media": {20: b"picture"}}
    save(store, model, ids, scope=scope)

    def reused(other=model, **options):
        return wt.load_prefix(store, other, ids, **{"scope": scope} | options)[1]

    model.save_pretrained(tmp_path)
    assert reused(type(model).from_pretrained(tmp_path)) == 39
    tuned = copy.deepcopy(model)
    tuned.model.layers[2].mlp.up_proj.weight[3, 3] += 1e-3
    for other in (tuned, copy.deepcopy(model).double(), make_model("llama-3.1", rms_norm_eps=0.1)):
        assert reused(other) == 0
    assert reused(scope=None) == reused(scope="a") == reused(scope=scope | {"adapter": "c"}) == 0
    assert reused(scope=scope | {"media": {20: torch.ones(3)}}) == 16
    assert reused(position_ids=torch.arange(40)[None] + 1) == 0
    assert reused(position_ids=torch.arange(40)[None], attention_mask=torch.ones(1, 40)) == 39
    store.clear(model=model)
    assert reused() == 0


def test_a_lossless_reader_gets_nothing_lossy_nor_anything_on_top_of_it(tmp_path):
    model, ids = make_model("llama-3.1"), random_ids(1, 700)
    exact, lossy = (
        wl.Store([f"disk:{tmp_path}"], spec, chunk_tokens=64) for spec in ("lossless", "fixed:4")
    )
    save(lossy, model, ids[:, :128])
    lossy.flush()
    cache, reused = wt.load_prefix(lossy, model, ids, policy="fetch")
    assert (reused, cache.widelane_lossy) == (128, ("fixed:4",))
    model(ids[:, 128:], past_key_values=cache)
    offloaded = model(ids, past_key_values=wt.OffloadedCache(model, "fixed:6")).past_key_values
    for tainted in (cache, offloaded, wt.load_cache(wt.dump_cache(cache, model), model)):
        with pytest.warns(UserWarning, match="not saved"):
            saved = wt.save_prefix(exact, model, ids, tainted)
        assert not saved
        assert "been through fixed:" in saved.reason
    assert wt.save_prefix(lossy, model, ids, cache) == wt.SavedPrefix(700)
    assert lossy.flush()
    assert wt.load_prefix(exact, model, ids)[1] == 0
    assert wt.load_prefix(lossy, model, ids, policy="fetch")[1] == 699


@pytest.mark.parametrize(
    "codec", ["raw", "auto", "fixed:6", "bounded:0.01", "calibrated:4", "video:10"]
)
@pytest.mark.parametrize("name", ["llama-3.1", "gemma3"])
def test_any_codec_works_through_a_pool(tmp_path, codec, name):
    model, ids = make_model(name), random_ids(1, 301)
    with (
        Server(tmp_path) as server,
        wl.Store([server.url], codec, profile=profile_of(name)) as store,
    ):
        saved = save(store, model, ids[:, :300])
        assert store.flush()
        cache, reused = wt.load_prefix(store, model, ids, policy="fetch")
        assert reused == 300
        assert (codec in ("raw", "auto")) == (relative_error(cache, saved) == 0)
        assert relative_error(cache, saved) < 0.35
        with pytest.raises(wl.Error, match="profile is for another model"):
            wt.load_prefix(store, make_model(name, seed=1), ids)


@pytest.mark.parametrize("name", ["llama-3.1", "gemma3", "gated-delta"])
def test_a_pool_that_stalls_midway_is_met_by_computing(tmp_path, name, monkeypatch):
    model, ids = make_model(name), random_ids(1, 200)
    with Server(tmp_path) as server, wl.Store([server.url], chunk_tokens=16, timeout=60) as far:
        save(far, model, ids[:, :190])
        assert far.flush()
        empty = Form.empty
        # Form.empty is called between the lookup and the load, so the server stalls just there.
        monkeypatch.setattr(Form, "empty", lambda *given: server.pause() or empty(*given))
        cache, reused = wt.load_prefix(far, model, ids)
        server.resume()
        assert reused == 190
        assert counted(far, "decisions", decision="recompute") == 1
    assert torch.allclose(logits_after(model, ids, cache, 190), model(ids).logits[0, -1], atol=1e-3)


def test_rope_that_depends_on_the_length_is_stored_only_below_it(store):
    model, ids = make_model("dynamic-rope"), random_ids(1, 200)
    assert "dynamic RoPE" in wt.save_prefix(store, model, ids, cache_of(model, ids)).reason
    assert wt.load_prefix(store, model, ids[:, :100])[1] == 0
    save(store, model, ids[:, :100])
    assert wt.load_prefix(store, model, ids)[1] == 0


def test_bad_input(store):
    model, ids = make_model("llama-3.1"), random_ids(1, 40)
    cache = cache_of(model, ids)
    for call, cause in [
        (lambda: wt.load_prefix(store, model, random_ids(2, 9)), "batch of one"),
        (lambda: wt.load_prefix(store, model, ids + 1000), "token id"),
        (lambda: wt.load_prefix(store, model, ids, attention_mask=ids > 50), "padding"),
        (lambda: wt.load_prefix(store, model, ids, scope={"user": "a"}), "'user'"),
        (lambda: wt.load_prefix(store, model, ids, policy="often"), "policy"),
        (lambda: wt.save_prefix(store, model, random_ids(1, 50), cache), "50 tokens"),
        (lambda: wt.save_prefix(store, make_model("qwen3"), ids, cache), "cache is not"),
        (lambda: wt.save_prefix("ram:1GiB", model, ids, cache), "widelane.Store"),
    ]:
        with pytest.raises(wl.Error, match=cause):
            call()
    assert wt.load_prefix(store, model, ids[:, :0])[1] == 0
    store.close()
    with pytest.raises(wl.Error, match="closed"):
        wt.load_prefix(store, model, ids)
