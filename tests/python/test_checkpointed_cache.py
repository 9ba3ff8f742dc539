"""Recording checkpoints changes neither the model nor its results, however the cache is used."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import families
import pytest
import torch
from hybrids import ONE_OF_EACH, model_of, prompt_of, reused_rightly, three_lines
from trials import error_of, generate

import widelane as wl
import widelane.transformers as wt
from widelane.transformers import _checkpoints
from widelane.transformers._model import hooks_of


@pytest.fixture
def store():
    with torch.no_grad(), wl.Store(["ram:64MiB"], chunk_tokens=16) as store:
        yield store


def mixer_of(model):
    return model.model.layers[0].linear_attn


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "zaya"])
def test_a_plain_call_records_and_returns_every_token(store, name, device):
    model = model_of(name, device)
    ids = prompt_of(model)
    cache, _ = wt.load_prefix(store, model, ids)
    found, wanted = (model(ids, past_key_values=c, labels=ids) for c in (cache, None))
    assert (found.logits - wanted.logits).norm() < 2e-3 * wanted.logits.norm()
    assert wt.save_prefix(store, model, ids, cache).checkpoints[-2:] == (299, 300)
    assert reused_rightly(store, model, prompt_of(model, 170)) == 160


def test_a_long_pass_computes_each_token_once(store):
    model, fed = families.make("qwen3_5_text"), []
    cache, _ = wt.load_prefix(store, model, prompt_of(model), checkpoints=[100, 250])
    projection = mixer_of(model).out_proj
    plain = projection.forward
    projection.forward = lambda x: fed.append(x.shape[1]) or plain(x)
    model(prompt_of(model), past_key_values=cache)
    assert fed == [100, 150, 50]


def test_gradients_are_those_without_a_store(store):
    model = families.make("qwen3_5_text")
    ids, gradients = prompt_of(model), []
    cache, _ = wt.load_prefix(store, model, ids)
    for given in (cache, None):
        with torch.enable_grad():
            loss = model(ids, past_key_values=given, labels=ids).loss
            gradients.append(torch.autograd.grad(loss, model.get_input_embeddings().weight)[0])
    assert torch.equal(*gradients)
    wt.save_prefix(store, model, ids, cache)
    assert reused_rightly(store, model, prompt_of(model, 170)) == 160


def test_a_hook_on_certain_columns_of_a_mixer_acts_as_without_a_store(store):
    model = families.make("qwen3_5_text")

    def steer(_, __, output):
        output[:, 280:] *= 2

    mixer_of(model).register_forward_hook(steer)
    ids = prompt_of(model)
    cache, _ = wt.load_prefix(store, model, ids)
    assert torch.allclose(model(ids, past_key_values=cache).logits, model(ids).logits, atol=1e-4)


def test_a_mixer_that_cannot_be_cut_gets_no_checkpoints(store, caplog):
    model = families.make("qwen3_5_text")

    def pack(_, args, inputs):
        return args, inputs | {"bounds": torch.tensor([0, inputs["hidden_states"].shape[1]])}

    mixer_of(model).register_forward_pre_hook(pack, with_kwargs=True)
    assert three_lines(store, model, prompt_of(model)).checkpoints == (302,)
    assert "records no checkpoints" in caplog.text
    assert reused_rightly(store, model, prompt_of(model)) == 0


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_nothing_is_left_on_the_model_and_nothing_keeps_it_alive(store, name):
    model = families.make(name)
    attributes = [set(vars(module)) for module in model.modules()]
    unused, _ = wt.load_prefix(store, model, prompt_of(model))
    assert hooks_of(model) == []
    assert [set(vars(module)) for module in model.modules()] == attributes
    three_lines(store, model, prompt_of(model))
    assert hooks_of(model) == []
    layer, recorder = weakref.ref(model.model.layers[0]), weakref.ref(unused.widelane_recorder)
    del model
    gc.collect()
    assert layer() is None
    del unused
    assert recorder() is None


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_copy_has_the_checkpoints_so_far_and_goes_its_own_way(store, name, duplicate):
    model = model_of(name)
    ours, theirs = prompt_of(model), prompt_of(model, 100)
    cache, _ = wt.load_prefix(store, model, ours)
    model(ours[:, :100], past_key_values=cache)
    twin = duplicate(cache)
    model(theirs[:, 100:], past_key_values=twin)
    model(ours[:, 100:], past_key_values=cache)
    wt.save_prefix(store, model, theirs, twin)
    assert reused_rightly(store, model, ours) == 96
    assert reused_rightly(store, model, theirs) == 299


@pytest.mark.parametrize("name", ["gemma3_text", "lfm2"])
def test_a_crop_drops_the_checkpoints_after_it(store, name):
    model = model_of(name)
    first, second = prompt_of(model), prompt_of(model, 100)
    cache, _ = wt.load_prefix(store, model, first)
    cache.activate_past_recording()
    model(first, past_key_values=cache)
    cache.crop(-200)
    model(second[:, 100:], past_key_values=cache)
    assert 96 in wt.save_prefix(store, model, second, cache).checkpoints
    assert reused_rightly(store, model, second[:, :170]) >= 96


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_rows_that_differ_record_nothing(store, name):
    model = model_of(name)
    rows = torch.cat([prompt_of(model, 0), prompt_of(model)])
    cache, _ = wt.load_prefix(store, model, rows[1:])
    model(rows, past_key_values=cache)
    cache.reorder_cache(torch.tensor([1]))
    assert wt.save_prefix(store, model, rows[1:], cache).checkpoints == (300,)


def test_a_compiled_pass_needs_no_graph_break_and_leaves_no_wrong_checkpoint(store):
    model = families.make("lfm2")
    ids = prompt_of(model)
    cache, _ = wt.load_prefix(store, model, ids)
    model(ids[:, :40], past_key_values=cache)
    torch.compile(model, backend="eager", fullgraph=True)(ids[:, 40:100], past_key_values=cache)
    model(ids[:, 100:], past_key_values=cache)
    assert wt.save_prefix(store, model, ids, cache).checkpoints == (16, 32, 300)


def test_threads_that_share_a_model_record_their_own_prompts(store):
    model = model_of("qwen3_5_text")
    prompts = [prompt_of(model), prompt_of(model, 0)]
    caches = [wt.load_prefix(store, model, ids)[0] for ids in prompts]
    with ThreadPoolExecutor(2) as threads:
        answers = [*threads.map(lambda ids, c: generate(model, ids, {}, c), prompts, caches)]
    for ids, cache, answer in zip(prompts, caches, answers, strict=True):
        assert error_of(answer, generate(model, ids, {})) < 1e-4
        wt.save_prefix(store, model, answer.ids, cache)
        assert reused_rightly(store, model, ids[:, :170]) == 160


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_checkpoints_go_to_the_host_when_the_gpu_is_short_of_room(store, name, cuda, monkeypatch):
    model, held = model_of(name, cuda), []
    ids = prompt_of(model)
    for share in (1 / 8, 0):
        monkeypatch.setattr(_checkpoints, "_GPU_SHARE", share)
        cache, _ = wt.load_prefix(store, model, ids)
        model(ids, past_key_values=cache)
        recorded = cache.widelane_recorder._recorded.values()
        held.append({tensor.device.type for parts in recorded for tensor in parts.values()})
    assert held == [{"cuda"}, {"cpu"}]
    wt.save_prefix(store, model, ids, cache)
    assert reused_rightly(store, model, prompt_of(model, 170)) == 160
