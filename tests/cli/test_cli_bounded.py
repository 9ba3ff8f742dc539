import io

import numpy as np
import pytest
from cli_inputs import normal, npy_of

FIELD = normal(60, 70, dtype=np.float64).cumsum(0).cumsum(1)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<f8", ">f4", "<i2", ">i8"])
def test_a_pack_keeps_the_bound_and_names_it(cli, dtype, order):
    array = np.array(FIELD * 10, dtype, order=order)
    restored, report = cli.round_trip(npy_of(array), "--codec", "Bounded: 2.5")
    errors = np.abs(np.load(io.BytesIO(restored)).astype(float) - array)
    assert 0 < errors.max() <= 2.5
    assert report["codec"] == report["tensors"][0]["codec"] == "bounded:2.5"
    assert report["ratio"] > 3


def test_a_bound_of_zero_restores_the_file(cli):
    report = cli.restores(npy_of(np.abs(FIELD).round()), "--codec", "bounded:0")
    assert report["tensors"][0]["exact"]
    assert report["ratio"] > 8


@pytest.mark.parametrize("dtype", ["?", "c16", "M8[s]", "S4", "i4,f4"])
def test_what_has_no_distance_stays_exact(cli, dtype):
    array = (np.arange(64000) // 99 % 2).astype(np.uint8).view(dtype)
    report = cli.restores(npy_of(array), "--codec", "bounded:5")
    assert report["tensors"][0]["exact"]


@pytest.mark.parametrize(("spec", "cause"), [("bounded", "missing"), ("bounded:-1", "negative")])
def test_a_bad_bound_is_bad_usage(cli, spec, cause):
    cli.fails("pack", "in", "out", "--codec", spec, cause=cause, status=2)


@pytest.mark.parametrize("dtype", ["f8", "i2"])
def test_bench_reports_the_error_of_any_dtype(cli, dtype):
    array = FIELD.astype(dtype)
    restored, _ = cli.round_trip(npy_of(array), "--codec", "bounded:2")
    error = np.linalg.norm(np.load(io.BytesIO(restored)) - array) / np.linalg.norm(array)
    report = cli.json("bench", "input", "--codec", "bounded:2,bounded:1e9", "--size", "1MiB")
    assert [row["error"] for row in report["codecs"]] == pytest.approx([0, error, 1])
