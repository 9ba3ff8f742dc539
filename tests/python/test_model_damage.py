"""bench/damage.py's measure, on one window of a text that ships with the project."""

import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

ROOT = Path(__file__).parents[2]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

damage = SimpleNamespace(**runpy.run_path(str(ROOT / "bench/damage.py")))


@pytest.fixture(scope="module")
def model_and_ids():
    text = " ".join((ROOT / "LICENSE").read_text().split())
    ids = AutoTokenizer.from_pretrained(MODEL)(text, return_tensors="pt").input_ids
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32), ids


@pytest.mark.parametrize(
    ("prepare", "tokens"),
    [(damage.after_cache, damage.PREFIX + damage.TAIL), (damage.after_split, damage.SPLIT_TOKENS)],
    ids=["cache", "split"],
)
@torch.inference_mode()
def test_fixed_leaves_a_real_models_predictions_alone(model_and_ids, prepare, tokens):
    model, ids = model_and_ids
    logits = prepare(model, ids[:, :tokens])
    reference = logits(damage.Tally(damage.by_codec("lossless")))
    for bits, most in ((4, 0.006), (6, 0.0006)):
        tally = damage.Tally(damage.by_codec(f"fixed:{bits}"))
        tally.compare(reference, logits(tally))
        assert 0 < tally.divergences[0] <= most
        assert 8 * tally.bytes / tally.values <= bits + 0.6
