import sys

import numpy as np
import pytest
import torch
from cli_inputs import normal
from safetensors.numpy import save

import widelane as wl

KEYS = normal(2, 200, 64).astype(np.float16)
SMALL = ("--size", "4MiB")


@pytest.fixture(autouse=True)
def _files(cli):
    cli.write("kv", save({"keys": KEYS}))
    cli.write("ids", save({"ids": np.arange(5000), "scale": normal()}))


def test_ratio_and_error_are_those_of_the_files_frames(cli):
    report = cli.json("bench", "kv", "--devices", "cpu", "--codec", "Lossless, fixed:3", *SMALL)
    copy, lossless, fixed = report["codecs"]
    frame = wl.encode(KEYS, "fixed:3")
    values = KEYS.astype(np.float64)
    error = np.linalg.norm(wl.decode(frame) - values) / np.linalg.norm(values)
    assert (copy["codec"], copy["ratio"], lossless["error"]) == ("copy", 1, 0)
    assert lossless["ratio"] == pytest.approx(wl.encode(KEYS).ratio)
    assert (fixed["ratio"], fixed["error"]) == pytest.approx((frame.ratio, error))
    assert all(row["encode_gb_per_s"] > 0 < row["decode_gb_per_s"] for row in report["codecs"])
    assert (report["device"], report["routes"]) == ("cpu", [])


def test_it_says_where_it_ran_and_on_what(cli):
    text = cli.run("bench", "--codec", "lossless", *SMALL).stdout
    assert "synthetic" in text
    assert ("over PCIe" if torch.cuda.is_available() else "the CPU") in text


def test_it_says_why_it_uses_no_gpu(cli, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "only the CPU is used: cannot use cuda:0" in cli.run("bench", *SMALL).stderr
    assert not cli.run("bench", "--devices", "cpu", *SMALL).stderr


def test_integers_are_measured_without_the_lossy_codecs(cli):
    assert [row["codec"] for row in cli.json("bench", "ids", *SMALL)["codecs"]] == [
        "copy",
        "lossless",
    ]
    cli.fails("bench", "ids", "--codec", "fixed:4", cause="does not take int64")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_two_devices_are_verified_and_timed(cli):
    last = torch.cuda.device_count() - 1
    report = cli.json("bench", "kv", "--devices", f"0,{last}", *SMALL)
    between = {(route["source"], route["target"]) for route in report["routes"] if route["peer"]}
    assert between == {("cuda:0", f"cuda:{last}"), (f"cuda:{last}", "cuda:0")}
    assert all(len(row["transfer_gb_per_s"]) == len(report["routes"]) for row in report["codecs"])


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--devices 0,1,2", "one GPU or two"),
        ("--devices 0,", "one GPU or two"),
        ("--devices gpu", "one GPU or two"),
        ("--devices 0,99", "cannot use cuda:"),
        ("--codec zstd", "unknown codec"),
        ("--codec auto", "raw or lossless"),
        ("--size 100", "100"),
        ("--size 5GiB", "4GiB"),
        ("--collectives", "does not take FILE"),
    ],
)
def test_bad_usage(cli, options, cause):
    cli.fails("bench", "kv", *options.split(), cause=cause, status=2)


@pytest.mark.parametrize(
    ("devices", "cause"),
    [("0", "2 to 8 GPUs"), ("cpu", "2 to 8 GPUs"), ("0," * 8 + "0", "2 to 8"), ("0,99", "cuda:")],
)
def test_collectives_need_several_gpus(cli, devices, cause):
    cli.fails("bench", "--collectives", "--devices", devices, cause=cause, status=2)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_collectives_beside_nccl_on_one_gpu(cli, monkeypatch):
    monkeypatch.setenv("WIDELANE_PYTHON", sys.executable)
    report = cli.json("bench", "--collectives", "--devices", "0,0")
    assert report["shares_a_card"]
    exact, lossy = report["codecs"]
    assert (exact["codec"], lossy["codec"]) == ("lossless", "fixed:6")
    assert exact["differences"] == lossy["differences"] == []
    assert len({row["operation"] for row in exact["times"]}) == 5
    assert exact["times"][0]["seconds"].keys() == {"nccl", "direct", "raw", "coded"}


def test_bad_files(cli):
    cli.write("empty", save({"none": normal(0, 3)}))
    cli.fails("bench", "empty", cause="no values")
    cli.fails("bench", "missing", cause="missing")
