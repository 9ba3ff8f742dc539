"""What evaluate computes, on small random models."""

import math
import random

import pytest
import torch
from tiny_models import Letters, cache_of, make_model, profile_of, random_ids

import widelane as wl
import widelane.transformers as wt
from widelane.transformers._corpus import Corpus
from widelane.transformers._facts import make_quiz
from widelane.transformers._report import fields, table

SIZES = {"windows": 1, "prefix": 100, "tail": 20}


@torch.no_grad()
def test_its_figures_are_those_worked_out_by_hand(device):
    model, ids = make_model("llama-3.1").to(device, torch.float16), random_ids(1, 120)
    *_, found = wt.evaluate(model, ids, ["calibrated:1"], profile=profile_of("llama-3.1"), **SIZES)
    cache, tail = cache_of(model, ids[:, :100]), ids[0, 100:].to(device)
    data = wt.dump_cache(
        cache, model, ids[:, :100], "calibrated:1", profile=profile_of("llama-3.1")
    )
    coded = wt.load_cache(data, model, profile=profile_of("llama-3.1"))
    p, q = (model(tail[None], past_key_values=c).logits[0].float() for c in (cache, coded))
    losses = [torch.nn.functional.cross_entropy(x[:-1], tail[1:]) for x in (p, q)]
    kl = torch.distributions.kl_divergence(
        *(torch.distributions.Categorical(logits=x) for x in (p, q))
    )
    assert found.bits == 8 * len(data) / (100 * 4 * 2 * 2 * 16)
    assert found.kl == pytest.approx(kl.mean().item(), rel=1e-2)
    assert found.top1 == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean().item())
    assert found.perplexity_change == pytest.approx(math.expm1(losses[1] - losses[0]), abs=1e-4)
    assert found.recall is None


@pytest.mark.filterwarnings("ignore:.*stored losslessly")
@pytest.mark.parametrize("name", ["gemma3", "gated-delta", "gpt2"])
@pytest.mark.parametrize("split", [None, 2])
def test_exact_codecs_do_no_damage_and_coarser_ones_more(name, split, device):
    codecs = ["INT4", "lossless", "fixed:8", "Fixed: 2", "fixed:2"]
    results = wt.evaluate(
        make_model(name).to(device), random_ids(500), codecs, split=split, **SIZES
    )
    assert [r.codec for r in results] == ["raw", "fp8", "int4", "lossless", "fixed:8", "fixed:2"]
    _, fp8, int4, lossless, fine, coarse = (r.kl for r in results)
    assert 0 == lossless < fine < fp8 < int4 < coarse


def test_several_texts_give_each_ones_result_their_mean_and_the_worst(tmp_path):
    model, path = make_model("qwen3"), tmp_path / "a b.txt"
    path.write_text("one, two, three. " * 30)
    texts = [random_ids(500), path, "0123456789" * 30]

    def judge(text):
        return wt.evaluate(model, text, ["fixed:3"], Letters(), facts=0, **SIZES)

    results, alone = judge(texts), [judge(text)[-1] for text in texts]
    found = results[-1]
    assert found.by_text == dict(zip(["text 1", str(path), "text 3"], alone, strict=True))
    assert found.kl == pytest.approx(sum(own.kl for own in alone) / 3)
    assert found.worst.kl == max(own.kl for own in alone) > found.kl
    assert alone[0].worst is alone[0]
    name = next(name for name, own in found.by_text.items() if own.kl == found.worst.kl)
    last = table(results).splitlines()[-1]
    assert f"{found.kl:.5f}" in last
    assert last.endswith(f"{found.worst.kl:.5f}  {name}")
    assert fields(found)["worst_kl"] == fields(found)["by_text"][name]["kl"]


def test_without_a_text_it_judges_six_kinds():
    *_, found = wt.evaluate(make_model("qwen3"), None, [], Letters(), facts=0, **SIZES)
    assert list(found.by_text) == ["chat", "code", "mathematics", "prose", "swedish", "table"]
    assert len({own.kl for own in found.by_text.values()}) == 6


def test_a_split_can_be_named():
    model, ids = make_model("qwen3"), random_ids(500)
    by_number, by_name = (
        wt.evaluate(model, ids, [], split=s, **SIZES) for s in (1, "model.layers.1")
    )
    assert by_number == by_name != wt.evaluate(model, ids, [], split=3, **SIZES)


def test_a_fact_counts_only_if_every_token_of_it_is_right():
    corpus = Corpus("abc " * 200, Letters(), 200)
    quiz = make_quiz(corpus, next(corpus.windows(1, 600)), 5, random.Random(0))
    planted = bytes(quiz.prefix.tolist())
    assert all(bytes(quiz.tail[answer].tolist()) in planted for answer in quiz.answers)
    predicted = torch.nn.functional.one_hot(quiz.tail.roll(-1), 200)
    assert quiz.recalled(predicted) == 5
    predicted[quiz.answers[1].start - 1] = predicted[quiz.answers[4].stop - 2] = 0
    predicted[quiz.answers[2].start - 2] = 0  # The question's last token.
    assert quiz.recalled(predicted) == 3


def test_wrong_arguments_are_named():
    model, ids = make_model("gpt2"), random_ids(500)
    for codecs, keywords, message in [
        (["calibrated:1"], {}, "needs a profile"),
        (["calibrated:1"], {"split": 1}, "not the hidden state"),
        (["calibrated:1"], {"profile": profile_of("qwen3")}, "another model"),
        (["fp4"], {}, "unknown codec"),
        ([], {"split": 4}, "layer from 0 to 3"),
        ([], {"split": "transformer.h.9"}, "nearest names"),
        ([], {"split": "transformer.wte"}, "does not take a hidden state"),
        ([], {"prefix": 250}, "context of 256"),
        ([], {"prefix": 20, "tokenizer": Letters()}, "too short to plant"),
        ([], {"windows": 0}, "windows must be"),
    ]:
        with pytest.raises(wl.Error, match=message):
            wt.evaluate(model, ids, codecs, **SIZES | keywords)
    with pytest.raises(wl.Error, match="text is too short"):
        wt.evaluate(model, ids[:50], [], **SIZES)
    with pytest.raises(wl.Error, match=r"too short \(brief\)"):
        wt.evaluate(model, {"long": ids, "brief": ids[:50]}, [], **SIZES)
