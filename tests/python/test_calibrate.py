"""Calibration itself: layouts, texts, and what it leaves behind."""

import pytest
import safetensors.torch
import torch
from tiny_models import (
    MODELLED,
    Letters,
    cache_of,
    make_model,
    profile_of,
    random_ids,
    relative_error,
)

import widelane as wl
import widelane.transformers as wt
from widelane.transformers._calibrate import _gather
from widelane.transformers._corpus import Corpus
from widelane.transformers._groups import plan_groups
from widelane.transformers._own_text import openings, write_windows

pytestmark = pytest.mark.filterwarnings("ignore:the text is too short")


def prose(lines):
    return "".join(f"línea {i * i % 9973} of {i}\n" for i in range(lines))


def groups_in(profile):
    tensors = safetensors.torch.load(bytes(profile))
    count = sum(name.endswith(".layers") for name in tensors)
    return [(tensors[f"{i}.layers"].tolist(), tensors[f"{i}.heads"].tolist()) for i in range(count)]


@pytest.mark.parametrize("name", [name for name in MODELLED if name != "wide-embedding"])
def test_rope_is_undone_so_that_tokens_predict_the_first_layer(name):
    model = make_model(name, num_hidden_layers=1, layer_types=["full_attention"])
    if name == "gpt2":
        model.transformer.wpe.weight.data.zero_()
    ids = random_ids(1, 100)
    profile = wt.calibrate(model, random_ids(8000))
    cache = cache_of(model, ids)
    data = wt.dump_cache(cache, model, ids, "calibrated:0.1", profile=profile)
    assert relative_error(wt.load_cache(data, model, profile=profile), cache) < 0.15


def test_bits_go_where_the_model_is_sensitive():
    model, ids = make_model("llama-3.1"), random_ids(1, 200)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.data.view(64, 4, 16)[..., 8:] /= 100
    profile = wt.calibrate(model, random_ids(8000))
    cache = cache_of(model, ids)
    data = wt.dump_cache(cache, model, ids, "calibrated:2", profile=profile)
    restored = wt.load_cache(data, model, profile=profile)
    errors = restored.layers[2].values - cache.layers[2].values
    assert errors[..., :8].norm() < errors[..., 8:].norm() / 2


@pytest.mark.parametrize("name", [*MODELLED, "gated-delta", "convolution"])
def test_gradients_reach_every_group(name):
    tensors = safetensors.torch.load(bytes(profile_of(name)))
    matrices = [tensor for key, tensor in tensors.items() if key.endswith(".fisher")]
    assert matrices
    assert all(fisher.triu(1).any() for fisher in matrices)


def test_groups_keep_within_a_rank():
    assert groups_in(profile_of("llama-3.1", tp=2, pp=3)) == [
        (layers, [head, 1]) for layers in ([0], [1, 2], [3]) for head in (0, 1)
    ]
    assert groups_in(profile_of("llama-3.1", tp=4)) == groups_in(profile_of("llama-3.1", tp=2))
    model, ids, profile = (
        make_model("llama-3.1"),
        random_ids(1, 99),
        profile_of("llama-3.1", tp=2, pp=3),
    )
    cache = cache_of(model, ids)
    data = wt.dump_cache(cache, model, ids, "calibrated:6", profile=profile)
    assert relative_error(wt.load_cache(data, model, profile=profile), cache) < 0.03


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_16_bit_model_calibrates_where_it_is(dtype, device):
    model, ids = make_model("gemma3").to(device, dtype), random_ids(1, 99)
    profile = wt.calibrate(model, random_ids(8000))
    cache = cache_of(model, ids)
    data = wt.dump_cache(cache, model, ids, "calibrated:3", profile=profile)
    assert relative_error(wt.load_cache(data, model, profile=profile), cache) < 0.06


def test_it_leaves_the_model_and_the_random_state_as_they_were():
    model = make_model("gpt2").train()
    state = torch.get_rng_state()
    with torch.inference_mode():
        profile = wt.calibrate(model, random_ids(4000, seed=2))
    assert profile.fingerprint == profile_of("gpt2").fingerprint
    assert all(module.training for module in model.modules())
    assert all(weight.grad is None and weight.requires_grad for weight in model.parameters())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("lines", [300, 30_000])
def test_a_bom_and_crlf_change_nothing(lines, tmp_path):
    path = tmp_path / "texte é.txt"
    path.write_bytes(prose(lines).replace("\n", "\r\n").encode("utf-8-sig"))
    model = make_model("llama-3.1")
    a, b = (wt.calibrate(model, text, Letters(), tokens=3000) for text in (path, prose(lines)))
    assert a.fingerprint == b.fingerprint


def test_a_long_text_is_sampled_from_end_to_end_in_small_pieces():
    longest = 0

    class Watched(Letters):
        def __call__(self, text, **options):
            nonlocal longest
            longest = max(longest, len(text))
            return super().__call__(text, **options)

    corpus = Corpus("a" * 3_000_000 + "b" * 3_000_000 + "c" * 3_000_000, Watched(), 200)
    windows = torch.stack(list(corpus.windows(3, 500)))
    assert windows[:, 0].tolist() == [1, 1, 1]
    assert windows[:, 1:].unique(dim=1).flatten().tolist() == [99, 100, 101]
    assert longest < 10_000


def test_the_model_writes_its_own_text_from_every_kind_of_opening():
    model, tokenizer = make_model("llama-3.1"), Letters()
    tokenizer.all_special_ids = list(range(100, 190))
    known = openings()
    with torch.no_grad():
        passages = torch.stack(write_windows(model, tokenizer, [len(known) // 3], 450)).view(
            -1, 150
        )
    kinds = {kind for kind, _ in known}
    assert {"prose", "code", "chat", "tools", "tables", "mathematics", "languages"} <= kinds
    for (kind, text), ids in zip(known, passages, strict=True):
        is_chat = kind in ("chat", "tools")
        start = tokenizer(f"User: {text}\n\nAssistant:" if is_chat else text, True, False)
        start = start["input_ids"][:150]
        assert ids[: len(start)].tolist() == start
        if len(written := ids[len(start) :]) > 30:
            assert len(written.unique()) > 15
            assert ((written >= 100) & (written < 190)).any() == is_chat


def test_by_default_every_opening_is_fitted():
    model, tokenizer = make_model("llama-3.1", max_position_embeddings=2048), Letters()
    with torch.no_grad():
        groups, _ = plan_groups(model, random_ids(16), 1, 1)
        windows = _gather(model, tokenizer, [], groups, None, own_text=True)
    fitted = bytes(torch.cat([w.prefix for w in windows if not w.is_held_out]).tolist())
    assert sum(window.is_held_out for window in windows) == 6
    for _, text in openings():
        assert bytes(tokenizer(text[:40], False, False)["input_ids"]) in fitted


@pytest.mark.filterwarnings("ignore:.*stored losslessly")
@pytest.mark.parametrize("name", ["gemma3", "gpt2", "gated-delta"])
def test_it_needs_no_text(name, device):
    model, ids = make_model(name).to(device), random_ids(1, 99)
    state = torch.get_rng_state()
    profile = wt.calibrate(model, tokenizer=Letters(), tokens=3000)
    assert torch.equal(state, torch.get_rng_state())
    cache = cache_of(model, ids)
    data = wt.dump_cache(cache, model, ids, "calibrated:3", profile=profile)
    assert relative_error(wt.load_cache(data, model, profile=profile), cache) < 0.13


def test_the_users_texts_are_added_to_the_models_own():
    model, texts = make_model("llama-3.1"), [prose(300), random_ids(4000)]

    def tokens(*arguments, **keywords):
        profile = wt.calibrate(model, *arguments, tokenizer=Letters(), tokens=3000, **keywords)
        return profile._notes["tokens"]

    alone = tokens(texts, only_text=True)
    assert 3000 <= alone < 5000
    assert tokens(texts) == pytest.approx(tokens() + alone, rel=0.15)


def test_a_short_text_gets_a_warning():
    with pytest.warns(UserWarning, match="too short.*needs 2560"):
        wt.calibrate(make_model("llama-3.1"), random_ids(256))


def test_wrong_arguments_are_named(tmp_path):
    model, ids = make_model("llama-3.1"), random_ids(2000)
    (tmp_path / "latin").write_bytes("é".encode("latin-1") * 999)
    for arguments, keywords, message in [
        (("book.txt", Letters()), {}, r"too short.*pathlib\.Path"),
        ((prose(99),), {}, "tokenizer"),
        ((), {}, "tokenizer"),
        ((None, Letters()), {"only_text": True}, "needs a text"),
        (([], Letters()), {}, "empty"),
        (([ids, ids[:9]],), {}, r"too short \(text 2\)"),
        ((tmp_path / "latin", Letters()), {}, "not UTF-8"),
        ((tmp_path / "none", Letters()), {}, "No such file"),
        ((tmp_path, Letters()), {}, "not a regular file"),
        ((ids + 100,), {}, "not in the model's vocabulary"),
        ((ids,), {"tp": 3}, "2 KV heads"),
        ((ids,), {"pp": 5}, "only 4 layers"),
        ((ids,), {"tp": 0}, "tp must be"),
    ]:
        with pytest.raises(wl.Error, match=message):
            wt.calibrate(model, *arguments, **keywords)
