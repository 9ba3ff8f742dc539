"""The calibrated codec through dump_cache, on small random models."""

import copy
import pickle

import pytest
import torch
import transformers as tf
from tiny_models import (
    MODELLED,
    PARTLY_MODELLED,
    bits_a_value,
    cache_of,
    make_model,
    profile_of,
    random_ids,
    relative_error,
    same,
)

import widelane as wl
import widelane.transformers as wt

IDS = random_ids(1, 120)


def through(cache, model, ids, profile, codec="calibrated:3", **inputs):
    data = wt.dump_cache(cache, model, ids, codec, profile=profile, **inputs)
    return wt.load_cache(data, model, profile=profile)


def columns_of(cache, rows, columns):
    pairs = [
        (layer.keys[rows][:, :, columns], layer.values[rows][:, :, columns])
        for layer in cache.layers
    ]
    return tf.DynamicCache(pairs)


@pytest.mark.parametrize("name", MODELLED)
def test_every_kind_of_attention_is_modelled(name, device):
    model, profile = make_model(name).to(device), profile_of(name)
    cache = cache_of(model, IDS)
    errors = [
        relative_error(through(cache, model, IDS, profile, f"calibrated:{bits}"), cache)
        for bits in (1, 3, 8)
    ]
    assert errors[0] < 0.4
    assert errors[1] < 0.13
    assert errors[2] < 0.005


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("bits", [0.75, 1.5, 4])
def test_a_dump_takes_the_bits_asked_for_and_keeps_the_first_token(bits, dtype, device):
    model, ids = make_model("qwen3").to(device, dtype), random_ids(1, 768)
    cache = cache_of(model, ids)
    data = wt.dump_cache(cache, model, ids, f"calibrated:{bits}", profile=profile_of("qwen3"))
    assert bits_a_value(data, cache) == pytest.approx(bits, rel=0.08)
    restored = wt.load_cache(data, model, profile=profile_of("qwen3"))
    assert same(*(columns_of(c, slice(1), slice(1)) for c in (restored, cache)))
    assert restored.widelane_lossy == (f"calibrated:{bits}",)


@pytest.mark.parametrize("name", ["llama-3.1", "interleaved-rope", "wide-embedding"])
def test_a_dump_loads_alike_on_the_cpu_and_a_gpu(name, cuda):
    models, profile = [make_model(name), make_model(name).to(cuda)], profile_of(name)
    for writer in models:
        data = wt.dump_cache(cache_of(writer, IDS), writer, IDS, "calibrated:2", profile=profile)
        assert relative_error(*(wt.load_cache(data, m, profile=profile) for m in models)) < 1e-3


@pytest.mark.parametrize("name", ["llama-3.1", "gemma3"])
def test_many_groups_of_unequal_sizes_are_coded_alike_on_a_gpu(name, cuda):
    """A GPU codes several small groups in each launch."""
    changes = {"num_hidden_layers": 14} | ({"layer_types": None} if name == "gemma3" else {})
    models = [make_model(name, **changes), make_model(name, **changes).to(cuda)]
    profile = wt.calibrate(models[0], random_ids(8000), tp=2, pp=5)
    restored = []
    for writer in models:
        data = wt.dump_cache(cache_of(writer, IDS), writer, IDS, "calibrated:2", profile=profile)
        here, there = (wt.load_cache(data, m, profile=profile) for m in models)
        assert relative_error(here, there) < 1e-3
        restored.append(relative_error(there, cache_of(models[0], IDS)))
    assert restored[1] == pytest.approx(restored[0], rel=0.05)


def test_layers_may_lie_on_several_devices(cuda):
    model, profile = make_model("llama-3.1"), profile_of("llama-3.1")
    cache = cache_of(model, IDS)
    on_the_cpu = through(cache, model, IDS, profile)
    model.model.layers[2].to(cuda)
    cache.layers[2].keys = cache.layers[2].keys.to(cuda)
    cache.layers[2].values = cache.layers[2].values.to(cuda)
    restored = through(cache, model, IDS, profile)
    assert [layer.keys.is_cuda for layer in restored.layers] == [False, False, True, False]
    assert relative_error(restored, on_the_cpu) < 0.01


@pytest.mark.parametrize("name", PARTLY_MODELLED)
def test_what_cannot_be_modelled_is_stored_losslessly_with_a_warning(name):
    model = make_model(name)
    with pytest.warns(UserWarning, match=r"layers \[0, .*(MLA|recurrent).*stored losslessly"):
        profile = wt.calibrate(model, random_ids(8000))
    cache = cache_of(model, IDS)
    with pytest.warns(UserWarning, match=r"layers \[0, .*stored losslessly"):
        restored = through(cache, model, IDS, profile)
    assert same(restored, cache) == (name == "mla") == (restored.widelane_lossy == ())
    restored.layers, cache.layers = restored.layers[::2], cache.layers[::2]
    assert same(restored, cache)


def test_a_cache_past_the_length_at_which_rope_changes_is_stored_losslessly():
    model, ids = make_model("dynamic-rope"), random_ids(1, 200)
    cache = cache_of(model, ids)
    with pytest.warns(UserWarning, match="stored losslessly"):
        assert same(through(cache, model, ids, profile_of("dynamic-rope")), cache)


@pytest.mark.parametrize("tokens", [slice(50, 120), slice(77, 78), slice(0, 3)])
def test_any_range_is_coded_on_its_own(tokens, device):
    model, profile = make_model("llama-3.1").to(device), profile_of("llama-3.1")
    positions = torch.arange(3000, 3120)[None]
    part = columns_of(cache_of(model, IDS, position_ids=positions), slice(1), tokens)
    restored = through(part, model, IDS[:, tokens], profile, position_ids=positions[:, tokens])
    assert relative_error(restored, part) < 0.13


@pytest.mark.parametrize("codec", ["calibrated:1.5", "fixed:4"])
@pytest.mark.parametrize("skips_padding", [True, False])
def test_a_padded_row_gets_what_it_gets_alone(codec, skips_padding, device):
    model, profile = make_model("llama-3.1").to(device), profile_of("llama-3.1")
    ids, mask = random_ids(5, 150), torch.ones(5, 150, dtype=torch.int64)
    mask[1, :37] = mask[2, 90:] = mask[3, :5] = mask[3, 60:71] = mask[4] = 0
    positions = (
        (mask.cumsum(1) - 1).clamp_min(0) if skips_padding else torch.arange(150).expand(5, -1)
    )
    cache = cache_of(model, ids, attention_mask=mask, position_ids=positions)
    for layer in cache.layers:
        layer.keys.transpose(1, 2)[mask == 0] = torch.nan
    restored = through(cache, model, ids, profile, codec, attention_mask=mask)
    for i, real in enumerate(mask.bool()[:4]):
        row = slice(i, i + 1)
        alone = columns_of(cache, row, real)
        alone = through(
            alone, model, ids[row, real], profile, codec, position_ids=positions[row, real]
        )
        assert same(columns_of(restored, row, real), alone)
    assert not restored.layers[0].keys.transpose(1, 2)[mask == 0].any()


def test_sliding_layers_of_a_padded_batch_keep_their_own_tokens():
    model, ids, mask = make_model("gemma3"), random_ids(2, 60), torch.ones(2, 60, dtype=torch.int64)
    mask[1, :50] = 0
    cache = cache_of(model, ids, attention_mask=mask)
    restored = through(cache, model, ids, profile_of("gemma3"), "calibrated:6", attention_mask=mask)
    assert [layer.keys.shape[2] for layer in restored.layers] == [23, 60, 23, 60]
    assert (
        relative_error(*(columns_of(c, slice(2), slice(-10, None)) for c in (restored, cache)))
        < 0.01
    )


def test_tokens_unlike_any_in_calibration_stay_exact_and_harm_no_other(device):
    model, profile = make_model("llama-3.1").to(device), profile_of("llama-3.1")
    cache = cache_of(model, IDS)
    clean = through(cache, model, IDS, profile)
    odd = {10: torch.inf, 50: 3e38, 119: 500.0, 30: torch.nan}
    for token, value in odd.items():
        cache.layers[2].keys[0, 1, token, 3] = value
    restored = through(cache, model, IDS, profile)
    for a, b in zip(restored.layers, cache.layers, strict=True):
        assert torch.equal(*(x.keys[:, :, list(odd)].view(torch.int32) for x in (a, b)))
    others = [token for token in range(120) if token not in odd]
    assert same(*(columns_of(c, slice(1), others) for c in (restored, clean)))


def test_dumping_a_loaded_cache_again_adds_next_to_no_damage(device):
    model, profile = make_model("llama-3.1").to(device), profile_of("llama-3.1")
    once = through(cache_of(model, IDS), model, IDS, profile, "calibrated:1.5")
    assert relative_error(through(once, model, IDS, profile, "calibrated:1.5"), once) < 0.002


def test_a_cache_that_is_dumped_after_every_turn_does_not_wear_out(device):
    model, profile = make_model("llama-3.1").to(device), profile_of("llama-3.1")
    ids = random_ids(1, 400)
    whole = cache_of(model, ids)
    worn = columns_of(whole, slice(1), slice(0))
    for end in range(20, 401, 20):
        for index, new in enumerate(columns_of(whole, slice(1), slice(end - 20, end)).layers):
            worn.update(new.keys, new.values, index)
        worn = through(worn, model, ids[:, :end], profile)
    assert relative_error(worn, whole) < 1.2 * relative_error(
        through(whole, model, ids, profile), whole
    )


def test_the_last_tokens_get_finer_steps(device):
    model, profile = make_model("llama-3.1").to(device), profile_of("llama-3.1")
    cache = cache_of(model, IDS)
    restored = through(cache, model, IDS, profile)
    middle, last = (
        relative_error(*(columns_of(c, slice(1), part) for c in (restored, cache)))
        for part in (slice(20, 60), slice(-4, None))
    )
    assert last < middle / 1.7


def test_what_does_not_belong_together_is_named():
    model, profile = make_model("llama-3.1"), profile_of("llama-3.1")
    cache = cache_of(model, IDS)
    one_wrong, unknown = IDS.clone(), IDS.clone()
    one_wrong[0, 70] = one_wrong[0, 70] % 199 + 1
    unknown[0, 3] = 200
    fewer = copy.copy(cache)
    fewer.layers = cache.layers[:3]
    other = make_model("llama-3.1", seed=5)
    for arguments, keywords, message in [
        ((cache, model, IDS), {"profile": None}, "needs a profile"),
        ((cache, model, None), {}, "needs the token ids"),
        ((cache, model, one_wrong), {}, "token ids or positions are not .* token 70 of row 0"),
        ((cache, model, unknown), {}, "token id 200 is not from 0 to 199"),
        ((cache, model, IDS), {"position_ids": torch.arange(1, 121)}, "the positions are not"),
        ((cache, model, IDS), {"position_ids": torch.arange(-1, 119)}, "position -1"),
        ((fewer, model, IDS), {}, "layer 3"),
        ((cache_of(other, IDS), other, IDS), {}, "profile is for another model"),
        ((cache_of(other, IDS), model, IDS), {}, "not those that this model computed"),
    ]:
        with pytest.raises(wl.Error, match=message):
            wt.dump_cache(*arguments, "calibrated:2", **{"profile": profile} | keywords)

    data = wt.dump_cache(cache, model, IDS, "calibrated:2", profile=profile)
    with pytest.raises(wl.Error, match=f"needs its profile, {profile.fingerprint}"):
        wt.load_cache(data, model)
    with pytest.raises(wl.Error, match=r"needs the profile .* tp=2"):
        wt.load_cache(data, model, profile=profile_of("llama-3.1", tp=2))
    with pytest.raises(wl.FormatError, match="profile"):
        wl.decode(data[data.index(b"WLNK") :])
    with pytest.raises(wl.Error, match="dump_cache"):
        wl.encode(torch.ones(4), "calibrated:2")


def test_a_damaged_dump_is_refused(device):
    model, profile = make_model("llama-3.1").to(device), profile_of("llama-3.1")
    ids = random_ids(1, 600)
    data = wt.dump_cache(cache_of(model, ids), model, ids, "calibrated:3", profile=profile)
    for at in range(0, len(data), 499):
        damaged = bytearray(data)
        damaged[at] ^= 1
        with pytest.raises(wl.FormatError):
            wt.load_cache(damaged, model, profile=profile)


def test_a_profile_is_one_file_that_is_checked(tmp_path):
    model, profile = make_model("llama-3.1"), profile_of("llama-3.1")
    path = tmp_path / "modèle 1.profile"
    profile.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert pickle.loads(pickle.dumps(profile)).fingerprint == wl.Profile(path).fingerprint
    cache = cache_of(model, IDS)
    assert same(through(cache, model, IDS, str(path)), through(cache, model, IDS, profile))

    whole = bytes(profile)
    for at in [*range(0, 200, 9), *range(200, len(whole), 4099), len(whole) - 1]:
        for broken in (whole[:at], whole[:at] + bytes([whole[at] ^ 2]) + whole[at + 1 :]):
            path.write_bytes(broken)
            with pytest.raises(wl.FormatError, match="damaged"):
                wl.Profile(path)
    with pytest.raises(wl.FormatError, match="damaged"):
        through(cache, model, IDS, path)
    path.write_text("version https://git-lfs.github.com/spec/v1\n")
    for source, message in [(path, "LFS"), (tmp_path / "none", "No such file"), (3, "bytes")]:
        with pytest.raises(wl.Error, match=message):
            wl.Profile(source)
