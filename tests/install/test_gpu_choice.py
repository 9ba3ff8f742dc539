"""Which GPUs a build is for, on machines that a stand-in for nvidia-smi describes."""

import os
import re
import shutil
import sys
from pathlib import Path

import pytest

ALL = "80;90-real;100-real;120-real"


@pytest.fixture
def machine(run, tmp_path):
    """Returns a `run` for a machine whose nvidia-smi prints the given lines, or fails for None."""

    def machine(cards):
        program = tmp_path / "bin/nvidia-smi"
        program.parent.mkdir(exist_ok=True)
        body = "exit 9" if cards is None else f"printf '%s\\n' {cards}"
        program.write_text(f"#!/bin/sh\n{body}\n")
        program.chmod(0o755)
        unset = [f"--unset={name}" for name in ("CUDA", "CUDAARCHS", "CUDACXX", "MAKEFLAGS")]
        path = f"PATH={program.parent}:{os.environ['PATH']}"
        return lambda *command: run("env", *unset, path, *command)

    return machine


@pytest.mark.parametrize(
    ("cards", "file", "expected"),
    [
        ("8.9", None, "80"),
        ("12.0 8.6 9.0 8.9 10.3", None, "80;90;100;120"),
        ("7.5 9.0", None, "90"),
        ("13.0", None, "80"),
        ("7.5", "dev/nvidiactl", "none"),
        (None, None, "none"),
        (None, "dev/nvidiactl", "unknown"),
        (None, "dev/dxg", "unknown"),
        (None, "sys/bus/pci/devices/0000:01:00.0/vendor", "unknown"),
        ("9.0 [N/A]", "dev/nvidiactl", "unknown"),
    ],
)
def test_the_architectures_of_a_machine(machine, checkout, tmp_path, cards, file, expected):
    if file:
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text("0x10de\n")
    assert machine(cards)(checkout / "scripts/gpu-architectures", tmp_path) == f"{expected}\n"


@pytest.mark.parametrize(
    ("cards", "variables", "cuda", "architectures"),
    [
        ("7.5", [], "OFF", "all"),
        ("7.5", ["CUDA=ON"], "ON", "all"),
        ("7.5", ["CUDACXX=nvcc"], "ON", "all"),
        ("7.5", ["CUDAARCHS=80-real;120-real"], "ON", "80-real;120-real"),
        ("8.9 12.0", [], "ON", "80;120"),
        ("8.9", ["CUDAARCHS=all"], "ON", "all"),
        ("8.9", ["CUDA=OFF"], "OFF", "all"),
    ],
)
def test_make(machine, checkout, tmp_path, cards, variables, cuda, architectures):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(checkout / name, tmp_path)
    shutil.copytree(checkout / "scripts", tmp_path / "scripts")
    commands = machine(cards)(*variables, "make", "--dry-run", "install")
    assert f"WIDELANE_CUDA={cuda} " in commands
    assert f"CMAKE_CUDA_ARCHITECTURES='{architectures}'" in commands
    assert ("nvcc.installed" in commands) == (cuda == "ON")


def test_pip_follows_the_cards_and_plain_cmake_builds_for_all(machine, checkout, cmake):
    if not (shutil.which("nvcc") or any(Path(sys.prefix).glob("lib/*/*/nvidia/cu13/bin/nvcc"))):
        pytest.skip("there is no CUDA compiler")

    def chosen(cards, *options):
        configure = (cmake, "-S", checkout, "-B", "out", "-DWIDELANE_COMPONENTS=core", *options)
        return re.findall(r"CUDA architectures: (.*)", machine(cards)(*configure))

    # All use one build folder, which must not remember the last choice.
    assert chosen("9.0") == [ALL]
    assert chosen("9.0", "-DSKBUILD=2") == ["90"]
    assert chosen(None) == [ALL]
    assert chosen("8.6 12.0") == ["80;120"]
    assert chosen("9.0", "-DCMAKE_CUDA_ARCHITECTURES=all") == [ALL]
    assert chosen("9.0", "-DCMAKE_CUDA_ARCHITECTURES=89-real") == ["89-real"]
