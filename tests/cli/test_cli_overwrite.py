"""An output never destroys a file by accident, and never changes one behind a link."""

import json
import os
import pty
import signal
import struct
import subprocess

import pytest
from cli_inputs import (
    INDEX,
    LFS_POINTER,
    members_of,
    normal,
    npy_of,
    npz_of,
    sparse_safetensors,
    zip_of,
)
from cli_runner import PROGRAM, contents
from safetensors.numpy import save

NEW = {
    "safetensors": save({"w": normal(64, 64)}),
    "npy": npy_of(normal(64, 64)),
    "npz": npz_of({"w": normal(64, 64)}),
}
OLD = {
    "safetensors": save({"v": normal(3)}),
    "npy": npy_of(normal(3)),
    "npz": npz_of({"v": normal(3)}),
    "text": b"notes\n",
    "config": b'{"hidden_size": 576}',
    "pointer": LFS_POINTER,
    # These begin as an npz or a safetensors file does.
    "zip": zip_of({"data.npy": npy_of(normal(3)), "thesis.tex": b"words"}),
    "torch": zip_of({"model/data.pkl": b""}),
    "token ids": struct.pack("<4Q", 2, 123, 5, 7),
}
SHARDS = {
    INDEX: json.dumps({"weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}).encode(),
    "1.safetensors": save({"a": normal(9)}),
    "2.safetensors": save({"b": normal(8)}),
}


@pytest.fixture(autouse=True)
def _files(cli):
    for kind, data in NEW.items():
        cli.write(kind, data)
        cli.run("pack", kind, f"{kind}.wl")
    for name, data in SHARDS.items():
        cli.write(f"shards/{name}", data)
    cli.run("pack", "shards", "shards.wl")


def test_pack_replaces_only_a_pack_or_an_empty_file(cli):
    for data in OLD.values():
        cli.write("out", data)
        cli.fails(
            "pack", "npy", "out", cause="out exists and is not a pack; pass --force", status=2
        )
        cli.run("pack", "npy", "out", "--force")
        assert cli.read("out") == cli.read("npy.wl")
    for data in (b"", cli.read("shards.wl"), cli.read("npz.wl")[:20]):
        cli.write("out", data)
        cli.run("pack", "npy", "out")
        assert cli.read("out") == cli.read("npy.wl")


@pytest.mark.parametrize("kind", NEW)
def test_unpack_replaces_only_its_own_kind_or_an_empty_file(cli, kind):
    contents_of = members_of if kind == "npz" else bytes
    for name, data in (OLD | {"pack": cli.read("shards.wl"), "empty": b""}).items():
        cli.write("out", data)
        if name in (kind, "empty"):
            cli.run("unpack", f"{kind}.wl", "out")
        else:
            cli.fails("unpack", f"{kind}.wl", "out", cause=f"{kind} file; pass --force", status=2)
            cli.run("unpack", f"{kind}.wl", "out", "--force")
        assert contents_of(cli.read("out")) == contents_of(NEW[kind])


@pytest.mark.parametrize(
    "data",
    [save({}), save({"v": normal(3)}, {"note": "x" * 5000}), NEW["safetensors"][:-9]],
    ids=["no tensors", "long metadata", "cut short"],
)
def test_an_unusual_safetensors_file_is_still_one(cli, data):
    cli.write("out", data)
    cli.run("unpack", "safetensors.wl", "out")
    assert cli.read("out") == NEW["safetensors"]


def test_an_npz_with_other_members_unpacks_twice(cli):
    for _ in range(2):
        assert members_of(cli.round_trip(OLD["zip"])[0]) == members_of(OLD["zip"])


@pytest.mark.parametrize("name", SHARDS)
def test_one_foreign_file_stops_all_the_shards(cli, name):
    cli.write(f"out/{name}", OLD["config"])
    cli.fails("unpack", "shards.wl", "out", cause=f"out/{name} exists and is not", status=2)
    for options in (["--force"], []):
        cli.run("unpack", "shards.wl", "out", *options)
        assert contents(cli.folder / "out") == SHARDS


def test_force_never_replaces_an_input(cli):
    (cli.folder / "soft").symlink_to("npy")
    (cli.folder / "hard").hardlink_to(cli.folder / "npy")
    (cli.folder / "here").symlink_to(".")
    for output in ("npy", "soft", "hard", "here/npy"):
        cli.fails("pack", "npy", output, "--force", cause="same file", status=2)
    cli.fails("pack", "shards", "shards/2.safetensors", "--force", cause="same file", status=2)
    cli.write("out/2.safetensors", cli.read("shards.wl"))
    cli.fails("unpack", "out/2.safetensors", "out", "--force", cause="same file", status=2)


@pytest.mark.parametrize("line", ["pack npy npz.wl", "unpack npy.wl npy"])
def test_a_read_only_output_needs_force(cli, line):
    (cli.folder / line.split()[-1]).chmod(0o444)
    cli.fails(*line.split(), cause="is read-only; pass --force", status=2)
    cli.run(*line.split(), "--force")


def test_a_read_only_input_is_packed_again_but_not_replaced_with_loss(cli):
    (cli.folder / "npy").chmod(0o444)
    for _ in range(2):
        cli.run("pack", "npy", "out.wl")
        cli.run("unpack", "out.wl", "out")
    cli.run("pack", "npy", "out.wl", "--codec", "fixed:4")
    cli.fails("unpack", "out.wl", "npy", cause="is read-only", status=2)


@pytest.mark.parametrize("make_link", [os.symlink, os.link])
@pytest.mark.parametrize("options", [[], ["--force"]])
def test_a_link_is_replaced_and_the_shared_file_stays(cli, make_link, options):
    blobs = {"pack": cli.read("npz.wl"), "weights": OLD["safetensors"]}
    for name, data in blobs.items():
        cli.write(f"blobs/{name}", data)
    (cli.folder / "snapshot").mkdir()
    (cli.folder / "latest").symlink_to("snapshot")
    for name, blob in [("p.wl", "pack"), ("one", "weights"), ("1.safetensors", "weights")]:
        make_link(cli.folder / "blobs" / blob, cli.folder / "snapshot" / name)
    cli.run("pack", "npy", "latest/p.wl", *options)
    cli.run("unpack", "safetensors.wl", "latest/one", *options)
    cli.run("unpack", "shards.wl", "latest", *options)
    assert contents(cli.folder / "blobs") == blobs
    written = {"p.wl": cli.read("npy.wl"), "one": NEW["safetensors"]}
    assert contents(cli.folder / "snapshot") == SHARDS | written


def test_a_link_is_judged_by_the_file_behind_it(cli):
    (cli.folder / "link").symlink_to("shards/2.safetensors")
    cli.fails("pack", "npy", "link", cause="is not a pack", status=2)


def test_a_broken_link_is_not_followed(cli):
    (cli.folder / "link").symlink_to("absent")
    cli.fails("unpack", "shards.wl", "link", cause="into a folder", status=2)
    cli.run("unpack", "npy.wl", "link")
    assert cli.read("link") == NEW["npy"]
    assert not (cli.folder / "absent").exists()


def test_a_named_pipe_is_written_through_a_link(cli):
    os.mkfifo(cli.folder / "pipe")
    (cli.folder / "link").symlink_to("pipe")
    with os.fdopen(os.open(cli.folder / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        cli.run("unpack", "npy.wl", "link")
        assert pipe.read() == NEW["npy"]
    assert (cli.folder / "link").is_fifo()


def test_a_descriptor_is_written_in_place(cli):
    with cli.write("log", b"before").open("ab") as file:
        (cli.folder / "link").symlink_to(f"/proc/self/fd/{file.fileno()}")
        for output in (f"/dev/fd/{file.fileno()}", "link"):
            cli.run("unpack", "npy.wl", output, pass_fds=[file.fileno()])
    assert cli.read("log") == b"before" + 2 * NEW["npy"]
    cli.run("unpack", "npy.wl", "link", status=1)
    assert (cli.folder / "link").is_symlink()


def test_a_file_that_appears_during_the_work_is_kept(cli):
    sparse_safetensors(cli.folder / "large", tensors=1, rows=1 << 15)
    terminal, stderr = pty.openpty()
    command = [PROGRAM, "pack", "large", "out"]
    with subprocess.Popen(command, cwd=cli.folder, stderr=stderr) as process:
        os.close(stderr)
        os.read(terminal, 100)
        process.send_signal(signal.SIGSTOP)
        cli.write("out", b"notes")
        process.send_signal(signal.SIGCONT)
    os.close(terminal)
    assert cli.read("out") == b"notes"
    assert not list(cli.folder.glob(".widelane-*"))


PLAN = ("plan", "batch", "--model", "resnet50", "--tflops", 65, "--memory-bandwidth", "300GB/s")
MODEL = ("--model", "shards", "--text", "npy")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ((*PLAN, "--plot"), "is not an SVG picture"),
        (("replay", "trace", "--tier", "ram:1GiB", "--plot"), "is not an SVG picture"),
        (("probe", "--out"), "is not a machine file"),
        (("pilot", "--model", "shards", "--out"), "is not an HTML page"),
        (("calibrate", *MODEL, "--force", "--out"), "same file"),
    ],
)
def test_other_subcommands_leave_a_models_files_alone(cli, words, cause):
    for name in (INDEX, "1.safetensors"):
        cli.fails(*words, f"shards/{name}", cause=cause, status=2)


def test_a_plot_replaces_a_plot_but_not_through_a_link(cli):
    cli.write("shared", b"<svg/>")
    (cli.folder / "plot").symlink_to("shared")
    cli.run(*PLAN, "--plot", "plot")
    cli.run(*PLAN, "--plot", "plot")
    assert b"</svg>" in cli.read("plot")
    assert cli.read("shared") == b"<svg/>"


@pytest.mark.parametrize(
    "words",
    [
        ("pilot", "--model", "shards", "--out", "link.html"),
        ("evaluate", *MODEL, "--codec", "raw", "--plot", "link.svg"),
        ("calibrate", *MODEL, "--force", "--out", "link.profile"),
    ],
)
def test_python_is_not_given_a_link_to_write_through(cli, words):
    (cli.folder / words[-1]).symlink_to(cli.write("shared", b""))
    cli.fails(*words, cause="is a link", status=2)
