"""A build of some components needs only the packages of those components."""

import re
import shutil
import tempfile
from pathlib import Path

import pytest

THIRD_PARTY_HEADER = re.compile(r"/(openssl|hiredis|ffnvcodec|nlohmann|libavcodec)/|/zlib\.h")

USE_WHAT_IS_ABSENT = """
#include <iostream>
#include <widelane/widelane.hpp>

int main(int, char** arguments) {
  std::cout << widelane::video_encoder_of(widelane::Device::cpu()).obstacle << '\\n';
  try {
    widelane::Profile::load(arguments[1]);
  } catch (const widelane::Error& error) {
    std::cout << error.what() << '\\n';
  }
}
"""


@pytest.fixture
def folder(checkout):
    """A build folder at the depth of `make`'s own, so that ccache finds the objects of that one."""
    (checkout / "build").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=checkout / "build") as name:
        yield Path(name)


@pytest.fixture
def configure(run, cmake, checkout, build, folder, tmp_path):
    # ccache tells `c++` from `g++`.
    (compiler,) = re.findall(r"CMAKE_CXX_COMPILER:\w+=(.+)", (build / "CMakeCache.txt").read_text())

    def configure(components, sees_packages):
        search = "NEVER" if sees_packages else "ONLY"
        return run(
            *(cmake, "-S", checkout, "-B", folder, "-GNinja", "-DWIDELANE_CUDA=OFF"),
            f"-DWIDELANE_COMPONENTS={components}",
            f"-DCMAKE_MAKE_PROGRAM={cmake.with_name('ninja')}",
            f"-DCMAKE_CXX_COMPILER={compiler}",
            f"-DCMAKE_CXX_COMPILER_LAUNCHER={shutil.which('ccache') or ''}",
            f"-DCMAKE_FIND_ROOT_PATH={tmp_path / 'nothing'}",
            *(
                f"-DCMAKE_FIND_ROOT_PATH_MODE_{kind}={search}"
                for kind in ("INCLUDE", "LIBRARY", "PACKAGE")
            ),
        )

    return configure


def assert_fails(message, call, *arguments):
    with pytest.raises(AssertionError) as failure:
        call(*arguments)
    assert message in " ".join(str(failure.value).split())  # CMake wraps its messages.


def test_core_needs_only_a_compiler_and_each_component_links(
    run, cmake, checkout, folder, configure, tmp_path, foreign_libraries
):
    def build_library():
        run("env", f"CCACHE_BASEDIR={checkout}", cmake, "--build", folder)
        assert "undefined symbol" not in run("ldd", "-r", folder / "src/libwidelane.so")

    configure("core", sees_packages=False)
    build_library()
    included = run(cmake.with_name("ninja"), "-C", folder, "-t", "deps")
    assert "widelane/frame.hpp" in included
    assert THIRD_PARTY_HEADER.findall(included) == []

    prefix = tmp_path / "prefix"
    run(cmake, "--install", folder, "--prefix", prefix)
    (library,) = prefix.rglob("libwidelane.so")
    assert foreign_libraries(library) == set()
    assert not (prefix / "include/widelane/store.hpp").exists()

    example = shutil.copytree(checkout / "examples/round_trip", tmp_path / "example")
    (example / "absent.cpp").write_text(USE_WHAT_IS_ABSENT)
    with (example / "CMakeLists.txt").open("a") as lists:
        lists.write("add_executable(absent absent.cpp)\n")
        lists.write("target_link_libraries(absent Widelane::widelane)\n")
        lists.write("find_package(Widelane 0.1 REQUIRED ${ALSO})\n")
    consumer = (cmake, "-S", example, "-B", "out", f"-DCMAKE_PREFIX_PATH={prefix}")
    run(*consumer, "-DALSO=OPTIONAL_COMPONENTS;store")
    run(cmake, "--build", "out")
    assert run(tmp_path / "out/round_trip").endswith(", exact\n")
    video, profile = run("out/absent", checkout / "tests/golden/kv/v2.profile").splitlines()
    assert "with its component video" in video
    assert "built without the component calibrated" in profile
    assert_fails('-DWIDELANE_COMPONENTS="core;store"', run, *consumer, "-DALSO=store")
    assert_fails("no component named 'stor'", run, *consumer, "-DALSO=stor")

    # The store is in every other test's build.
    for component in ("attention", "collectives", "video", "calibrated", "files", "plan"):
        configure(component, sees_packages=True)
        build_library()


@pytest.mark.parametrize(
    ("components", "message"),
    [
        ("all", "apt install nlohmann-json3-dev), or list only the components that you use"),
        ("video", "component video needs nv-codec-headers"),
        ("core;stor", "WIDELANE_COMPONENTS names 'stor'"),
    ],
)
def test_a_component_that_cannot_be_built_says_why(configure, components, message):
    assert_fails(message, configure, components, False)
