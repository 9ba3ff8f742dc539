import os
import re

import pytest
from cli_inputs import entry, flipped, normal, safetensors_of
from pack_records import FRAME, read_records
from safetensors.numpy import save

FILE = save({"keys": normal(100, 64)})


@pytest.fixture(autouse=True)
def _files(cli):
    cli.write("in", FILE)
    cli.run("pack", "in", "packed")


@pytest.mark.parametrize("command", ["pack", "unpack", "inspect", "bench"])
def test_help_has_an_example_and_json(cli, command):
    assert command in cli.run("--help").stdout
    text = cli.run(command, "--help").stdout
    assert f"Examples:\n  widelane {command} " in text
    assert "--json" in text


def test_version(cli):
    assert re.fullmatch(r"widelane \d+\.\d+\.\d+\n", cli.run("--version").stdout)


def test_no_subcommand_shows_the_help(cli):
    assert "inspect" in cli.run(status=2).stderr


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("squeeze in", "squeeze"),
        ("pack in", "OUT is required"),
        ("pack in out extra", "extra"),
        ("pack in out --fast", "--fast"),
        ("pack in out --codec", "--codec"),
        ("pack in out --codec zstd", "zstd"),
        ("pack in out --codec fixed", "2 to 8 bits"),
        ("pack in out --codec fixed:1", "2 to 8 bits"),
        ("pack in out --codec fixed:9", "2 to 8 bits"),
        ("pack in out --codec fixed:4.5", "2 to 8 bits"),
        ("pack in out --dtype float7", "float7"),
        ("pack in out --channel-axis C", "whole number"),
        ("pack in out --threads 0", "from 1 to 1024"),
        ("pack in ./in", "same file"),
        ("unpack packed packed", "same file"),
        ("unpack packed out --codec raw", "--codec"),
        ("inspect", "FILE is required"),
    ],
)
def test_bad_usage_exits_with_2(cli, line, cause):
    cli.fails(*line.split(), cause=cause, status=2)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("pack absent out", "cannot open absent: No such file"),
        ("pack in absent/out", "cannot write absent/out: No such file"),
        ("pack in .", "Is a directory"),
        ("pack packed out", "a pack already"),
        ("unpack in packed", "not a pack"),
    ],
)
def test_a_wrong_file_exits_with_1(cli, line, cause):
    cli.fails(*line.split(), cause=cause)


def test_a_pipe_is_refused_as_input(cli):
    os.mkfifo(cli.folder / "pipe")
    cli.fails("pack", "pipe", "out", cause="not a regular file")


def test_paths_with_spaces_and_accents(cli):
    cli.write("mes données/clés 1.safetensors", FILE)
    result = cli.run("pack", "mes données/clés 1.safetensors", "mes données/ü 2.wl")
    assert result.stdout.startswith("mes données/ü 2.wl: 1 tensor, ")
    assert result.stderr == ""
    cli.run("unpack", "--", "mes données/ü 2.wl", "-模型" + "x" * 240)
    assert cli.read("-模型" + "x" * 240) == FILE


@pytest.mark.parametrize("options", [["--threads", 1], ["--threads", 5], ["--codec", "auto"]])
def test_options_that_leave_the_pack_as_it_is(cli, options):
    cli.run("pack", "in", "other", *options)
    assert cli.read("other") == cli.read("packed")


@pytest.mark.parametrize("option", ["--channel-axis=2", "--dtype=bf16"])
def test_an_option_without_effect_is_mentioned(cli, option):
    assert f"{option.split('=')[0]} had no effect" in cli.run("pack", "in", "out", option).stderr


def test_json_reports(cli):
    size = len(cli.read("packed"))
    whole = {"kind": "pack", "container": "safetensors", "codec": "lossless", "members": []}
    whole |= {"bytes": len(FILE), "packed_bytes": size, "ratio": len(FILE) / size, "verified": True}
    assert cli.json("unpack", "packed", "out") == whole

    report = cli.json("inspect", "packed", "--verify")
    (tensor,) = report.pop("tensors")
    assert report == whole
    assert tensor.pop("ratio") == 25600 / tensor.pop("packed_bytes")
    assert tensor == {
        "name": "keys",
        "member": None,
        "codec": "lossless",
        "exact": True,
        "dtype": "float32",
        "shape": [100, 64],
        "bytes": 25600,
    }


@pytest.mark.parametrize(("name", "codec"), [("in", "none"), ("packed", "lossless")])
def test_inspect_prints_a_table(cli, name, codec):
    titles, row, summary = cli.run("inspect", name).stdout.splitlines()
    assert titles.split() == ["tensor", "codec", "dtype", "shape", "bytes", "packed", "ratio"]
    assert row.split()[:6] == ["keys", codec, "float32", "[100,", "64]", "25600"]
    assert "safetensors, 1 tensor" in summary


def test_inspect_reads_a_frame(cli):
    (frame,) = (r.payload for r in read_records(cli.read("packed")) if r.type == FRAME)
    cli.write("frame", frame)
    report = cli.json("inspect", "frame", "--verify")
    assert (report["kind"], report["tensors"][0]["shape"]) == ("frame", [100, 64])
    cli.fails("pack", "frame", "out", cause="a single frame")
    cli.write("frame", flipped(frame, -100))
    cli.fails("inspect", "frame", "--verify", cause="checksum")


def test_a_name_cannot_drive_the_terminal(cli):
    cli.write("in", safetensors_of({"é\x1b[2J\n": entry(0, 1)}, b"a"))
    assert "é\\x1b[2J\\x0a" in cli.run("inspect", "in").stdout
    cli.refuses(safetensors_of({"\x1b[2J\n": 1}), "'\\x1b[2J\\x0a'")
