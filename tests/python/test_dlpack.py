import gc
import os
import weakref

import numpy as np
import pytest
import torch
from samples import DTYPES, Foreign, activations, assert_identical, random_bits

import widelane as wl


class BeforeVersionOne(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_in_and_out(device, dtype):
    t = random_bits((9, 70), dtype, device)
    frame = wl.encode(Foreign(t))
    assert f"torch.{frame.dtype}" == str(dtype)
    array = wl.decode(frame)
    assert not isinstance(array, torch.Tensor)
    restored = torch.from_dlpack(array)
    assert restored.device == device
    assert_identical(restored, t)


@pytest.mark.parametrize("producer", [Foreign, BeforeVersionOne])
@pytest.mark.parametrize(
    "select", [lambda t: t[1:, 3::2].mT, lambda t: t[:, :0], lambda t: t[1, 2, 3]]
)
def test_strided_empty_and_scalar_arrays(device, producer, select):
    t = select(activations(device=device))
    assert_identical(torch.from_dlpack(wl.decode(wl.encode(producer(t)))), t)


def test_a_read_only_producer():
    array = np.frombuffer(bytes(range(200)), np.int16)[::-1]
    np.testing.assert_array_equal(np.from_dlpack(wl.decode(wl.encode(Foreign(array)))), array)


def test_a_pinned_producer_is_on_the_cpu(cuda):
    t = activations().pin_memory()
    frame = wl.encode(Foreign(t))
    assert frame.device == "cpu"
    assert_identical(wl.decode(frame, framework="torch"), t)


def test_the_producer_is_let_go():
    array = np.arange(100)
    reference = weakref.ref(array)
    frame = wl.encode(Foreign(array))
    del array
    assert reference() is None
    assert frame.shape == (100,)


def test_a_consumer_keeps_the_result_alive(device):
    t = activations(device=device)
    restored = torch.from_dlpack(wl.decode(wl.encode(t), framework="dlpack"))
    gc.collect()
    wl.decode(wl.encode(torch.zeros_like(t)), framework="dlpack")
    assert_identical(restored, t)


@pytest.mark.parametrize("codec", ["auto", "raw", "lossless"])
def test_move(device, target, codec):
    t = activations(device=device)
    moved = torch.from_dlpack(wl.move(Foreign(t), target, codec))
    assert moved.device == target
    assert_identical(moved, t)


def test_an_unknown_device_is_refused():
    class OnMetal(Foreign):
        def __dlpack_device__(self):
            return 8, 0

    with pytest.raises(wl.Error, match="device type 8"):
        wl.encode(OnMetal(np.zeros(3)))


def test_a_producer_that_fails_is_the_cause():
    with pytest.raises(wl.Error, match="require gradient") as caught:
        wl.encode(Foreign(torch.zeros(3, requires_grad=True)))
    assert isinstance(caught.value.__cause__, BufferError)


def test_a_producer_that_returns_no_capsule():
    class Broken(Foreign):
        def __dlpack__(self, **options):
            return "capsule"

    with pytest.raises(wl.Error, match="capsule"):
        wl.encode(Broken(np.zeros(3)))


def test_cupy(cuda):
    cupy = pytest.importorskip("cupy")
    expected = activations(dtype=torch.float16).numpy()
    array = cupy.asarray(expected)[:, 5:]
    frame = wl.encode(array, device="cpu")
    np.testing.assert_array_equal(cupy.from_dlpack(wl.decode(frame)).get(), expected[:, 5:])
    np.testing.assert_array_equal(np.from_dlpack(wl.move(array, "cpu")), expected[:, 5:])


def test_jax(cuda):
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Or it takes most of the card.
    jax = pytest.importorskip("jax")
    expected = wl.decode(wl.encode(activations()), framework="numpy")
    array = jax.device_put(expected)
    restored = jax.dlpack.from_dlpack(wl.decode(wl.encode(array, device="cpu")))
    assert restored.devices() == array.devices()
    assert np.asarray(restored).tobytes() == expected.tobytes()
