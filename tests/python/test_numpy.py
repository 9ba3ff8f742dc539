import ml_dtypes
import numpy as np
import pytest
import torch
from samples import activations, assert_identical

import widelane as wl

DTYPES = [
    *"?bBhHiIlLqQefdFD",
    ml_dtypes.bfloat16,
    ml_dtypes.float8_e4m3fn,
    ml_dtypes.float8_e5m2,
]


def values(shape=(6, 50, 33)):
    return activations(shape, torch.float32).numpy()


def read_only(array):
    array.flags.writeable = False
    return array


def packed_field(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


LAYOUTS = {
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1, :, ::-2],
    "broadcast": lambda a: np.broadcast_to(a[0, 0], (9, 33)),
    "read_only": read_only,
    "big_endian": lambda a: a.astype(">f4")[:, ::-1],
    "big_endian_complex": lambda a: (a + 2j).astype(">c8"),
    "packed_field": packed_field,
    "misaligned": lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1),
    "empty": lambda a: a[:, :0],
    "zero_dimensions": lambda a: a[0, 0, 0, ...],
    "scalar": lambda a: a[0, 0, 0],
    "subclass": lambda a: a.view(np.recarray),
}


@pytest.mark.parametrize("dtype", DTYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_every_dtype(dtype):
    array = np.abs(values()).astype(dtype)
    restored = wl.decode(wl.encode(array))
    assert (type(restored), restored.dtype, restored.shape) == (np.ndarray, dtype, array.shape)
    assert restored.flags.writeable
    assert restored.tobytes() == array.tobytes()


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout(name):
    array = LAYOUTS[name](values())
    for restored in (wl.decode(wl.encode(array)), wl.move(array, "cpu", "lossless")):
        assert restored.dtype == array.dtype.newbyteorder("=")
        assert restored.shape == array.shape
        np.testing.assert_array_equal(restored, array)


def test_big_endian_keeps_nan_payloads():
    words = np.array([0x7F800001, 0xFFC12345], ">u4")
    assert wl.decode(wl.encode(words.view(">f4"))).view("u4").tolist() == words.tolist()


def test_bfloat16_passes_between_torch_and_numpy(device):
    t = activations(device=device)
    array = wl.decode(wl.encode(t), framework="numpy")
    assert array.dtype == ml_dtypes.bfloat16
    assert_identical(wl.decode(wl.encode(array), device, "torch"), t)


def test_bytes_default_to_torch():
    assert isinstance(wl.decode(bytes(wl.encode(values()))), torch.Tensor)


def test_auto_returns_the_array_itself():
    array = values()
    assert wl.move(array, "cpu") is array


@pytest.mark.parametrize("codec", ["auto", "lossless"])
def test_an_array_sent_to_a_gpu_becomes_a_tensor(cuda, codec):
    array = values()
    for result in (wl.move(array, cuda, codec), wl.decode(wl.encode(array, codec), cuda)):
        assert result.device == cuda
        assert_identical(result, torch.from_numpy(array))
    with pytest.raises(wl.Error, match="numpy array cannot be on a GPU"):
        wl.decode(wl.encode(array), cuda, "numpy")


@pytest.mark.parametrize(
    "dtype", [object, "U3", "datetime64[s]", "V2", np.longdouble, "i4,f4", ml_dtypes.float8_e4m3]
)
def test_other_dtypes_are_refused(dtype):
    with pytest.raises(wl.Error, match="unsupported dtype"):
        wl.encode(np.zeros(3, dtype))


def test_a_mask_is_not_dropped_silently():
    with pytest.raises(wl.Error, match="mask"):
        wl.encode(np.ma.masked_less(values(), 0))
