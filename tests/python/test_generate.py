"""Whatever `generate` does on a miss, it does on a hit and from a dump, with the same answer."""

import copy

import families
import pytest
import torch
import trials
from trials import error_of, generate

import widelane as wl
import widelane.transformers as wt
from widelane.transformers._request import Request

MODES = {
    "beams": {"num_beams": 3},
    "several sequences": {"do_sample": True, "num_return_sequences": 2},
    "chunked prefill": {"prefill_chunk_size": 7},
    "chunked beams": {"prefill_chunk_size": 7, "num_beams": 2},
    "prompt lookup": {"prompt_lookup_num_tokens": 3},
    "assistant": {"assistant_model": "llama"},
    "no cache": {"use_cache": False},
}


@pytest.fixture
def store():
    with torch.no_grad(), wl.Store(["ram:64MiB"], chunk_tokens=16) as store:
        yield store


def first_turn(name, model, tokens=40):
    ids, inputs, scope = families.prompt(name, model, tokens)
    return ids, generate(model, ids, inputs, tokens=1).cache, scope


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text", "mamba2", "qwen3_vl"])
def test_every_mode_gives_the_answer_of_a_miss(store, name, mode, device):
    model, options = families.make(name).to(device), dict(MODES[mode])
    if "assistant_model" in options:
        options["assistant_model"] = families.make(name, seed=1).to(device)
    ids, inputs, scope = families.prompt(name, model, 64)

    def answer(cache, **more):
        torch.manual_seed(0)
        return generate(copy.deepcopy(model), ids, inputs, cache, **options | more)

    try:
        wanted = answer(None, prefill_chunk_size=None)
        answer(None)
    except (ValueError, RuntimeError, TypeError, IndexError) as error:
        pytest.skip(f"transformers refuses it: {error}")
    first, cache, _ = first_turn(name, model)
    wt.save_prefix(store, model, first, cache, scope=scope)
    hit, reused = wt.load_prefix(store, model, ids, scope=scope)
    assert reused == 40
    for loaded in (hit, wt.load_cache(wt.dump_cache(cache, model, first), model)):
        found = answer(loaded)
        assert torch.equal(found.ids, wanted.ids)
        assert error_of(found, wanted) < 1e-3


@pytest.mark.parametrize("mode", MODES)
def test_a_hit_spares_its_tokens_and_what_follows_can_be_saved(store, mode):
    model, options = families.make("llama"), dict(MODES[mode])
    if "assistant_model" in options:
        options["assistant_model"] = families.make("llama", seed=1)
    first, cache, _ = first_turn("llama", model)
    wt.save_prefix(store, model, first, cache)
    ids, fed = families.prompt("llama", model, 64)[0], []
    model.model.embed_tokens.register_forward_pre_hook(lambda _, args: fed.append(args[0].shape[1]))
    cache, _ = wt.load_prefix(store, model, ids)
    fed.clear()
    out = generate(model, ids, {}, cache, **options).ids[:1]
    assert max(fed) <= options.get("prefill_chunk_size", 24 + trials.NEW_TOKENS)
    wt.save_prefix(store, model, out, cache)
    assert wt.load_prefix(store, model, out)[1] >= 64


def test_a_call_that_the_hit_does_not_suit_reads_the_whole_prompt(store):
    model = families.make("gpt2")
    first, cache, _ = first_turn("gpt2", model)
    wt.save_prefix(store, model, first, cache)
    ids = families.prompt("gpt2", model, 64)[0]
    for inputs in (
        {"token_type_ids": torch.ones_like(ids)},
        {"inputs_embeds": 2 * model.get_input_embeddings()(ids)},
        {"attention_mask": (torch.arange(64) != 5)[None].long()},
        {"position_ids": 2 * torch.arange(64)[None]},
    ):
        hit, reused = wt.load_prefix(store, model, ids)
        assert reused == 40
        assert error_of(generate(model, ids, inputs, hit), generate(model, ids, inputs)) < 1e-5
    with pytest.raises(wl.Error, match="the ids do not continue the 40 tokens"):
        generate(model, ids.flip(1), {}, wt.load_prefix(store, model, ids)[0])


def test_a_model_that_is_being_trained_with_checkpoints_reads_the_whole_prompt(store):
    model = families.make("llama")
    first, cache, _ = first_turn("llama", model)
    wt.save_prefix(store, model, first, cache)
    ids = families.prompt("llama", model, 64)[0]
    wanted = generate(model, ids, {})
    model.train().gradient_checkpointing_enable()
    hit = wt.load_prefix(store, model, ids)[0]
    assert error_of(generate(model, ids, {}, hit, use_cache=False), wanted) < 1e-5


def test_a_compiled_model_and_one_that_attends_on_workers_load_too(store):
    model = families.make("llama")
    first, cache, _ = first_turn("llama", model)
    wt.save_prefix(store, model, first, cache)
    ids = families.prompt("llama", model, 64)[0]
    wanted = generate(model, ids, {})
    assert wt.load_prefix(store, torch.compile(model), ids)[1] == 40
    with wt.offload_attention(model):
        hit, reused = wt.load_prefix(store, model, ids)
        assert reused == 40
        assert error_of(generate(model, ids, {}, hit), wanted) < 1e-4


@pytest.mark.parametrize("name", ["mamba", "jamba"])
def test_a_model_that_continues_one_token_at_a_time_is_fed_so(name):
    model = families.make(name)
    first, cache, _ = first_turn(name, model)
    ids = families.prompt(name, model, 50)[0]
    loaded = wt.load_cache(wt.dump_cache(cache, model, first), model)
    assert error_of(generate(model, ids, {}, loaded), generate(model, ids, {})) < 1e-4


def test_only_the_new_tokens_may_be_given_with_a_mask_for_all(store):
    model = families.make("llama")
    first, cache, _ = first_turn("llama", model)
    wt.save_prefix(store, model, first, cache)
    ids = families.prompt("llama", model, 64)[0]
    hit, reused = wt.load_prefix(store, model, ids)
    found = generate(model, ids[:, reused:], {"attention_mask": torch.ones_like(ids)}, hit)
    assert error_of(found, generate(model, ids, {})) < 1e-5


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_each_cache_keeps_its_own_shift_of_positions(store, name):
    model = families.make(name)
    pictured, inputs, scope = families.prompt(name, model, 64)
    text = pictured.clamp_max(50)
    wanted = [generate(model, text, {}), generate(model, pictured, inputs)]
    first, cache, _ = first_turn(name, model)
    wt.save_prefix(store, model, first, cache, scope=scope)
    dump = wt.dump_cache(cache, model)
    # The model still holds the picture's rope delta, which does not belong to this cache.
    wt.save_prefix(store, model, text[:, :40], model(text[:, :40], use_cache=True).past_key_values)

    reader = families.make(name)
    hits = [
        wt.load_prefix(store, reader, text),
        wt.load_prefix(store, reader, pictured, scope=scope),
    ]
    assert [reused for _, reused in hits] == [40, 40]
    assert error_of(generate(reader, text, {}, hits[0][0]), wanted[0]) < 1e-4
    assert error_of(generate(reader, pictured, {}, hits[1][0]), wanted[1]) < 1e-4
    reader = families.make(name)
    logits = reader(pictured[:, 40:], past_key_values=wt.load_cache(dump, reader)).logits
    assert torch.allclose(logits[:, -1], wanted[1].logits[0], atol=1e-3)


@pytest.mark.parametrize("name", families.VISION)
def test_a_hit_never_ends_inside_a_picture(store, name):
    model = families.make(name, window=128)
    first, cache, scope = first_turn(name, model)
    ids, inputs, _ = families.prompt(name, model, 64)
    # It shares the first chunk, which ends in the picture, and not the second.
    ids[0, 30] += 1
    wt.save_prefix(store, model, first, cache, scope=scope)
    hit, reused = wt.load_prefix(store, model, ids, scope=scope)
    assert reused == (families.PICTURE_AT if name == "llava" else 0)
    assert error_of(generate(model, ids, inputs, hit), generate(model, ids, inputs)) < 1e-4


@pytest.mark.parametrize("place", [0, 20, 10_000])
def test_a_picture_is_in_the_key_wherever_the_scope_puts_it(store, place):
    model = families.make("llava")
    first, cache, _ = first_turn("llava", model)
    wt.save_prefix(store, model, first, cache, scope={"media": {place: b"mine"}})
    assert wt.load_prefix(store, model, first, scope={"media": {place: b"mine"}})[1] == 39
    reused = wt.load_prefix(store, model, first, scope={"media": {place: b"yours"}})[1]
    assert reused <= families.PICTURE_AT


def test_a_shift_of_positions_without_its_note_is_read_from_the_keys(store, monkeypatch):
    model = families.make("qwen2_5_vl")
    first, cache, scope = first_turn("qwen2_5_vl", model)
    # Save the rope delta's note under a key that is never read, as if it had been evicted.
    with monkeypatch.context() as patch:
        patch.setattr(Request, "rope_delta_key", lambda request: request.prefix(1, True))
        wt.save_prefix(store, model, first, cache, scope=scope)
    ids, inputs, _ = families.prompt("qwen2_5_vl", model, 64)
    reader = families.make("qwen2_5_vl")
    hit, reused = wt.load_prefix(store, reader, ids, scope=scope)
    assert reused == 40
    assert error_of(generate(reader, ids, {}, hit), generate(model, ids, inputs)) < 1e-4
