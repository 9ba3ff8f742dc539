import io
import os

import numpy as np
import pytest
from cli_inputs import normal, npy_of
from safetensors.numpy import load, save

import widelane as wl

SCAN = (normal(4, 40, 50).cumsum(1).cumsum(2) * 20).astype(np.int16)


@pytest.mark.parametrize("order", ["C", "F"])
@pytest.mark.parametrize("dtype", ["<i2", ">i2", "<f4"])
def test_a_pack_is_close_and_small(cli, dtype, order):
    array = np.array(SCAN, dtype, order=order)
    restored, report = cli.round_trip(npy_of(array), "--codec", "Video: 12")
    error = np.linalg.norm(np.load(io.BytesIO(restored)) - SCAN) / np.linalg.norm(SCAN)
    assert 0 < error < 0.1
    assert (report["codec"], report["ratio"] > 2) == ("video:12", True)


def test_other_dtypes_stay_exact_and_inspect_names_the_back_ends(cli):
    tensors = {"ids": np.arange(999), "scan": SCAN}
    restored, report = cli.round_trip(save(tensors), "--codec", "video:22")
    assert np.array_equal(load(restored)["ids"], tensors["ids"])
    assert [row["exact"] for row in report["tensors"]] == [True, False]
    cli.write("frame", bytes(wl.encode(SCAN, "video:22")))
    for name in ("packed", "frame"):
        assert cli.json("inspect", name)["video_encoder"] == "x265"
        assert "encoded by x265, decoded by FFmpeg" in cli.run("inspect", name, "--verify").stdout


def test_bench_names_the_back_ends_and_the_links_that_gain(cli):
    cli.write("scan", npy_of(SCAN))
    options = ("bench", "scan", "--codec", "video:22", "--size", "100KiB", "--devices", "cpu")
    row = cli.json(*options)["codecs"][1]
    assert (row["encoder"], row["decoder"]) == ("x265", "FFmpeg")
    for link, codings in [
        (row["break_even_gb_per_s"], 1 / row["encode_gb_per_s"] + 1 / row["decode_gb_per_s"]),
        (row["stored_break_even_gb_per_s"], 1 / row["decode_gb_per_s"]),
    ]:
        assert codings + 1 / row["ratio"] / link == pytest.approx(1 / link)
    assert "beats a raw copy on a link below" in cli.run(*options).stdout


def test_a_missing_module_or_a_bad_qp_leaves_no_file(cli):
    cli.write("scan", npy_of(SCAN))
    cli.fails("pack", "scan", "out", "--codec", "video:52", cause="0 to 51", status=2)
    without = os.environ | {"WIDELANE_FFMPEG": "no-such-module.so"}
    cli.fails("pack", "scan", "out", "--codec", "video:22", cause="libavcodec", env=without)
