"""`bounded` keeps its promise on arrays as users have them, and integers are predicted."""

import pickle
import zlib

import numpy as np
import pytest
import torch
from samples import assert_identical

import widelane as wl


def picture(height=120, width=200):
    """[H, W, 3] from 0 to 255: slow waves, with noise that the colours mostly share."""
    random = np.random.default_rng(0)
    y, x, c = np.ogrid[:height, :width, :3]
    waves = 128 + 100 * np.sin(x / 40 + c) * np.cos(y / 30)
    return waves + random.normal(0, 3, (height, width, 1)) + random.normal(0, 0.4, waves.shape)


LAYOUTS = {
    "channels last": lambda a: a,
    "channels first": lambda a: np.ascontiguousarray(a.transpose(2, 0, 1)),
    "batch": lambda a: np.stack([a, a[::-1]]),
    "fortran": np.asfortranarray,
    "reversed": lambda a: a[::-1, ::-1],
    "columns": lambda a: a.reshape(-1, 3),
}


@pytest.mark.parametrize("bound", [0, 1e-30, 0.01, 2.5, 1e30])
@pytest.mark.parametrize("dtype", ["u1", "i2", "u4", "i8", "f2", "f4", "f8"])
def test_no_value_moves_further_than_the_bound(dtype, bound):
    array = picture().astype(dtype)
    restored = wl.decode(wl.encode(array, f"bounded:{bound}"))
    assert (restored.dtype, restored.shape) == (array.dtype, array.shape)
    assert np.abs(restored.astype(float) - array.astype(float)).max() <= bound


@pytest.mark.parametrize("layout", LAYOUTS)
def test_pictures_shrink_in_any_layout(layout):
    array = LAYOUTS[layout](picture().astype(np.uint8))
    exact, close = wl.encode(array), wl.encode(array, "bounded:4")
    assert np.array_equal(wl.decode(exact), array)
    assert close.nbytes < exact.nbytes < 0.6 * len(zlib.compress(array.tobytes()))


def test_a_looser_bound_never_costs_more():
    sizes = [wl.encode(picture(), f"bounded:1e{power}").nbytes for power in range(-12, 4)]
    assert sizes == sorted(sizes, reverse=True)
    assert sizes[-1] < 200


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_what_is_not_finite_keeps_its_bits(device, dtype):
    t = torch.from_numpy(picture()).to(device, dtype)
    t[5, :3, 0] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    restored = wl.decode(wl.encode(t, "bounded:0.7"))
    assert_identical(restored[5, :3, 0], t[5, :3, 0])
    assert (restored.double() - t.double())[t.isfinite()].abs().max() <= 0.7


def test_a_move_gives_what_a_frame_does(device, target):
    t = torch.from_numpy(picture()).to(device)
    frame = wl.encode(t, "bounded:0.1")
    assert_identical(wl.move(t, target, "bounded:0.1"), wl.decode(bytes(frame), target))


def test_a_frame_names_its_bound():
    frame = pickle.loads(pickle.dumps(wl.encode(picture(), "Bounded: 1e-3")))
    assert frame.codec == wl.Frame(bytes(frame)).codec == "bounded:0.001"


@pytest.mark.parametrize(
    ("dtype", "codec", "cause"),
    [
        ("f4", "bounded", "missing"),
        ("f4", "bounded:-1", "negative"),
        ("f4", "bounded:nan", "not a number"),
        ("f4", "bounded:inf", "infinite"),
        ("c8", "bounded:1", "complex64"),
        ("?", "bounded:1", "bool"),
    ],
)
def test_refusals_name_their_cause(dtype, codec, cause):
    with pytest.raises(wl.Error, match=cause):
        wl.encode(np.zeros(9, dtype), codec)
