"""An output appears whole or not at all."""

import os
import pty
import resource
import signal
import subprocess

import pytest
from cli_inputs import flipped, normal, sparse_safetensors
from cli_runner import PROGRAM
from safetensors.numpy import save

FILE = save({"a": normal(1000, 512), "b": normal(1000, 512)})


@pytest.fixture(autouse=True)
def _files(cli):
    cli.write("in", FILE)
    cli.write("earlier", b"an earlier file")
    cli.run("pack", "in", "packed")


@pytest.mark.parametrize("output", ["new", "earlier"])
def test_damage_near_the_end_of_a_pack(cli, output):
    cli.write("packed", flipped(cli.read("packed"), -100))
    cli.fails("unpack", "packed", output, "--force", cause="checksum does not match")


@pytest.mark.parametrize("output", ["new", "earlier"])
@pytest.mark.parametrize("line", ["pack in", "unpack packed"])
def test_a_write_that_fails_half_way(cli, line, output):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2 << 20, 2 << 20))

    cause = f"cannot write {output}: File too large"
    cli.fails(*line.split(), output, "--force", cause=cause, preexec_fn=limit)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_once_progress_shows(cli, number):
    def restore_default():
        # A test run in the background or under nohup passes on its ignored signals.
        for ignored in (signal.SIGINT, signal.SIGHUP):
            signal.signal(ignored, signal.SIG_DFL)

    sparse_safetensors(cli.folder / "huge", tensors=1, rows=1 << 23)
    (cli.folder / "huge").chmod(0o600)
    before = set(cli.folder.iterdir())
    terminal, stderr = pty.openpty()
    with subprocess.Popen(
        [PROGRAM, "pack", "huge", "earlier", "--force"],
        cwd=cli.folder,
        stderr=stderr,
        preexec_fn=restore_default,  # noqa: PLW1509
    ) as process:
        os.close(stderr)
        progress = os.read(terminal, 100)
        process.send_signal(number)
    os.close(terminal)
    left = set(cli.folder.iterdir()) - before
    (cli.folder / "huge").unlink()
    assert progress.startswith(b"\rpacking 0%")
    assert process.returncode == -number
    assert cli.read("earlier") == b"an earlier file"
    assert [path.name[:10] for path in left] == [".widelane-"] * (number == signal.SIGKILL)
    assert all(path.stat().st_mode & 0o077 == 0 for path in left)


def test_standard_output_is_appended_to_if_the_shell_says_so(cli):
    with (cli.folder / "earlier").open("ab") as file:
        command = [PROGRAM, "unpack", "packed", "/dev/stdout"]
        subprocess.run(command, cwd=cli.folder, stdout=file, check=True)
    assert cli.read("earlier") == b"an earlier file" + FILE


def test_the_report_stays_out_of_a_piped_output(cli):
    result = cli.run("pack", "in", "/dev/stdout", encoding=None)
    assert result.stdout == cli.read("packed")
    assert b"2 tensors" in result.stderr
