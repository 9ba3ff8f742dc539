"""Which tensors `fixed` and `video` leave exact. Names play no part."""

import io
import json

import numpy as np
import pytest
from cli_inputs import INDEX, normal, npy_of, npz_of
from safetensors.numpy import load, save

SMALL = {
    "variance": normal(2048) ** 4,
    "scale": normal(1, 768, 1, 1),
    "output bias": normal(1, 70_000),
    "token types": normal(2, 768),
    "stem": normal(64, 3, 7, 7),
    "state matrix": normal(4100, 16),
}
LARGE = {"embedding": normal(1200, 512), "norm.bias": normal(256, 256)}


def exact_in(report):
    return {tensor["name"] for tensor in report["tensors"] if tensor["exact"]}


@pytest.mark.parametrize("codec", ["fixed:8", "fixed:2", "video:30"])
@pytest.mark.parametrize("write", [save, npz_of])
def test_a_checkpoints_small_tensors_stay_exact(cli, codec, write):
    restored, report = cli.round_trip(write(SMALL | LARGE), "--codec", codec)
    tensors = load(restored) if write is save else np.load(io.BytesIO(restored))
    same = {name for name, array in (SMALL | LARGE).items() if np.array_equal(tensors[name], array)}
    assert same == exact_in(report) == set(SMALL)


def test_shards_are_judged_as_one_checkpoint(cli):
    for name, tensor in (SMALL | LARGE).items():
        cli.write(f"model/{name}", save({name: tensor}))
    index = {"weight_map": {name: name for name in SMALL | LARGE}}
    cli.write(f"model/{INDEX}", json.dumps(index).encode())
    assert exact_in(cli.json("pack", "model", "packed", "--codec", "fixed:4")) == set(SMALL)


@pytest.mark.parametrize(
    ("tensors", "exact"),
    [
        ({"scale": normal(4096), "shift": normal(4096)}, {"scale", "shift"}),
        ({"keys": normal(3, 16, 64), "values": normal(3, 16, 64)}, set()),
        ({"signal": normal(100_000), "window": normal(512)}, {"window"}),
    ],
    ids=["only norms", "a short KV cache", "a long vector"],
)
def test_a_file_without_a_large_matrix(cli, tensors, exact):
    assert exact_in(cli.round_trip(save(tensors), "--codec", "fixed:4")[1]) == exact


@pytest.mark.parametrize("data", [npy_of(normal(2048)), save({"bias": normal(2048)})], ids=len)
def test_a_lone_tensor_gets_the_codec(cli, data):
    report = cli.round_trip(data, "--codec", "fixed:4")[1]
    assert (exact_in(report), report["ratio"] > 4) == (set(), True)


def test_a_bound_applies_to_small_tensors_too(cli):
    tensors = {"bias": normal(2048), "weight": normal(256, 256)}
    assert exact_in(cli.round_trip(save(tensors), "--codec", "bounded:0.1")[1]) == set()
