import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture
def checkout():
    return Path(__file__).resolve().parents[2]


@pytest.fixture
def build(checkout):
    """The folder in which `make` built the wheel and the library."""
    folder = checkout / os.environ.get("WIDELANE_BUILD_DIR", "build/make")
    if not (folder / "CMakeCache.txt").exists():
        pytest.fail(f"{folder} is not built: run these tests through `make test`")
    return folder


@pytest.fixture
def run(tmp_path):
    """Runs a command outside the checkout, with no setting that leads back, and returns stdout."""
    unset = ("PYTHONPATH", "LD_LIBRARY_PATH", "VIRTUAL_ENV")
    environment = {name: value for name, value in os.environ.items() if name not in unset}

    def run(*command):
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
        return result.stdout

    return run


@pytest.fixture
def foreign_libraries(run):
    """The shared libraries that a binary needs beyond those that docs/building.md names."""
    system = {"c", "m", "dl", "rt", "pthread", "stdc++", "gcc_s"}

    def of(binary):
        lines = [line.split() for line in run("objdump", "-p", binary).splitlines()]
        needed = [line[1] for line in lines if line[:1] == ["NEEDED"]]
        assert needed
        names = {name.split(".so")[0].removeprefix("lib") for name in needed}
        return {name for name in names - system if not name.startswith("ld-linux")}

    return of


@pytest.fixture
def cmake():
    return Path(sys.executable).with_name("cmake")
