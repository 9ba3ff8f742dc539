import io
import pickle

import ml_dtypes
import numpy as np
import pytest
from cli_inputs import normal, npy_of, npy_with_header, patched, zip_of

VALUES = normal(100, 64)
GOOD = "{'descr': '<i2', 'fortran_order': False, 'shape': (2,)}"
RECORD = np.dtype([("it's", "<f4", (2, 3)), ("inner", [("a", "u1"), ("b", ">i8")])], align=True)

ARRAYS = {
    "big-endian": VALUES.astype(">f4"),
    "big-endian complex": VALUES.astype(">c16"),
    "Fortran": np.asfortranarray(normal(7, 33, 65)),
    "big-endian Fortran": np.asfortranarray(VALUES.astype(">f2")),
    "scalar": np.array(1.5),
    "empty": normal(0, 5),
    "bool": VALUES > 0,
    "long double": VALUES.astype(np.longdouble),
    "text": np.array(["naïve", "x"] * 200),
    "dates": np.arange(500).astype(">M8[ns]"),
    "structured": np.ones((30, 20), RECORD, order="F"),
    "bfloat16": VALUES.astype(ml_dtypes.bfloat16),
    "float8_e4m3fn": VALUES.astype(ml_dtypes.float8_e4m3fn),
    "float8_e5m2": VALUES.astype(ml_dtypes.float8_e5m2),
}

HEADERS = {
    "any order": "{'shape': (2,), 'fortran_order': False, 'descr': '<i2', }\n",
    "Python 2": "{u'descr': u'<i2', 'fortran_order': False, 'shape': (2L,)}\n",
    "double quotes": '{"descr":"=i2","fortran_order":True,"shape":(2,)}',
    "any offset": GOOD + " " * 4321 + "\n",
}


def changed(old, new):
    return npy_with_header(GOOD.replace(old, new), b"abcd")


BROKEN = {
    "version 4": (npy_with_header(GOOD, b"abcd", 4), "npy version 4.0"),
    "cut header": (npy_with_header(GOOD)[:30], "runs past the end"),
    "huge header": (patched(npy_with_header(GOOD, b"", 2), 8, b"\xff" * 4), "above the limit"),
    "cut data": (npy_with_header(GOOD, b"abc"), "1 bytes of the array are missing"),
    "code": (changed("(2,)", "(len('ab'),)"), "not a Python literal"),
    "no shape": (changed(", 'shape': (2,)", ""), "has no 'shape'"),
    "repeated key": (changed("}", ", 'shape': (1,)}"), "repeated key"),
    "bare shape": (changed("(2,)", "(2)"), "not a tuple"),
    "negative": (changed("(2,)", "(-2,)"), "negative"),
    "overflow": (changed("(2,)", f"({2**32}, {2**32})"), "overflows"),
    "deep": (changed("(2,)", "(" * 5000), "levels of nesting"),
    "unknown type": (changed("<i2", "<x2"), "'<x2' is not a numpy type"),
    "order": (changed("False", "'C'"), "not True or False"),
    "objects": (npy_of(np.array([{}, 1])), "convert it with numpy.save"),
    "object field": (npy_of(np.zeros(2, [("a", "O")])), "convert it with numpy.save"),
    "old .pt": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "convert it with safetensors"),
    ".pt": (zip_of({"model/data.pkl": pickle.dumps({})}), "convert it with safetensors"),
}


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_comes_back(cli, version):
    (tensor,) = cli.restores(npy_of(VALUES, version))["tensors"]
    assert (tensor["dtype"], tensor["shape"]) == ("float32", [100, 64])
    assert tensor["ratio"] > 1.1


@pytest.mark.parametrize("array", ARRAYS.values(), ids=ARRAYS)
def test_an_array_comes_back(cli, array):
    (tensor,) = cli.restores(npy_of(array))["tensors"]
    assert (tensor["shape"], tensor["bytes"]) == (list(array.shape), array.nbytes)


@pytest.mark.parametrize("header", HEADERS.values(), ids=HEADERS)
def test_a_header_from_another_writer_is_read(cli, header):
    (tensor,) = cli.restores(npy_with_header(header, b"abcd"))["tensors"]
    assert (tensor["dtype"], tensor["shape"]) == ("int16", [2])


def test_arrays_appended_to_the_first_are_kept_exact(cli):
    restored, _ = cli.round_trip(npy_of(VALUES) * 2, "--codec", "fixed:4")
    assert restored[len(restored) // 2 :] == npy_of(VALUES)


@pytest.mark.parametrize(("data", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_file_is_refused(cli, data, cause):
    cli.refuses(data, cause)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["<f2", ">f2", ">f4"])
def test_loss_does_not_depend_on_the_layout(cli, dtype, order):
    array = np.array(VALUES, dtype, order=order)
    plain, _ = cli.round_trip(
        npy_of(np.array(array, "<" + dtype[1:], order="C")), "--codec=fixed:4"
    )
    restored, report = cli.round_trip(npy_of(array), "--codec=fixed:4")
    assert not report["tensors"][0]["exact"]
    np.testing.assert_array_equal(np.load(io.BytesIO(restored)), np.load(io.BytesIO(plain)))


def test_loss_on_an_opaque_type_asks_for_the_dtype(cli):
    file = npy_of(ARRAYS["bfloat16"])
    assert cli.restores(file)["ratio"] > 1.3
    cli.fails("pack", "input", "x", "--codec", "fixed:6", cause="--dtype bfloat16", status=2)

    restored, report = cli.round_trip(file, "--codec", "fixed:6", "--dtype", "bf16")
    assert report["tensors"][0]["dtype"] == "bfloat16"
    values = np.load(io.BytesIO(restored)).view(ml_dtypes.bfloat16).astype(np.float32)
    assert 0.01 < np.linalg.norm(values - VALUES) / np.linalg.norm(VALUES) < 0.05


@pytest.mark.parametrize("order", "CF")
def test_an_array_of_several_pieces_comes_back(cli, order):
    array = np.array(normal(3, 3001, 1001), ">f4", order=order)
    assert cli.restores(npy_of(array))["ratio"] > 1.1
