"""Each page's Python runs as it is written, on a tiny model. Without a GPU, "cuda" is the CPU."""

import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest
import torch
from manual import blocks, localised, pages_with
from pools import Server
from test_examples import TORCHRUN
from tiny_models import cache_of, make_model, profile_of, random_ids

import widelane as wl
import widelane.transformers as wt

# What holds once a page's snippets have run.
OUTCOMES = {
    "README": "there.shape == kv.shape and frame.ratio > 1.4",
    "attention": "generated",
    "engines": "scheduler.find(other).tokens == 16",
    "kv-caches": "generated and cache.widelane_lossy",
    "offloading": "generated and all(p.grad is not None for p in model.parameters())",
    "planning": "len(set(steps)) > 1",
    "python": "all((a - b).norm() < 0.15 * a.norm() for a, b in zip(tensors, outputs))",
    "splitting": "model(ids).logits.isfinite().all()",
    "store": "wt.load_prefix(store, model, out, policy='fetch')[1] > ids.shape[1]",
    "weights": "generated and handle.statistics.model_bytes and large(ids).logits.isfinite().all()",
    "video": "shown.shape == picture.shape and len(data) > 0",
}
AMONG_RANKS = {"attention": slice(1, None), "distributed": slice(None)}


class Steps(list):
    def __bool__(self):
        return len(self) < 30


def test_no_page_is_left_out():
    assert set(pages_with("python")) == OUTCOMES.keys() | AMONG_RANKS.keys()


@pytest.mark.parametrize("page", OUTCOMES)
def test_in_one_process(page, device, tmp_path):
    model = make_model("llama-3.1", **{"head_dim": 64} if page == "attention" else {}).to(device)
    ids = random_ids(1, 40).to(device)
    profile_of("llama-3.1").save(tmp_path / "profile")
    model.save_pretrained(tmp_path / "model")
    generated, steps = [], Steps()
    model.generation_config.max_new_tokens = 4

    def note(_, arguments, options):
        if options.get("past_key_values") is not None:
            generated.append(True)
        return (arguments, options | {"labels": arguments[0]}) if arguments else None

    model.register_forward_pre_hook(note, with_kwargs=True)
    pictures = torch.arange(2 * 64 * 64 * 3, device=device).view(2, 64, 64, 3).byte()
    given = {"wl": wl, "wt": wt, "torch": torch, "time": time, "model": model, "ids": ids}
    given |= {"inputs": {"input_ids": ids}, "batch": ids, "example": ids, "generated": generated}
    given |= {"cache": cache_of(model, ids), "kv": torch.randn(2, 64, 64, device=device)}
    given |= {"photos": pictures, "picture": pictures[0]}
    given |= {"work": steps, "steps": steps, "step": steps.append}
    with Server(tmp_path) as pool:
        places = {"smollm2.profile": tmp_path / "profile", "/var/cache/kv": tmp_path}
        places |= dict.fromkeys(
            ("HuggingFaceTB/SmolLM2-1.7B-Instruct", "model.wl"), tmp_path / "model"
        )
        places |= {"valkey://127.0.0.1:6379": pool.url}
        places |= dict.fromkeys(('"cuda"', '"cuda:0"', '"cuda:1"'), f'"{device}"')
        for snippet in blocks(page, "python")[: AMONG_RANKS.get(page, slice(None)).start]:
            exec(localised(snippet, places), given)
        assert eval(OUTCOMES[page], given)
        if "store" in given:
            given["store"].close()


PRELUDE = """
import torch, torch.distributed as dist, widelane.attention, widelane.transformers as wt
from tiny_models import make_model, random_ids
model, ids = make_model("llama-3.1"), random_ids(1, 40)
"""
# A DDP model keeps gloo's threads alive, and one that outlives Python can abort the process.
ENDING = """
del model
dist.destroy_process_group()
"""


def run_among(ranks, script, folder, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")
    (folder / "script.py").write_text(PRELUDE + script + ENDING)
    command = [sys.executable, *TORCHRUN, f"--nproc-per-node={ranks}", folder / "script.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_workers_in_other_processes(tmp_path, monkeypatch):
    (snippet,) = blocks("attention", "python")[AMONG_RANKS["attention"]]
    script = snippet.replace("...", "print(model.generate(ids, max_new_tokens=4).shape)")
    assert "[1, 44]" in run_among(3, script, tmp_path, monkeypatch)


def test_collectives_and_the_hook(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # transformers takes a card for each rank.
    make_model("llama-3.1").save_pretrained(tmp_path)
    start, *rest = blocks("distributed", "python")
    snippets = "".join(rest)
    before = f"""
        name = {str(tmp_path)!r}
        model = torch.nn.parallel.DistributedDataParallel(model)
        hidden, tensor = torch.full((2, 99), dist.get_rank() + 1.0)
        outputs = [torch.empty(99), torch.empty(99)]
    """
    after = """
        model(ids, labels=ids).loss.backward()
        torch.testing.assert_close(split(ids).logits, model.module(ids).logits, rtol=0, atol=1e-3)
        assert [t[0] for t in (hidden, *outputs, tensor)] == [1, 1, 2, 3]
    """
    ranked = re.sub(r"(.*)  # on rank (\d)", r"if dist.get_rank() == \2: \1", snippets)
    script = start + textwrap.dedent(before) + ranked + textwrap.dedent(after)
    run_among(2, script, tmp_path, monkeypatch)
