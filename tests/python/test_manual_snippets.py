"""Each page's Python runs as it is written, on a tiny model. Without a GPU, "cuda" is the CPU."""

import subprocess
import sys
import time

import pytest
import torch
import transformers as tf
from manual import blocks, localised, pages_with
from pools import Server
from test_examples import TORCHRUN
from tiny_models import cache_of, make_model, profile_of, random_ids
from tokenizers import Tokenizer, models, pre_tokenizers

import widelane as wl
import widelane.transformers as wt

# What holds once a page's snippets have run.
OUTCOMES = {
    "README": "there.shape == kv.shape and frame.ratio > 1.4",
    "engines": "scheduler.find(other).tokens == 16",
    "kv-caches": "out.shape[1] > ids.shape[1] and cache.widelane_lossy",
    "planning": "len(set(steps)) > 1",
    "python": "all((a - b).norm() < 0.15 * a.norm() for a, b in zip(tensors, outputs))",
    "store": "wt.load_prefix(store, model, out, policy='fetch')[1] > ids.shape[1]",
}
# The same for the guides whose examples are whole programs, and so are given no names.
GUIDES = {
    "attention": "handle.link_bytes > 0 and out.sequences.shape == (1, 1208)",
    "offloading": "cache.host_bytes > 0 and all(p.grad is not None for p in model.parameters())",
    "splitting": "attached.statistics and len(logits) == 4 and logits.isfinite().all()",
    "weights": "handle.statistics.model_bytes and large(out).logits.equal(model(out).logits)"
    " and large.generation_config.pad_token_id == 7",
    "video": "error < 0.1 and (shown.int() - picture.int()).abs().max() < 4",
}


class Steps(list):
    def __bool__(self):
        return len(self) < 30


def test_no_page_is_left_out():
    assert set(pages_with("python")) == {*OUTCOMES, *GUIDES, "distributed"}


@pytest.mark.parametrize("page", OUTCOMES)
def test_in_one_process(page, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    model = make_model("llama-3.1").to(device)
    ids = random_ids(1, 40).to(device)
    profile_of("llama-3.1").save(tmp_path / "profile")
    model.save_pretrained(tmp_path / "model")
    tf.ByT5Tokenizer().save_pretrained(tmp_path / "model")
    steps = Steps()
    model.generation_config.max_new_tokens = 4
    given = {"wl": wl, "wt": wt, "torch": torch, "time": time, "model": model, "ids": ids}
    given |= {"inputs": {"input_ids": ids}, "batch": ids, "example": ids}
    given |= {"cache": cache_of(model, ids), "kv": torch.randn(2, 64, 64, device=device)}
    given |= {"work": steps, "steps": steps, "step": steps.append}
    with Server(tmp_path) as pool:
        places = {"smollm2.profile": tmp_path / "profile", "/var/cache/kv": tmp_path}
        names = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B")]
        places |= dict.fromkeys([*names, "model.wl"], tmp_path / "model")
        places |= {"valkey://127.0.0.1:6379": pool.url}
        places |= dict.fromkeys(('"cuda"', '"cuda:0"', '"cuda:1"'), f'"{device}"')
        for snippet in blocks(page, "python"):
            exec(localised(snippet, places), given)
        assert eval(OUTCOMES[page], given)
        if "store" in given:
            given["store"].close()


@pytest.fixture
def stand_in(tmp_path):
    """Returns a function that points a guide's example at a tiny model and at a device."""
    model = make_model("llama-3.1")
    model.generation_config = tf.GenerationConfig(pad_token_id=7)  # config.json does not say so.
    model.save_pretrained(tmp_path)
    words = {word: i for i, word in enumerate(["<pad>", "?", "quick", "fox", "lazy", "dog"])}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tf.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    places = {f"HuggingFaceTB/SmolLM2-{size}-Instruct": tmp_path for size in ("135M", "1.7B")}
    devices = ('"cuda"', '"cuda:0"', '"cuda:1"')
    return lambda code, device: localised(code, places | dict.fromkeys(devices, f'"{device}"'))


@pytest.mark.parametrize("page", GUIDES)
def test_a_guide_in_one_process(page, device, stand_in):
    names = {}
    for snippet in blocks(page, "python"):
        if "init_process_group" not in snippet:
            exec(stand_in(snippet, device), names)
    assert eval(GUIDES[page], names)


def run_among(ranks, script, folder, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # transformers takes a card for each rank.
    (folder / "script.py").write_text(script)
    command = [sys.executable, *TORCHRUN, f"--nproc-per-node={ranks}", folder / "script.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_workers_in_other_processes(stand_in, tmp_path, monkeypatch):
    _, program = blocks("attention", "python")
    script = stand_in(program, "cpu") + "if 'out' in globals(): print(out.shape)"
    assert "[1, 1208]" in run_among(3, script, tmp_path, monkeypatch)


# These lines go before and after the fragments that follow distributed.md's first program.
BEFORE = """
split, ids = model, inputs.input_ids[:, :40]
model = AutoModelForCausalLM.from_pretrained(name)
hidden, tensor = torch.full((2, 99), dist.get_rank() + 1.0)
outputs = [torch.empty(99), torch.empty(99)]
"""
AFTER = """
model(ids, labels=ids).loss.backward()
torch.testing.assert_close(split(ids).logits, model.module(ids).logits, rtol=0, atol=1e-3)
assert [t[0] for t in (hidden, *outputs, tensor)] == [1, 1, 2, 3]
del model  # It keeps gloo's threads alive, and one that outlives Python can abort the process.
"""


def test_collectives_and_the_hook(stand_in, tmp_path, monkeypatch):
    program, *fragments = blocks("distributed", "python")
    start, ending, _ = stand_in(program, "cpu").partition("dist.destroy_process_group()")
    run_among(2, start + BEFORE + "".join(fragments) + AFTER + ending, tmp_path, monkeypatch)
