"""What `make dist` refuses to publish."""

import sys
import tarfile
import zipfile
from pathlib import Path

import check_wheel
import pytest

EXTENSION = "widelane/_native.abi3.so"


@pytest.fixture
def faults(tmp_path):
    def faults(files, parties=check_wheel.THIRD_PARTIES):
        with zipfile.ZipFile(tmp_path / "w.whl", "w") as wheel:
            for name, file in files.items():
                wheel.write(file, name)
            for party in parties:
                wheel.writestr(f"widelane-1.dist-info/licenses/third-party/{party}/LICENSE", "Text")
        return "\n".join(check_wheel.faults(tmp_path / "w.whl"))

    return faults


@pytest.fixture
def library(run, tmp_path):
    def library(*options):
        (tmp_path / "empty.c").touch()
        run("gcc", "-shared", "empty.c", "-o", "library.so", "-Wl,--no-as-needed", *options)
        return tmp_path / "library.so"

    return library


def test_a_wheel_passes_only_with_every_licence(faults, library):
    files = {EXTENSION: library("-lm"), "widelane-1.data/scripts/widelane": library("-lm")}
    assert faults(files) == ""
    others = set(check_wheel.THIRD_PARTIES) - {"hiredis"}
    assert faults(files, others) == "w.whl: the licence of hiredis is missing"


@pytest.mark.parametrize(
    ("option", "fault"),
    [
        ("-lavcodec", "links libavcodec.so"),
        ("-lssl", "links libssl.so"),
        ("-Wl,-rpath,/build/lib", "searches for libraries in /build/lib"),
    ],
)
def test_it_may_link_only_the_c_library(faults, library, option, fault):
    assert fault in faults({EXTENSION: library(option)})


@pytest.mark.parametrize(("name", "project"), [("libavutil", "FFmpeg"), ("libx265", "x265")])
def test_gpl_code_is_found_under_any_name(run, faults, name, project):
    listed = run("/sbin/ldconfig", "--print-cache").splitlines()
    file = Path(next(line for line in listed if f"\t{name}.so" in line).split(" => ")[1])
    assert f"holds code of {project}" in faults({EXTENSION: file})
    assert "is bundled" in faults({f"widelane.libs/{file.name}": file})


def test_the_wheel_of_make_install_is_refused_for_its_ffmpeg_module(build):
    (wheel,) = (build / "dist").glob("*.whl")
    assert any("ffmpeg.so links libavcodec" in fault for fault in check_wheel.faults(wheel))


def test_the_sdist_holds_what_a_build_reads_and_nothing_that_one_wrote(run, checkout, tmp_path):
    sdist_only = ("--sdist", "--no-isolation", "--skip-dependency-check")
    run(sys.executable, "-m", "build", *sdist_only, "--outdir", tmp_path, checkout)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    needed = {"cmake/WidelaneConfig.cmake.in", "python/exports.map", "scripts/gpu-architectures"}
    assert needed <= names
    assert not [name for name in names if name.startswith(("build/", ".venv/", "dist/"))]
