"""The model judges a cache: when it is saved or dumped, and when it comes out of a store."""

import contextlib

import families
import pytest
import torch
import transformers as tf
from sequences import counted
from test_identity import lora_model
from tiny_models import cache_of, make_model, random_ids

import widelane as wl
import widelane.transformers as wt
from widelane.transformers._layers import take_apart
from widelane.transformers._request import Request
from widelane.transformers._undisturbed import undisturbed

#: Full attention, experts, a sliding first layer, only sliding layers, and a recurrent first layer.
KINDS = ["llama", "gpt2", "mixtral", "gemma3_text", "mistral", "qwen3_5_text", "lfm2", "mamba2"]
IDS = random_ids(1, 100) % 90 + 3


@pytest.fixture
def store():
    with torch.no_grad(), wl.Store(["ram:64MiB"], chunk_tokens=16) as store:
        yield store


def filled(model, ids=IDS, **inputs):
    output = model(ids.to(model.device), use_cache=True, **inputs)
    return next(value for value in output.values() if isinstance(value, tf.Cache))


def assert_refused(store, model, cache, cause, ids=IDS):
    with pytest.raises(wl.Error, match=cause):
        wt.save_prefix(store, model, ids, cache)
    with pytest.raises(wl.Error, match=cause):
        wt.dump_cache(cache, model, ids)
    assert wt.load_prefix(store, model, torch.cat([ids, ids[:, :1]], 1))[1] == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", KINDS)
def test_one_wrong_id_is_found(store, name, dtype, device):
    model, other = families.make(name).to(device, dtype), IDS.clone()
    # These two models drop early tokens in the layers that are recomputed, so change a late token.
    other[0, 97 if name in ("mistral", "mamba2") else 50] += 1
    assert_refused(store, model, filled(model, other), "ids")
    wt.save_prefix(store, model, IDS, filled(model))
    assert wt.load_prefix(store, model, torch.cat([IDS, IDS[:, :1]], 1))[1] == 100


@pytest.mark.parametrize("name", KINDS)
def test_a_hook_that_is_gone_is_found(store, name):
    model = families.make(name)
    first = next(module for path, module in model.named_modules() if path.endswith(".1"))
    with first.register_forward_pre_hook(
        lambda _, args: (args[0] + 0.3 * args[0].roll(1, -1), *args[1:])
    ):
        cache = filled(model)
    assert_refused(store, model, cache, "hook")


def test_a_hook_that_spares_short_prompts_is_found(store):
    model = families.make("llama")

    def steer(_, __, output):
        output[:, 30:] *= 2

    model.model.layers[0].mlp.register_forward_hook(steer)
    assert_refused(store, model, filled(model), "a hook")


def test_positions_and_padding_that_were_not_passed_on_are_found(store):
    model = families.make("llama")
    shifted = filled(model, position_ids=torch.arange(100)[None] + 1)
    assert_refused(store, model, shifted, "the positions are not")
    masked = filled(model, attention_mask=(torch.arange(100) >= 4)[None].long())
    assert_refused(store, model, masked, "other inputs")


@pytest.mark.parametrize("name", ["llava", "qwen3_vl"])
def test_a_picture_that_the_model_was_not_given_is_found(store, name):
    model = families.make(name)
    ids, _, scope = families.prompt(name, model, 40)
    with pytest.raises(wl.Error, match="not given it"):
        wt.save_prefix(store, model, ids, filled(model, ids), scope=scope)


def test_a_layer_that_has_overflowed_is_found(store):
    model = families.make("llama")
    cache = filled(model)
    cache.layers[-1].values[:] = torch.nan
    assert_refused(store, model, cache, "not what this model now computes")


def test_dropout_is_found(store):
    model = make_model("qwen3", attention_dropout=0.2).train()
    cache = cache_of(model, IDS)
    assert_refused(store, model, cache, "Dropout")
    with pytest.raises(wl.Error, match="training mode"):
        wt.dump_cache(cache, model)
    wt.dump_cache(cache_of(make_model("qwen3").train(), IDS), make_model("qwen3").train())


@pytest.mark.parametrize("start", [0, 60])
def test_an_adapter_that_was_chosen_for_one_call_is_found(store, start):
    model = lora_model("up_proj")
    cache = filled(model, IDS[:, :start]) if start else None
    cache = filled(model, IDS[:, start:], past_key_values=cache, adapter_names=["second"])
    assert_refused(store, model, cache, "another adapter")


def test_a_hit_is_not_continued_or_saved_under_another_adapter(store):
    model, options = lora_model("up_proj"), {"max_new_tokens": 4, "adapter_names": ["second"]}
    wt.save_prefix(store, model, IDS, filled(model))
    cache, reused = wt.load_prefix(store, model, IDS)
    out = model.generate(IDS, past_key_values=cache, **options)
    assert reused == 99
    assert torch.equal(out, model.generate(IDS, **options))
    assert not torch.equal(out, model.generate(IDS, max_new_tokens=4))
    with pytest.raises(wl.Error, match="other adapters"):
        wt.save_prefix(store, model, out, cache)


def test_a_model_that_attends_forwards_gets_no_prefix_but_can_be_dumped(store):
    model = make_model("gemma3", use_bidirectional_attention=True)
    cache = cache_of(model, IDS)
    with pytest.raises(wl.Error, match="attends to later tokens"):
        wt.save_prefix(store, model, IDS, cache)
    assert wt.load_prefix(store, model, IDS)[1] == 0
    assert wt.load_cache(wt.dump_cache(cache, model, IDS), model).get_seq_length() == 100


def test_unknown_state_is_refused_by_name():
    model = make_model("qwen3")
    for holder in (lambda cache: cache, lambda cache: cache.layers[2]):
        cache = cache_of(model, IDS)
        holder(cache).steps_taken = 5
        with pytest.raises(wl.Error, match=r"not supported: steps_taken"):
            wt.dump_cache(cache, model)


def test_state_that_the_model_keeps_on_itself_is_refused():
    class Remembering(torch.nn.Module):
        """It adds the mean of its last input to the next."""

        last = 0

        def forward(self, hidden):
            before, self.last = self.last, hidden.mean(1, keepdim=True)
            return hidden + 5 * before

    model = make_model("qwen3")
    model.model.layers[0].mlp = Remembering()
    with pytest.raises(wl.Error, match="keeps state outside its cache"):
        wt.dump_cache(cache_of(model, IDS), model)


def test_a_static_cache_smaller_than_the_window_comes_back_with_the_models_window():
    model = make_model("mistral", sliding_window=64)
    static = tf.StaticCache(model.config, max_cache_len=40)
    with torch.no_grad():
        model(IDS[:, :40], past_key_values=static)
        restored = wt.load_cache(wt.dump_cache(static, model, IDS[:, :40]), model)
        found = model(IDS[:, 40:], past_key_values=restored).logits
        assert torch.allclose(found, model(IDS).logits[:, 40:], atol=1e-4)


def plant(store, model, cache, version):
    """Stores a cache under IDS without any check, as version 1 of save_prefix did."""
    layers = take_apart(cache)
    with undisturbed(model), store._logging() as native:
        request = Request(store, model, IDS, None, None, None)
        has_state = request.form.is_recurrent or layers[0].held < layers[0].seen
        pools, stream, state = request.form.views(layers, has_state)
        if version == 1:
            prefix = request.prefix_1(has_state)
        else:
            request.choose_variant(native, is_saving=True)
            prefix = request.prefix(100, has_state)
        native.save(prefix, pools, [0], stream, state)


@pytest.mark.parametrize(("version", "codec"), [(1, "lossless"), (1, "fixed:4"), (2, "lossless")])
@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_5_text"])
def test_a_stored_chunk_that_fails_is_a_miss_until_a_sound_save(name, version, codec, caplog):
    model, longer = families.make(name), torch.cat([IDS, IDS[:, :5]], 1)
    with torch.no_grad(), contextlib.ExitStack() as stack:
        sound, poisoned = (
            stack.enter_context(wl.Store(["ram:16MiB"], codec, chunk_tokens=16)) for _ in range(2)
        )
        plant(sound, model, filled(model), version)
        assert wt.load_prefix(sound, model, longer, policy="fetch")[1] == 100
        plant(poisoned, model, filled(model, IDS.flip(1)), version)
        assert wt.load_prefix(poisoned, model, longer, policy="fetch")[1] == 0
        assert "a stored prefix is not served" in caplog.text
        wt.save_prefix(poisoned, model, IDS, cache := filled(model))
        hit, reused = wt.load_prefix(poisoned, model, longer, policy="fetch")
        assert reused == 100
        ours, theirs = hit.layers[-1].values, cache.layers[-1].values
        assert (ours - theirs).norm() <= (codec != "lossless") * 0.15 * theirs.norm()


def test_one_chunk_of_version_1_from_a_hooked_writer_is_found():
    model, ids = families.make("llama"), IDS
    cache = cache_of(model, ids)
    cache.layers[-1].values[:, :, 32:48] *= 1.1
    with wl.Store(["ram:16MiB"], chunk_tokens=16) as store:
        plant(store, model, cache, 1)
        assert wt.load_prefix(store, model, ids, policy="fetch")[1] == 0


def test_a_prompt_is_counted_once_however_many_keys_are_tried(store):
    wt.load_prefix(store, families.make("gemma3_text"), IDS)
    assert counted(store, "asked_tokens") == 99
