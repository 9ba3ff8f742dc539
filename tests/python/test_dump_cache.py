"""dump_cache and load_cache with the codecs that need no profile."""

import copy

import pytest
import torch
import transformers as tf
from tiny_models import (
    CONFIGS,
    bits_a_value,
    cache_of,
    make_model,
    random_ids,
    relative_error,
    same,
    tensors_of,
)

import widelane as wl
import widelane.transformers as wt

IDS = random_ids(2, 100)


def continued(model, ids, cache):
    ids = torch.cat([ids, ids[:, :1]], 1).to(model.device)
    output = model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        past_key_values=cache,
        max_new_tokens=4,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return output.sequences, torch.stack(output.logits)


@pytest.mark.parametrize("name", CONFIGS)
def test_a_lossless_dump_goes_on_generating_the_same_logits(name, device):
    model = make_model(name).to(device)
    cache = cache_of(model, IDS)
    restored = wt.load_cache(wt.dump_cache(cache, model, IDS), model)
    assert same(restored, cache)
    assert restored.widelane_lossy == ()
    assert torch.equal(continued(model, IDS, restored)[1], continued(model, IDS, cache)[1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_every_codec_keeps_its_promise(dtype, device):
    model = make_model("qwen3").to(device, dtype)
    cache = cache_of(model, IDS)
    data = {
        codec: wt.dump_cache(cache, model, IDS, codec)
        for codec in ("raw", "auto", "lossless", "fixed:4", "bounded:0.05")
    }
    back = {codec: wt.load_cache(dump, model) for codec, dump in data.items()}
    assert all(same(back[codec], cache) for codec in ("raw", "auto", "lossless"))
    assert len(data["lossless"]) < len(data["raw"])
    assert 0 < relative_error(back["fixed:4"], cache) < 0.1
    assert bits_a_value(data["fixed:4"], cache) < 7.5
    for a, b in zip(tensors_of(back["bounded:0.05"]), tensors_of(cache), strict=True):
        assert 0 < (a.double() - b.double()).abs().max() <= 0.05


def test_a_lossy_mark_outlives_generating_and_a_lossless_dump():
    model = make_model("llama-3.1")
    cache = wt.load_cache(wt.dump_cache(cache_of(model, IDS), model, IDS, "FIXED:4"), model)
    sequences, _ = continued(model, IDS, cache)
    again = wt.load_cache(wt.dump_cache(copy.deepcopy(cache), model, sequences), model)
    assert again.widelane_lossy == ("fixed:4",)
    assert same(again, cache)


def test_recurrent_states_stay_exact_under_a_lossy_codec():
    model = make_model("gated-delta")
    cache = cache_of(model, IDS)
    with pytest.warns(UserWarning, match=r"layers \[0, 2\].*stored losslessly"):
        restored = wt.load_cache(wt.dump_cache(cache, model, IDS, "fixed:2"), model)
    assert torch.equal(restored.layers[2].recurrent_states[0], cache.layers[2].recurrent_states[0])
    assert not torch.equal(restored.layers[1].keys, cache.layers[1].keys)


@pytest.mark.parametrize("name", ["llama-3.1", "gemma3"])
def test_a_static_cache_comes_back_dynamic_without_its_unused_room(name):
    model = make_model(name)
    static = tf.StaticCache(model.config, max_cache_len=300)
    with torch.no_grad():
        model(IDS, past_key_values=static)
    restored = wt.load_cache(wt.dump_cache(static, model, IDS), model)
    assert restored.get_seq_length() == IDS.shape[1]
    assert relative_error(restored, cache_of(model, IDS)) < 1e-5


def test_an_empty_cache_round_trips():
    model = make_model("gemma3")
    for cache in (tf.DynamicCache(), tf.DynamicCache(config=model.config)):
        restored = wt.load_cache(wt.dump_cache(cache, model, IDS[:, :0], "fixed:4"), model)
        assert restored.get_seq_length() == 0
        assert torch.equal(continued(model, IDS, restored)[0], continued(model, IDS, None)[0])


def test_a_model_matches_by_its_values_and_settings(tmp_path):
    model = make_model("llama-3.1").bfloat16()
    data = wt.dump_cache(cache_of(model, IDS), model, IDS)
    model.save_pretrained(tmp_path)
    widened = tf.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert wt.load_cache(data, widened).layers[0].keys.dtype == torch.float32

    def one_weight(tuned):
        with torch.no_grad():
            tuned.model.layers[2].mlp.up_proj.weight[5, 7] += 1e-6

    def merged_adapter(tuned):
        tuned.model.layers[1].self_attn.v_proj.weight.data += 1e-4

    def other_rope(tuned):
        tuned.config.rope_parameters = tuned.config.rope_parameters | {"factor": 4.0}

    for change in (one_weight, merged_adapter, other_rope):
        tuned = copy.deepcopy(widened)
        wt.load_cache(data, tuned)
        change(tuned)
        with pytest.raises(wl.Error, match="dump is for another model"):
            wt.load_cache(data, tuned)


def test_any_changed_or_missing_byte_is_refused():
    model = make_model("gpt2", num_hidden_layers=1)
    data = wt.dump_cache(cache_of(model, IDS[:1]), model, IDS[:1], "fixed:4")
    for at in range(0, len(data), 7):
        damaged = bytearray(data)
        damaged[at] ^= 0x10
        for broken in (damaged, data[:at], data + bytes(at + 1)):
            with pytest.raises(wl.FormatError):
                wt.load_cache(broken, model)
    with pytest.raises(wl.FormatError, match="load_cache"):
        wl.decode(data)


def test_a_frame_from_another_dump_is_refused():
    model = make_model("gpt2", num_hidden_layers=1)
    a, b = (wt.dump_cache(cache_of(model, row), model, row, "raw") for row in IDS.split(1))
    with pytest.raises(wl.FormatError, match="frame 1"):
        wt.load_cache(a[: a.rindex(b"WLNF")] + b[b.rindex(b"WLNF") :], model)


def test_wrong_arguments_are_named():
    model = make_model("llama-3.1")
    cache = cache_of(model, IDS)

    class Paged(tf.DynamicLayer):
        pass

    foreign = copy.copy(cache)
    foreign.layers = [Paged()]
    for arguments, keywords, message in [
        ((tuple(cache), model, IDS), {}, "cache must be"),
        ((cache, "gpt2", IDS), {}, "model must be"),
        ((cache, model, IDS[:, :50]), {}, r"token_ids has the shape \[2, 50\]"),
        ((cache, model, IDS.float()), {}, "must be integers"),
        ((cache, model, IDS), {"attention_mask": IDS}, "only 0 and 1"),
        ((cache, model, IDS, "calibrated:9"), {}, "0.1 to 8 bits"),
        ((foreign, model, IDS), {}, "layer 0 of the cache is a Paged"),
        ((tf.EncoderDecoderCache(cache, cache), model, IDS), {}, "EncoderDecoderCache"),
    ]:
        with pytest.raises(wl.Error, match=message):
            wt.dump_cache(*arguments, **keywords)
