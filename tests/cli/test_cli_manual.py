"""Each page's commands run as written, on a tiny model and on servers of the test's own."""

import importlib.util
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers as tf
from cli_runner import PROGRAM
from manual import blocks, localised, pages_with
from pools import CLIENT, SERVER, Process, Server, eventually, free_port, listens
from safetensors.torch import save_file
from test_cli_plan import CONFIG
from tiny_models import make_model

import widelane as wl

# Commands that are skipped here. .ci/run and tests/install run the build tools, and tests/vllm runs
# vLLM.
ELSEWHERE = ("make ", "git ", "pip ", "cmake ", "vllm ", "FLAG=", "WIDELANE_COLLECTIVES=")
SERVERS = ("valkey-server ", "mooncake_master ")
TRAIN = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(torch.randn(1 << 16))
dist.destroy_process_group()
"""


def commands_of(page):
    typed = [re.findall(r"^\$ (.*)", block, re.MULTILINE) for block in blocks(page, "console")]
    lines = [block.replace("\\\n", "").splitlines() for block in blocks(page, "sh")]
    # test_cli_plan.py runs the planner's dialogues, and compares what they print.
    lines += typed if page != "planning" else []
    return [line for block in lines for line in block if line.startswith("widelane ")]


def test_no_block_is_left_out():
    for page in pages_with("sh"):
        for block in blocks(page, "sh"):
            assert block.startswith(("widelane ", *ELSEWHERE, *SERVERS)), block


@pytest.fixture
def shell(cli):
    def run(command):
        path = f"{PROGRAM.parent}:{sys.prefix}/bin:{os.environ['PATH']}"
        own = {"PATH": path, "WIDELANE_PYTHON": sys.executable, "GLOO_SOCKET_IFNAME": "lo"}
        result = subprocess.run(
            ["bash", "-e", "-c", command],
            cwd=cli.folder,
            env=os.environ | own,
            capture_output=True,
            text=True,
            timeout=600,
            check=False,
        )
        assert result.returncode == 0, f"{command}\n{result.stderr}"
        return result.stdout + result.stderr

    return run


@pytest.mark.parametrize("page", list(filter(commands_of, pages_with("(?:sh|console)"))))
def test_the_commands(cli, shell, page):
    make_model("llama-3.1", vocab_size=384, num_hidden_layers=2).save_pretrained(
        cli.folder / "tiny"
    )
    tf.ByT5Tokenizer().save_pretrained(cli.folder / "tiny")
    text = "".join(topics.values()).encode("ascii", "ignore")
    for name in ("kv", "hidden"):
        save_file({"x": torch.randn(3, 384, 64).bfloat16()}, cli.folder / f"{name}.safetensors")
    cli.write("book.txt", text[:50_000])
    cli.write("other.txt", text[50_000:100_000])
    cli.write("config.json", json.dumps(CONFIG).encode())
    cli.write("trace.jsonl", b'{"timestamp": 0, "input_length": 700, "hash_ids": [0, 1]}\n')
    cli.write("serve.py", b"import torch; torch.nn.Linear(8, 8)(torch.ones(8))")
    cli.write("train.py", TRAIN.encode())
    wl.Store([f"disk:{cli.folder}"]).close()
    with Server(cli.folder) as pool:
        places = {"HuggingFaceTB/SmolLM2-135M-Instruct": "./tiny", "/mnt/nvme": "."}
        places |= {"/var/cache/kv": ".", "valkey://127.0.0.1:6379": pool.url}
        places |= {"--standalone": "--standalone --local-addr=127.0.0.1"}
        places |= {"--devices 0,1": "--devices " + ("0,0" if torch.cuda.is_available() else "cpu")}
        # These options only make the commands quicker.
        places |= {"--plot damage": "--windows 1 --facts 4 --plot damage"}
        places |= {"--out smollm2": "--tokens 4000 --out smollm2"}
        places |= {"widelane bench --report": "widelane bench --report --devices cpu"}
        places |= {"widelane bench": "widelane bench --size 1MiB"}
        for command in commands_of(page):
            assert shell(localised(command, places))


def test_the_pool_and_the_cluster(cli, shell):
    (block,) = (b for b in blocks("store", "sh") if b.startswith("valkey-server"))
    alone, _, cluster = localised(block, {"valkey-server": SERVER, "valkey-cli": CLIENT}).partition(
        "\n"
    )
    port = free_port()
    with Process([*shlex.split(alone), "--port", port], port, cli.folder):
        cli.run("store", "stats", f"valkey://127.0.0.1:{port}")

    ports = {named: free_port() for named in ("7001", "7002", "7003")}
    buses = " ".join(f"[{port}]={free_port()}" for port in ports.values())
    places = ports | {"--daemonize": "--cluster-port ${bus[$port]} --daemonize"}
    try:
        shell(f"bus=({buses})\n{localised(cluster, places)}")
        eventually(lambda: "state:ok" in shell(f"{CLIENT} -p {ports['7001']} cluster info"))
        cli.run("store", "stats", f"valkey://127.0.0.1:{ports['7002']}")
    finally:
        for port in ports.values():
            shell(f"{CLIENT} -p {port} shutdown nosave || true")


def test_mooncakes_master(cli, shell):
    (block,) = (b for b in blocks("store", "sh") if "mooncake_master" in b)
    port = free_port()
    program, *options = shlex.split(localised(block.splitlines()[1], {"50051": port}))
    admin = free_port()
    master = Path(importlib.util.find_spec("mooncake").origin).with_name(program)
    with Process([master, *options, f"--metrics_port={admin}"], port, cli.folder):
        eventually(lambda: listens(admin))
        assert shell(f"widelane store stats 'mooncake://127.0.0.1:{port}?admin={admin}'")
