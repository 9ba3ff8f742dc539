import json
import struct

import ml_dtypes
import numpy as np
import pytest
from cli_inputs import LFS_POINTER, entry, noise, normal, safetensors_of
from safetensors.numpy import load, save

FOUR = json.dumps(entry(0, 4))
ONE = f'{{"a":{FOUR}}}'
VALUES = normal(64, 64).tobytes()

ORDINARY = {
    "whitespace around": (f" \n\t{ONE}\r\n   ", b"abcd", ["a"]),
    "no tensors": ({}, b"", []),
    "only metadata": ({"__metadata__": {"shape": "dtype"}}, b"", []),
    "null metadata": ({"__metadata__": None, "a": entry(0, 4)}, b"abcd", ["a"]),
    "scalar": ({"a": entry(0, 4, "F32", [])}, b"abcd", ["a"]),
    "zero dimension": ({"a": entry(0, 0, "F32", [3, 0, 2**30])}, b"", ["a"]),
    "shared offset": (
        {"a": entry(0, 4), "b": entry(0, 0), "c": entry(0, 0), "d": entry(4, 4)},
        b"abcd",
        ["b", "c", "a", "d"],
    ),
    "any order": (
        {"a": entry(2, 4), "__metadata__": {}, "b": dict(reversed(entry(0, 2).items()))},
        b"abcd",
        ["b", "a"],
    ),
    "unknown field": ({"a": {**entry(0, 4), "extra": {"shape": [1]}}}, b"abcd", ["a"]),
    "unaligned": (
        {"a": entry(0, 1), "b": entry(1, 1 + len(VALUES), "F32", [64, 64])},
        b"x" + VALUES,
        ["a", "b"],
    ),
    "escapes": ({'é"\\/\n\0😀': entry(0, 4)}, b"abcd", ['é"\\/\n\0😀']),
    "empty name": ({"": entry(0, 4)}, b"abcd", [""]),
    "length like JSON": (ONE.ljust(ord("{")), b"abcd", ["a"]),
    "length like a pickle": (ONE.ljust(0x0280), b"abcd", ["a"]),
    "long header": ({"__metadata__": {"a": noise(1 << 20).hex()}}, b"", []),
}

BROKEN = {
    "empty file": (b"", "the file is empty"),
    "short length": (b"\x10\0\0", "truncated"),
    "header past the end": (struct.pack("<Q", 1000) + b"{}", "runs past the end"),
    "header above 100 MB": (struct.pack("<Q", 100_000_001) + b"{}", "above the limit"),
    "length of all ones": (b"\xff" * 8 + b"{}", "above the limit"),
    "bad JSON": (safetensors_of(ONE[:-1], b"abcd"), "bad JSON"),
    "text after the JSON": (safetensors_of(ONE + "x", b"abcd"), "bad JSON"),
    "NUL after the JSON": (safetensors_of(ONE + "\0", b"abcd"), "a NUL byte"),
    "not UTF-8": (safetensors_of(b'{"\xff":1}'), "UTF-8"),
    "not an object": (safetensors_of("[]"), "not a JSON object"),
    "deep": (safetensors_of('{"__metadata__":' + "[" * 100_000), "levels of nesting"),
    "repeated name": (safetensors_of(f'{{"a":{FOUR},"\\u0061":{FOUR}}}', b"abcd"), "is repeated"),
    "gap": (safetensors_of({"a": entry(0, 1), "b": entry(2, 4)}, b"abcd"), "gap of 1 bytes"),
    "gap at the start": (safetensors_of({"a": entry(1, 4)}, b"abcd"), "gap of 1 bytes"),
    "overlap": (safetensors_of({"a": entry(0, 3), "b": entry(2, 4)}, b"abcd"), "'b' overlaps"),
    "wrong size": (safetensors_of({"a": entry(0, 4, "F32", [2])}, b"abcd"), "disagrees"),
    "half a byte": (safetensors_of({"a": entry(0, 1, "F4", [3])}, b"a"), "disagrees"),
    "shape overflow": (safetensors_of({"a": entry(0, 0, "U8", [2**32] * 2)}), "overflows"),
    "offset overflow": (safetensors_of({"a": entry(0, 2**64, "U8", [1])}), "overflows"),
    "negative": (safetensors_of({"a": entry(0, 4, "U8", [-2, -2])}, b"abcd"), "negative"),
    "fraction": (safetensors_of({"a": entry(0, 4, "U8", [4.5])}, b"abcd"), "no integer"),
    "backwards": (safetensors_of({"a": entry(4, 0, "U8", [4])}, b"abcd"), "end before"),
    "65 axes": (safetensors_of({"a": entry(0, 1, "U8", [1] * 65)}, b"a"), "64 dimensions"),
    "no dtype": (safetensors_of({"a": {"shape": [], "data_offsets": [0, 0]}}), "no dtype"),
    "trailing bytes": (safetensors_of(ONE, b"abcdef"), "2 trailing bytes"),
    "missing bytes": (safetensors_of(ONE, b"a"), "3 bytes of tensor data are missing"),
    "a terabyte missing": (safetensors_of({"a": entry(0, 2**40)}), "are missing"),
    "LFS pointer": (LFS_POINTER, "Git LFS pointer"),
    "web page": (b"<!DOCTYPE html><title>404</title>", "not a safetensors, npy or npz file"),
}

BITS = {
    4: ["F4"],
    6: ["F6_E2M3", "F6_E3M2"],
    8: ["BOOL", "U8", "I8", "F8_E4M3", "F8_E5M2", "F8_E4M3FNUZ", "F8_E5M2FNUZ", "F8_E8M0"],
    16: ["U16", "I16", "F16", "BF16"],
    24: ["OF_THE_FUTURE"],
    32: ["U32", "I32", "F32"],
    64: ["U64", "I64", "F64", "C64"],
}


@pytest.mark.parametrize(("header", "data", "names"), ORDINARY.values(), ids=ORDINARY)
def test_an_ordinary_file_comes_back(cli, header, data, names):
    report = cli.restores(safetensors_of(header, data))
    assert [tensor["name"] for tensor in report["tensors"]] == names


@pytest.mark.parametrize(("data", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_file_is_refused(cli, data, cause):
    cli.refuses(data, cause)


@pytest.mark.parametrize(
    ("bits", "dtype"), [(bits, dtype) for bits, dtypes in BITS.items() for dtype in dtypes]
)
def test_every_dtype_is_compressed_and_only_three_with_loss(cli, bits, dtype):
    if dtype == "F64":
        data = normal(96, 64, dtype=np.float64).tobytes()
    else:
        data = (normal(96 * 64 * bits // 8) + 60).astype(np.uint8).tobytes()
    file = safetensors_of({"a": entry(0, len(data), dtype, [96, 64])}, data)
    assert cli.restores(file)["ratio"] > 1.1
    cli.restores(file, "--codec", "raw")
    restored, report = cli.round_trip(file, "--codec", "fixed:4")
    exact = dtype not in ("F16", "BF16", "F32")
    assert report["tensors"][0]["exact"] == exact
    assert (restored == file) == exact


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_every_bit_pattern_comes_back(cli, dtype):
    patterns = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 64)
    report = cli.restores(save({"a": np.concatenate([patterns, normal(4096, 64, dtype=dtype)])}))
    assert report["ratio"] > 1


def test_a_lossy_codec_changes_only_floats(cli):
    exact = {"ids": np.arange(5000), "mask": normal(5000) > 0, "tiny": normal(8)}
    values = normal(2, 200, 64)
    restored, report = cli.round_trip(save({"x": values, **exact}), "--codec", "FIXED:6")
    tensors = load(restored)
    assert 0 < np.linalg.norm(tensors["x"] - values) < 0.05 * np.linalg.norm(values)
    for name, array in exact.items():
        assert tensors[name].tobytes() == array.tobytes()
    assert {t["name"] for t in report["tensors"] if t["exact"]} == set(exact)
    assert "kept exact: ids (int64)" in cli.run("pack", "input", "x", "--codec", "fixed:6").stdout


def test_the_channel_axis_can_be_named(cli):
    means = 50 * normal(1, 64, 1, 1)
    values = normal(1, 64, 16, 64) + means
    errors = []
    for axis in (1, -1):
        file = save({"x": values, "bias": normal(500)})
        restored, _ = cli.round_trip(file, "--codec", "fixed:4", "--channel-axis", axis)
        errors.append(np.linalg.norm(load(restored)["x"] - values))
    assert errors[0] < errors[1] / 4
