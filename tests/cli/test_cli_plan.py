import json
import re
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
MACHINE = ROOT / "tests" / "golden" / "machine-v1.json"
CONFIG = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
FETCH = ("plan", "fetch", "--model", "config.json", "--tokens", "8k")


@pytest.fixture(autouse=True)
def _config(cli):
    cli.write("config.json", json.dumps(CONFIG).encode())


def test_probe_saves_what_plan_reads(cli):
    said = cli.run("probe", "--disk", ".", "--out", "here.json").stdout
    assert "The bottleneck is" in said
    assert sorted(path.name for path in cli.folder.iterdir()) == ["config.json", "here.json"]
    machine = json.loads(cli.read("here.json"))
    inputs = cli.json(*FETCH, "--machine", "here.json", "--link", "disk")["inputs"]
    speed = (machine["gpu"] or machine["cpu"])["flops_per_second"]
    assert inputs["flops_per_second"] == {"value": speed, "origin": "measured"}
    assert inputs["link"] == {"value": machine["disk"]["bytes_per_second"], "origin": "measured"}
    assert {each["codec"] for each in machine["cpu"]["attention"]} == {"raw", "fixed:4", "fixed:8"}
    split = cli.json("plan", "split", *FETCH[2:], "--machine", "here.json", "--memory", "80GiB")
    assert split["inputs"]["python_layer"] == {
        "value": machine["python_layer_seconds"],
        "origin": "scaled from a core's measured speed",
    }
    cli.fails("probe", "--disk", "absent", "--out", "here.json", cause="absent")


@pytest.mark.parametrize("model", ["config.json", "."])
def test_a_plot_does_not_replace_an_input(cli, model):
    cli.fails("plan", "batch", "--model", model, "--plot", "config.json", cause="same", status=2)


def test_comments_may_hold_anything(cli):
    wanted = cli.json(*FETCH, "--link", "1GB/s")
    noted = b'{/* 24" ]] */ "a": NaN, // "\r\n' + cli.read("config.json")[1:]
    cli.write("config.json", noted)
    assert cli.json(*FETCH, "--link", "1GB/s") == wanted


def test_the_golden_machine_file_opens(cli):
    inputs = cli.json(*FETCH, "--machine", MACHINE, "--link", "host", "--codec", "lossless")[
        "inputs"
    ]
    found = [inputs[name]["value"] for name in ("processors", "link", "lossless_decoding")]
    assert found == [2, 12e9, 500e9]
    later = json.loads(MACHINE.read_text()) | {"widelane_machine": 2}
    cli.write("later.json", json.dumps(later).encode())
    cli.fails(*FETCH, "--machine", "later.json", cause="later version")


def test_offloading_goes_by_the_measured_attention(cli):
    question = (
        "--model",
        "config.json",
        "--tokens",
        "32k",
        "--machine",
        MACHINE,
        "--gpus",
        "1",
        "--workers",
        "1",
    )
    for codec, rate in (("raw", 4e10), ("fixed:4", 1.2e11)):
        answer = cli.json("plan", "offload", *question, "--codec", codec)
        assert answer["inputs"]["attention"] == {"value": rate, "origin": "measured"}
        design = answer["offload"]
        assert design["tokens_per_second"] == pytest.approx(rate / 2**32, rel=0.05)
        assert design["call"].endswith(f'["cpu"], "{codec}", overlap=True)')


def test_the_manuals_examples_print_what_it_says(cli):
    manual = (ROOT / "docs" / "planning.md").read_text().replace("\\\n", "")
    examples = re.findall(r"^\$ widelane (plan .*)\n((?:[^$`].*\n)*)", manual, re.MULTILINE)
    assert len(examples) >= 5
    for command, shown in examples:
        printed = cli.run(*shlex.split(command)).stdout.split()
        for line in shown.splitlines():
            assert " ".join(line.removesuffix("...").split()) in " ".join(printed)


@pytest.mark.parametrize("question", ["fetch", "batch", "offload", "split"])
def test_the_examples_in_the_help_run(cli, question):
    examples = cli.run("plan", question, "--help").stdout.partition("Examples:")[2]
    for example in examples.strip().splitlines():
        assert "modelled" in cli.run(*shlex.split(example)[1:]).stdout


@pytest.mark.parametrize(
    "dress",
    [
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: ("\r\n" + text.replace(", ", ",\r\n\r\n")).encode(),
        lambda text: text.replace("{", '{"limit": [0.0, Infinity], "x": NaN, ').encode(),
    ],
)
def test_files_as_people_have_them(cli, dress):
    cli.write("modèle un/config.json", dress(json.dumps(CONFIG)))
    clean = cli.json(*FETCH, "--link", "12.5GB/s", "--gpu", "RTX 4090")
    typed = ("--tokens", "8,192", "--link", "100 Gbit/s", "--gpu", "rtx-4090")
    dressed = cli.json("plan", "fetch", "--model", "modèle un", *typed)
    assert dressed == clean


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--link 100", "--link"),
        ("--link 100G", "--link"),
        ("--link 0Gbps", "--link"),
        ("--link=-1GB/s", "--link"),
        ("--link 1GB/s --gpu H1000", "H100"),
        ("--link 1GB/s --tflops 0", "--tflops"),
        ("--link 1GB/s --tflops nan", "--tflops"),
        ("--link 1GB/s --memory 24", "--memory"),
        ("--link 1GB/s --codec bounded:0.1", "--ratio"),
        ("--link disk", "no link to a disk"),
        ("--machine hgx-h300", "hgx-h200"),
        ("--link 1GB/s --gpu 0x4090", "--gpu"),
        ("--link 1GB/s --gpu 9999x4090", "4096"),
        ("--link 1GB/s --gpu 4090+", "--gpu"),
        ("--link 1GB/s --gpu 4060Ti8GB", "RTX 4060 Ti 16GB"),
        ("--link 1GB/s --gpu 2x4090 --lanes 16,4,4", "each of the 2 cards"),
        ("--link 1GB/s --gpu 2x4090 --lanes 12", "1, 2, 4, 8 or 16"),
        ("--link 1GB/s --host-memory 64", "--host-memory"),
        ("--machine absent.json", "not a file"),
        ("", "--link is required"),
    ],
)
def test_bad_options_are_refused_by_name(cli, options, cause):
    cli.fails(*FETCH, *options.split(), cause=cause, status=2)


def test_a_model_that_does_not_fit_says_by_how_much(cli):
    cli.fails("plan", "batch", "--model", ".", "--memory", "10GiB", cause="5.208 GiB more")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "config.json"),
        (b"[" * 100_000, "deep"),
        (b" " * (17 << 20), "16 MiB"),
        (b"[]", "object"),
    ],
    ids=["empty", "nested", "huge", "list"],
)
def test_broken_files(cli, data, cause):
    cli.write("config.json", data)
    cli.fails(*FETCH, "--link", "1GB/s", cause=cause)
