"""The package installs into an empty environment, and works there without torch or numpy."""

import json
import shutil
import struct
import sys

import pytest

VALUES = list(range(1000))

USE = f"""
import importlib.util, sys, widelane as wl
assert not any(map(importlib.util.find_spec, ["torch", "numpy"]))
assert wl.__file__.startswith(sys.prefix)
array = wl.decode(open("frame", "rb").read())
frame = wl.encode(wl.move(array, "cpu", "lossless"))
print(memoryview(wl.decode(frame)).tolist() == {VALUES})
"""

ENCODE_VIDEO = """
import widelane as wl
array = wl.decode(open("frame", "rb").read())
assert abs(memoryview(wl.decode(wl.encode(array, "video:9")))[500] - 500) < 50
"""

ASK_FOR_A_GPU = """
import widelane as wl
try:
    wl.decode(open("frame", "rb").read(), "cuda")
except wl.Error as error:
    print(error)
"""


@pytest.fixture
def environment(run, tmp_path):
    run(sys.executable, "-m", "venv", "environment")
    return tmp_path / "environment"


@pytest.fixture
def assert_works(run, tmp_path, environment):
    def check():
        make_frame = f"import numpy, widelane as wl; frame = wl.encode(numpy.int16({VALUES}))"
        run(sys.executable, "-c", f"{make_frame}; open('frame', 'wb').write(bytes(frame))")
        assert run(environment / "bin/python", "-c", USE) == "True\n"

        header = json.dumps({"t": {"dtype": "I16", "shape": [1000], "data_offsets": [0, 2000]}})
        original = struct.pack(f"<Q{len(header)}s1000h", len(header), header.encode(), *VALUES)
        (tmp_path / "in.safetensors").write_bytes(original)
        run(environment / "bin/widelane", "pack", "in.safetensors", "packed")
        run(environment / "bin/widelane", "unpack", "packed", "out.safetensors")
        assert (tmp_path / "out.safetensors").read_bytes() == original

        # The command and the package both find the software video module.
        run(environment / "bin/widelane", "pack", "in.safetensors", "packed", "--codec", "video:9")
        assert "x265" in run(environment / "bin/widelane", "inspect", "packed")
        run(environment / "bin/python", "-c", ENCODE_VIDEO)

    return check


def test_the_built_wheel(run, build, environment, assert_works, foreign_libraries):
    (wheel,) = (build / "dist").glob("*.whl")
    assert ("-cp312-abi3-" in wheel.name) == (sys.version_info >= (3, 12))
    run(environment / "bin/pip", "install", "--no-index", wheel)
    assert_works()
    (extension,) = environment.glob("lib/*/site-packages/widelane/_native*.so")
    assert foreign_libraries(extension) == set()
    assert foreign_libraries(environment / "bin/widelane") == set()


def test_a_git_url_without_cuda(run, checkout, tmp_path, environment, assert_works):
    # A repository of the working tree, so that uncommitted changes are what is tested.
    source = tmp_path / "source"
    shutil.copytree(
        checkout,
        source,
        ignore=lambda folder, names: [
            name for name in names if folder == str(checkout) and name.startswith((".", "build"))
        ],
    )
    shutil.copy(checkout / ".gitignore", source)
    git = ["git", "-C", source, "-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    run(*git, "init")
    run(*git, "add", "--all")
    run(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Working tree")

    # With paths relative to the clone, ccache finds the objects that `make` compiled.
    cached = ["env", f"TMPDIR={tmp_path}", f"CCACHE_BASEDIR={tmp_path}"]
    settings = ["cmake.define.WIDELANE_CUDA=OFF", "build-dir=build/make"]
    if shutil.which("ccache"):
        settings.append("cmake.define.CMAKE_CXX_COMPILER_LAUNCHER=ccache")
    options = [f"--config-settings={setting}" for setting in settings]
    run(*cached, environment / "bin/pip", "install", *options, f"git+{source.as_uri()}")
    assert_works()
    refusal = run(environment / "bin/python", "-c", ASK_FOR_A_GPU)
    assert "built without CUDA" in refusal
    assert "make install CUDA=ON" in refusal
