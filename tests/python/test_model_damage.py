"""The whole way on real models, from the command line, with texts that ship with the project.

The profiles come from a few thousand tokens, so the limits here are looser than a user's results.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import widelane.transformers as wt

ROOT = Path(__file__).parents[2]
SMOLLM2, GPT2 = "HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"
BUILD = os.environ.get("WIDELANE_BUILD_DIR")
PROGRAM = (Path(BUILD).resolve() / "bin" if BUILD else Path(sys.executable).parent) / "widelane"
LICENCE = " ".join((ROOT / "LICENSE").read_text().split())


def widelane(*arguments):
    result = subprocess.run(
        [PROGRAM, *arguments, "--device-map", "cpu"],
        env=os.environ | {"WIDELANE_PYTHON": sys.executable},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    return result


@pytest.fixture(scope="module", params=[SMOLLM2, GPT2])
def calibrated(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calibrated")
    # Python's manual is English that every machine with Python has.
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics[name] for name in sorted(topics)).split())
    (folder / "calibration.txt").write_text(text)
    (folder / "evaluation.txt").write_text(LICENCE)
    profile = folder / "model.profile"
    result = widelane(
        *("calibrate", "--model", request.param, "--text", folder / "calibration.txt"),
        *("--out", profile, "--tokens", "1800", "--pp", "12", "--json"),
    )
    assert "warning: the text is too short" in result.stderr
    assert json.loads(result.stdout)["bytes"] == profile.stat().st_size
    return request.param, profile, folder


def test_calibrated_does_less_damage_than_int4_in_half_the_bits(calibrated):
    name, profile, folder = calibrated
    result = widelane(
        *("evaluate", "--model", name, "--text", folder / "evaluation.txt", "--profile", profile),
        *("--codec", "lossless", "fixed:4", "fixed:6", "calibrated:1.75", "--windows", "2"),
        *("--prefix", "384", "--tail", "96", "--facts", "6"),
        *("--plot", folder / "damage.svg", "--json"),
    )
    found = {row["codec"]: row for row in json.loads(result.stdout)["results"]}
    assert found["lossless"] | {"codec": "raw", "bits": 0} == found["raw"] | {"bits": 0}
    assert (found["raw"]["kl"], found["raw"]["top1"], found["raw"]["perplexity_change"]) == (
        0,
        1,
        0,
    )
    assert found["lossless"]["bits"] < found["raw"]["bits"] == pytest.approx(16, abs=0.05)
    for bits, most in ((4, 0.006), (6, 0.0006)):
        assert 0 < found[f"fixed:{bits}"]["kl"] <= most
        assert found[f"fixed:{bits}"]["bits"] <= bits + 0.6
    assert found["calibrated:1.75"]["bits"] < found["int4"]["bits"] / 2
    assert 0 < found["calibrated:1.75"]["kl"] < found["int4"]["kl"]
    assert found["raw"]["recall"] > 0
    words = set(ElementTree.parse(folder / "damage.svg").getroot().itertext())
    assert {"calibrated", "fixed", "fp8", "int4"} <= words


def test_text_of_every_kind_takes_less_damage_than_from_int4(calibrated):
    name, profile, _ = calibrated
    result = widelane(
        *("evaluate", "--model", name, "--profile", profile, "--codec", "calibrated:1.75"),
        *("--windows", "1", "--prefix", "192", "--tail", "48", "--facts", "0", "--json"),
    )
    *_, int4, ours = json.loads(result.stdout)["results"]
    assert len(ours["by_text"]) == 6
    for kind, own in ours["by_text"].items():
        assert 0 < own["kl"] < int4["by_text"][kind]["kl"], kind
    assert ours["kl"] < ours["worst_kl"]


def test_another_process_goes_on_from_a_dump(calibrated, run_python):
    name, profile, folder = calibrated
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = f"The ship was named Aurora Borealis. {LICENCE[:600]}.\nThe ship was named"
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    with torch.no_grad():
        cache = model(ids[:, :-4]).past_key_values
    (folder / "cache").write_bytes(
        wt.dump_cache(cache, model, ids[:, :-4], "calibrated:2", profile=profile)
    )
    run_python(f"""
        import pathlib, torch, transformers as tf
        import widelane.transformers as wt

        model = tf.AutoModelForCausalLM.from_pretrained({name!r}, dtype=torch.float32)
        data = pathlib.Path({str(folder / "cache")!r}).read_bytes()
        cache = wt.load_cache(data, model, profile={str(profile)!r})
        out = model.generate(torch.tensor({ids.tolist()}), past_key_values=cache, max_new_tokens=3)
        text = tf.AutoTokenizer.from_pretrained({name!r}).decode(out[0, -3:])
        assert text.startswith(" Aurora Bore"), text
    """)


def test_fixed_leaves_the_hidden_state_at_a_split_alone():
    model = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    ids = AutoTokenizer.from_pretrained(SMOLLM2)(LICENCE, return_tensors="pt").input_ids
    results = wt.evaluate(model, ids, ["fixed:4", "fixed:6"], split=15, windows=1, prefix=256)
    for result, bits, most in zip(results[-2:], (4, 6), (0.006, 0.0006), strict=True):
        assert 0 < result.kl <= most
        assert result.bits <= bits + 0.6
