"""Every call that the planner prints runs as it is, but for the devices that this machine lacks.

tests/vllm/test_engines.py starts the real vLLM with one of the shell commands.
"""

import json
import os
import re
import subprocess
import sys
import textwrap

import pytest
import torch
import transformers
from manual import localised
from pools import Server
from test_examples import TORCHRUN
from tiny_models import make_model, profile_of

from widelane import plan


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("plan") / 'Zoë\'s "model" $HOME \\n'
    sizes = {
        "hidden_size": 256,
        "intermediate_size": 1024,
        "head_dim": 64,
        "num_hidden_layers": 12,
        "initializer_range": 0.02,
    }
    make_model("llama-3.1", **sizes).bfloat16().save_pretrained(path)
    return path


def run(answer, call, device, **places):
    """Runs the answer's set-up and one of its calls, and returns their variables."""
    setup = textwrap.dedent(re.search(r"start with:\n((?:    .*\n)+)", str(answer))[1])
    places = {f'"cuda:{index}"': f'"{device}"' for index in range(8)} | places
    if str(device) == "cpu":
        # Without a device, offload_weights takes a GPU if the machine has one.
        call = re.sub(r'(offload_weights\(model, "\w+", "[\w:]+")\)', r'\1, device="cpu")', call)
    exec(setup, names := {})
    exec(localised(call, places), names)
    return names


def logits(names):
    model = names["model"]
    with torch.no_grad():
        return model(torch.arange(1, 65, device=model.device)[None]).logits.float()


def is_command(call):
    return "vllm serve" in call


def test_split(folder, device):
    size = plan.split(folder)["inputs"]["weight_bytes"]["value"]
    answer = plan.split(folder, tokens=64, output_tokens=1, gpus=3, memory=int(0.7 * size))
    wanted = logits(run(answer, 'model.to("cuda:0")', device))
    rows = [row for row in answer["options"] if not is_command(row["call"])]
    assert {row["split"] for row in rows} == {"streamed weights", "layers"}
    assert any(row["host_bytes"] for row in rows)
    for row in rows:
        found = logits(run(answer, row["call"], device))
        most = 0.5 if "fixed" in row["codec"] else 0
        assert (found - wanted).norm() <= most * wanted.norm(), row


@pytest.mark.parametrize(
    "options",
    [
        {"gpu": "4090"},
        {"machine": "4090+2x3060", "worker": "3060", "workers": 2, "codec": "fixed:8"},
    ],
)
def test_offload(folder, device, options):
    answer = plan.offload(folder, **options)
    wanted = logits(run(answer, 'model.to("cuda:0")', device))
    names = run(answer, answer["offload"]["call"], device, **{'"cuda:2"': '"cpu"'})
    assert hasattr(names["model"].get_decoder(), "widelane_attention")
    assert (logits(names) - wanted).norm() <= 0.03 * wanted.norm()


def test_offload_to_other_ranks(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    answer = plan.offload(folder, gpu="4090", worker="3060", workers=1, link="100Gbps")
    call = localised(answer["offload"]["call"], {'"cuda:0"': '"cpu"'})
    (tmp_path / "job.py").write_text(f"{answer['setup']}\n{call}\ndist.destroy_process_group()\n")
    ranks = re.search(r"with (\d+) ranks", call)[1]
    command = [sys.executable, *TORCHRUN, f"--nproc-per-node={ranks}", tmp_path / "job.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("link", "codec"), [("host", "raw"), ("NVMe", "fixed:4"), ("1GB/s", "calibrated:1.5")]
)
def test_fetch(link, codec, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    make_model("llama-3.1").save_pretrained("model")
    profile_of("llama-3.1").save("model.profile")
    answer = plan.fetch("model", tokens=512, gpu="4090", link=link, codec=codec)
    with Server(tmp_path) as pool:
        places = {"valkey://127.0.0.1:6379": pool.url}
        run(answer, answer["calls"]["recompute"], "cpu")
        for way in ("fetch", "both"):
            names = run(answer, answer["calls"][way], "cpu", **places)
            assert (names["reused"], names["cache"].get_seq_length()) == (0, 0)
            names["store"].close()


def test_a_model_that_takes_pictures_is_loaded_whole(tmp_path):
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    config = transformers.LlavaConfig(
        text_config=transformers.LlamaConfig(**sizes),
        vision_config=transformers.CLIPVisionConfig(**sizes),
    )
    transformers.LlavaForConditionalGeneration(config).save_pretrained(tmp_path)
    answer = plan.split(tmp_path)
    model = run(answer, "", "cpu")["model"]
    assert answer["inputs"]["weight_bytes"]["value"] == sum(
        weight.nbytes for weight in model.parameters()
    )


def test_batch():
    answer = plan.batch("mlp", gpu="T4", latency="5ms")
    exec(answer["call"], names := {})
    assert names["tuner"].batch == answer["best_batch"]


def test_a_shell_passes_on_the_models_name_as_it_is(folder, tmp_path):
    shown = "[os.getenv('WIDELANE_COLLECTIVES'), *sys.argv[1:]]"
    echo = f"import json, os, sys; print(json.dumps({shown}))"
    (tmp_path / "vllm").write_text(f"#!{sys.executable}\n{echo}")
    (tmp_path / "vllm").chmod(0o700)
    rows = [row for row in plan.split(folder)["options"] if is_command(row["call"])]
    assert {row["split"] for row in rows} == {"one card", "tensor parallel"}
    for row in rows:
        printed = subprocess.check_output(
            row["call"], shell=True, env=os.environ | {"PATH": str(tmp_path)}
        )
        codec, verb, name, *_ = json.loads(printed)
        assert (verb, name) == ("serve", str(folder))
        assert codec == (row["codec"] if row["gpus"] > 1 else None)
