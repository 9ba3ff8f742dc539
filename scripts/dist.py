"""Builds what a release publishes, into dist/: an sdist, and manylinux wheels made from it.

A wheel runs on any glibc at least as new as the one that it was linked against. So the compiler and
the libraries come from conda-forge, which has an old glibc to link against, and not from this
system. `make dist` runs this script.
"""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from importlib import metadata
from pathlib import Path

import check_wheel

ROOT = Path(__file__).resolve().parents[1]
DIST = ROOT / "dist"
WORK = ROOT / "build/dist"
TOOLCHAIN = WORK / "toolchain"
TOOL = f"{TOOLCHAIN}/bin/x86_64-conda-linux-gnu-"
SITE_PACKAGES = Path(sysconfig.get_path("purelib"))
NVCC = SITE_PACKAGES / "nvidia/cu13/bin/nvcc"

# The oldest glibc on which torch's own wheels run.
GLIBC = "2.28"
# The wheel for 3.12 uses the stable ABI, so it also serves every later Python.
PYTHONS = ("3.10", "3.11", "3.12")
# These are compiled into the wheels.
LIBRARIES = {"cli11": "2.3", "ffnvcodec-headers": "12.2", "nlohmann_json": "3.11", "zlib": "1.3"}
# conda-forge has no static hiredis. The sdist of its Python binding holds the C source.
HIREDIS = "hiredis==3.3.1"


def run(*command: str | Path, folder: Path = ROOT) -> None:
    subprocess.run(command, cwd=folder, check=True)


def empty(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def unpack(archive: Path, folder: Path) -> Path:
    # --touch, because an sdist dates all its files alike, and Ninja would miss a change.
    run("tar", "--extract", "--touch", "--strip-components=1", "-f", archive, "-C", empty(folder))
    return folder


def create_environment(folder: Path, *packages: str) -> None:
    """Installs packages from conda-forge, unless an earlier run has installed the same ones."""
    stamp, wanted = folder / "installed", " ".join(packages)
    if stamp.exists() and stamp.read_text() == wanted:
        return
    shutil.rmtree(folder, ignore_errors=True)
    channel = ("--override-channels", "--channel=conda-forge")
    run("micromamba", "create", "--quiet", "--yes", "--prefix", folder, *channel, *packages)
    stamp.write_text(wanted)


def create_toolchain() -> None:
    libraries = [f"{name}={version}" for name, version in LIBRARIES.items()]
    compiler = ("gxx_linux-64=12", f"sysroot_linux-64={GLIBC}")
    create_environment(TOOLCHAIN, *compiler, "openssl=3", *libraries)
    # conda's GCC makes every binary search its own prefix, which is not there on a user's machine.
    for specs in TOOLCHAIN.glob("lib/gcc/*/*/specs"):
        text = re.sub(r"-rpath [^\s}]+", "", specs.read_text())
        specs.unlink()  # It may be a hard link into conda's package cache.
        specs.write_text(text)


def build_hiredis() -> Path:
    """Returns a folder with libhiredis.a, its headers and its licence."""
    download = empty(WORK / "hiredis-sdist")
    only_source = ("--quiet", "--no-deps", "--no-binary=hiredis")
    run(sys.executable, "-m", "pip", "download", *only_source, HIREDIS, folder=download)
    (archive,) = download.iterdir()
    folder = unpack(archive, WORK / "hiredis") / "vendor/hiredis"
    parts = ("alloc", "async", "hiredis", "net", "read", "sds")
    run(TOOL + "gcc", "-c", "-O2", "-fPIC", *(f"{part}.c" for part in parts), folder=folder)
    run(TOOL + "ar", "rcs", "libhiredis.a", *(f"{part}.o" for part in parts), folder=folder)
    return folder


def collect_licenses(hiredis: Path) -> Path:
    """Returns a folder with the licence of everything that is compiled or linked into a wheel."""
    files = {
        "hiredis": [hiredis / "COPYING"],
        "libstdc++": [TOOLCHAIN / "share/licenses/gcc/RUNTIME.LIBRARY.EXCEPTION"],
    }
    for name in LIBRARIES:
        (record,) = TOOLCHAIN.glob(f"conda-meta/{name}-[0-9]*.json")
        package = Path(json.loads(record.read_text())["extracted_package_dir"])
        files[name] = list(package.glob("info/licenses/*"))
    for name in ("nanobind", "nvidia-cuda-cccl", "nvidia-cuda-runtime", "nvidia-nvtx"):
        listed = metadata.files(name) or []
        files[name] = [Path(file.locate()) for file in listed if "licen" in file.name.lower()]
    folder = empty(WORK / "licenses")
    for name, licenses in files.items():
        for file in licenses:
            (folder / name).mkdir(exist_ok=True)
            shutil.copy(file, folder / name)
    # nanobind holds a hash map, whose licence is the comment that opens its header.
    header = SITE_PACKAGES / "nanobind/ext/robin_map/include/tsl/robin_map.h"
    (folder / "robin_map").mkdir()
    (folder / "robin_map/LICENSE").write_text("".join(header.read_text().partition("*/")[:2]))
    return folder


def build_wheel(version: str, source: Path, definitions: dict[str, str | Path]) -> Path:
    python = WORK / f"python{version}/bin/python"
    create_environment(python.parents[1], f"python={version}", "pip")
    tools = [f"{name}=={metadata.version(name)}" for name in ("scikit-build-core", "nanobind")]
    run(python, "-m", "pip", "install", "--quiet", "--root-user-action=ignore", *tools)
    # The Pythons share a build folder, so that the library is compiled once. Only CMake's cache,
    # which remembers the last Python, must go.
    build = WORK / "cmake"
    (build / "CMakeCache.txt").unlink(missing_ok=True)
    settings = [f"-Ccmake.define.{name}={value}" for name, value in definitions.items()]
    settings += [f"-Cbuild-dir={build}", f"--wheel-dir={empty(WORK / 'wheel')}"]
    run(python, "-m", "pip", "wheel", "-v", "--no-build-isolation", "--no-deps", *settings, source)
    (wheel,) = (WORK / "wheel").iterdir()
    return wheel


def main() -> None:
    if not shutil.which("micromamba"):
        sys.exit("`make dist` needs micromamba on PATH: https://mamba.readthedocs.io")
    # Flags that were meant for this machine must not reach a release.
    for name in ("CFLAGS", "CXXFLAGS", "CUDAFLAGS", "LDFLAGS", "CMAKE_ARGS", "CUDAARCHS"):
        os.environ.pop(name, None)
    os.environ.update(CXX=TOOL + "g++", CUDAHOSTCXX=TOOL + "g++", CUDACXX=str(NVCC))
    os.environ["CMAKE_PREFIX_PATH"] = str(TOOLCHAIN)

    finished = empty(WORK / "finished")
    sdist_only = ("--sdist", "--no-isolation", "--skip-dependency-check")
    run(sys.executable, "-m", "build", *sdist_only, "--outdir", finished)
    (sdist,) = finished.iterdir()
    source = unpack(sdist, WORK / "source")

    create_toolchain()
    hiredis = build_hiredis()
    # Systems with that glibc have a C++ library that is too old for C++20.
    static_runtime = "-static-libstdc++"
    definitions: dict[str, str | Path] = {
        "WIDELANE_CUDA": "ON",
        "CMAKE_CUDA_ARCHITECTURES": "all",
        "WIDELANE_FFMPEG": "OFF",
        "WIDELANE_HIREDIS": hiredis / "libhiredis.a",
        "WIDELANE_HIREDIS_INCLUDE": hiredis.parent,
        "WIDELANE_THIRD_PARTY_LICENSES": collect_licenses(hiredis),
        "OPENSSL_ROOT_DIR": TOOLCHAIN,
        "CMAKE_EXE_LINKER_FLAGS": static_runtime,
        "CMAKE_MODULE_LINKER_FLAGS": static_runtime,
        "CMAKE_CXX_COMPILER_LAUNCHER": shutil.which("ccache") or "",
        "CMAKE_CUDA_COMPILER_LAUNCHER": shutil.which("ccache") or "",
    }
    platform = ("--only-plat", f"--plat=manylinux_{GLIBC.replace('.', '_')}_x86_64")
    for version in PYTHONS:
        wheel = build_wheel(version, source, definitions)
        run(sys.executable, "-m", "auditwheel", "repair", *platform, "-w", finished, wheel)

    # dist/ gets nothing unless every wheel has passed.
    if faults := [fault for wheel in finished.glob("*.whl") for fault in check_wheel.faults(wheel)]:
        sys.exit("\n".join(faults))
    shutil.copytree(finished, empty(DIST), dirs_exist_ok=True)
    print(*sorted(DIST.iterdir()), sep="\n")


if __name__ == "__main__":
    try:
        main()
    except subprocess.CalledProcessError as error:
        sys.exit(str(error))
