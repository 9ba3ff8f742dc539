import shutil
import sys

import pytest


def test_the_example_builds_against_an_installed_tree(
    run, cmake, build, checkout, tmp_path, foreign_libraries
):
    run(cmake, "--install", build, "--prefix", tmp_path / "staged")
    prefix = (tmp_path / "staged").rename(tmp_path / "moved tree")

    # Nothing may lead a consumer to the checkout, or ask it for a CUDA toolkit.
    for config in prefix.rglob("*.cmake"):
        assert str(checkout) not in config.read_text()
        assert "cuda" not in config.read_text().lower()
    (library,) = prefix.rglob("libwidelane.so")
    assert foreign_libraries(library) == set()

    shutil.copytree(checkout / "examples/round_trip", tmp_path / "example")
    run(cmake, "-S", "example", "-B", "out", f"-DCMAKE_PREFIX_PATH={prefix}")
    run(cmake, "--build", "out")
    assert (prefix / "include/widelane/store.hpp").exists()
    assert run(tmp_path / "out/round_trip").endswith(", exact\n")
    assert "pack" in run(prefix / "bin/widelane", "--help")
    video = ("bench", "--codec", "video:22", "--devices", "cpu", "--size", "64KiB")
    assert "encoded by x265" in run(prefix / "bin/widelane", *video)


def test_make_install_leaves_a_package_that_a_program_for_0_1_finds(run, cmake, checkout, tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.22)\n"
        "project(App LANGUAGES CXX)\n"
        "find_package(Widelane 0.1 REQUIRED)\n"
        "find_package(Widelane 0.2 REQUIRED COMPONENTS store video)\n"
        f"add_executable(app {checkout}/examples/round_trip/round_trip.cpp)\n"
        "target_link_libraries(app PRIVATE Widelane::widelane Widelane::store)\n"
    )
    run(cmake, "-S", ".", "-B", "out", f"-DCMAKE_PREFIX_PATH={checkout / '.venv'}")
    assert f"Widelane_DIR:PATH={checkout}/.venv/" in (tmp_path / "out/CMakeCache.txt").read_text()
    run(cmake, "--build", "out")
    assert run(tmp_path / "out/app").endswith(", exact\n")


def test_the_oldest_cmake_configures_for_the_cpu_and_says_what_cuda_needs(run, checkout, tmp_path):
    run(sys.executable, "-m", "pip", "install", "--target", "old", "cmake==3.22.*")
    configure = (tmp_path / "old/cmake/data/bin/cmake", "-S", checkout, "--preset", "release")

    run(*configure, "-B", tmp_path / "cpu", "-DWIDELANE_CUDA=OFF", "-DWIDELANE_FFMPEG=ON")
    assert "libwidelane_ffmpeg.so" in (tmp_path / "cpu/cmake_install.cmake").read_text()
    with pytest.raises(AssertionError, match=r"needs CMake 3\.25\.2"):
        run(*configure, "-B", tmp_path / "gpu", "-DCMAKE_CUDA_COMPILER=nvcc")
