"""Widelane as a guest in a process: imports, forks, threads and shared resources."""

import importlib.metadata
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from samples import activations, assert_identical

import widelane as wl


def test_import_loads_no_framework_and_no_driver(run_python):
    result = run_python("""
        import widelane
        print([name for name in ("torch", "numpy") if name in sys.modules])
        print("libcuda" in open("/proc/self/maps").read())
    """)
    assert result.stdout.split() == ["[]", "False"]


@pytest.mark.parametrize(
    ("hidden", "expected"), [(["torch"], "ndarray"), (["torch", "numpy"], "nb_ndarray")]
)
def test_bytes_decode_to_what_is_installed(run_python, hidden, expected):
    result = run_python(
        f"""
        import widelane as wl
        data = {bytes(wl.encode(torch.arange(3)))}
        array = wl.decode(data)
        print(type(array).__name__, memoryview(array).tolist())
        try:
            wl.decode(data, framework="torch")
        except wl.Error as error:
            print(error)
        """,
        hidden,
    )
    assert result.stdout.startswith(f'{expected} [0, 1, 2]\nframework "torch" cannot be imported')


def test_numpy_without_ml_dtypes_is_told_what_to_do(run_python):
    result = run_python(
        f"""
        import widelane as wl
        try:
            wl.decode({bytes(wl.encode(activations((2,))))}, framework="numpy")
        except wl.Error as error:
            print(error)
        """,
        ["ml_dtypes"],
    )
    assert "install ml_dtypes" in result.stdout


def test_a_forked_child_works_after_the_parent_has(run_python, device):
    result = run_python(
        f"""
        import os, signal, numpy, widelane as wl
        array = numpy.linspace(0, 1, 2**22, dtype="float32")
        frame = wl.encode(array)
        if os.fork() == 0:
            signal.alarm(120)
            again = wl.encode(wl.decode(frame, "{device}", "dlpack"), device="cpu")
            os._exit(0 if (wl.decode(again, framework="numpy") == array).all() else 1)
        print(os.wait()[1], (wl.decode(frame) == array).all())
    """,
        WIDELANE_THREADS="4",
    )
    assert result.stdout.split() == ["0", "True"]


def test_frames_alive_at_exit_are_quiet(run_python, device):
    result = run_python(
        f"""
        import numpy, widelane as wl
        array = wl.move(numpy.arange(1e5), "{device}", "lossless")
        kept = [wl.encode(array), wl.encode(array, device="cpu"), array]
        kept.append(kept)
    """,
        ["torch"],
    )
    assert result.stderr == ""


def test_many_threads_at_once(device):
    shared = wl.encode(activations(device=device), device="cpu")

    def work(seed):
        t = activations((4, 300 + seed, 64), device=device, seed=seed)
        with torch.cuda.stream(torch.cuda.Stream() if t.is_cuda else None):
            assert_identical(wl.decode(wl.encode(t, device="cpu")), t)
            assert_identical(wl.move(t, device, "lossless"), t)
            assert_identical(wl.decode(shared), activations())

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(32)))


@pytest.mark.parametrize("call", ["encode", "decode", "move"])
def test_other_threads_run_during_a_call(call):
    # Unlike torch, a DLPack result is allocated and read with the GIL held throughout.
    array = wl.decode(wl.encode(activations((4, 4096, 64))), framework="dlpack")
    frame = wl.encode(array)
    arguments = {"encode": [array], "decode": [frame], "move": [array, "cpu", "lossless"]}[call]
    gate, ran = threading.Lock(), []
    gate.acquire()
    other = threading.Thread(target=lambda: ran.append(gate.acquire()))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # From here the other thread runs only if this one lets it.
    try:
        other.start()
        gate.release()
        for _ in range(1000):
            if not ran:
                getattr(wl, call)(*arguments)
        assert ran
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_the_thread_count_does_not_change_a_frame(run_python):
    script = """
        import hashlib, numpy, widelane as wl
        array = numpy.random.default_rng(0).standard_normal((8, 2048, 64), "float32")
        print(hashlib.sha256(bytes(wl.encode(array))).hexdigest())
    """
    alone, together = (run_python(script, WIDELANE_THREADS=count).stdout for count in "13")
    assert alone == together != ""


def test_host_frames_hold_pinned_memory_until_they_are_dropped(run_python, cuda):
    script = """
        import numpy, widelane as wl
        array = wl.move(numpy.zeros(40 << 20, "uint8"), "cuda")
        frame = wl.encode(array, "raw", "cpu")
        try:
            wl.encode(array, "raw", "cpu")
        except wl.Error as error:
            print("pinned" in str(error))
        del frame
        print(wl.encode(array, "raw", "cpu").shape == (40 << 20,))
    """
    result = run_python(script, ["torch"], WIDELANE_PINNED_LIMIT="72MiB")
    assert result.stdout.split() == ["True", "True"]


def test_the_package_has_its_version_and_types():
    assert wl.__version__ == importlib.metadata.version("widelane")
    assert {"py.typed", "_native.pyi"} <= {path.name for path in Path(wl.__file__).parent.iterdir()}


def test_subpackages_load_on_first_use(run_python):
    run_python("""
        import widelane
        assert "torch" not in sys.modules and not hasattr(widelane, "missing")
        assert callable(widelane.torch.offload_weights)
        assert callable(widelane.transformers.OffloadedCache)
    """)
