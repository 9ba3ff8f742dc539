"""Every kind of torch tensor comes back from a frame."""

import math
import random

import pytest
import torch
from samples import DTYPES, FLOATS, activations, assert_identical, random_bits, relative_error

import widelane as wl

VIEWS = {
    "sliced": lambda t: t[1:, :, 3:-2, 5:],
    "stepped": lambda t: t[:, ::2, ::3],
    "transposed": lambda t: t.transpose(1, 3),
    "expanded": lambda t: t[:1, :, :1].expand(5, -1, 7, -1),
    "misaligned": lambda t: t.flatten()[1:],
    "channels_last": lambda t: t.contiguous(memory_format=torch.channels_last),
    "overlapping": lambda t: t.unfold(2, 8, 3),
    "diagonal": lambda t: t.diagonal(dim1=2, dim2=3),
}


@pytest.mark.parametrize("codec", ["lossless", "raw", "auto"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(device, dtype, codec):
    t = random_bits((37, 129), dtype, device)
    frame = wl.encode(t, codec)
    assert f"torch.{frame.dtype}" == str(dtype)
    assert_identical(wl.decode(frame), t)


@pytest.mark.parametrize("codec", ["lossless", "raw", "fixed:8"])
@pytest.mark.parametrize(
    "shape", [(), (1,), (0,), (3, 0, 5), (7,), (1, 1), (513, 65), (2, 3, 1, 5, 2, 7), (1,) * 20]
)
def test_every_shape(device, shape, codec):
    t = activations(shape, device=device)
    restored = wl.decode(bytes(wl.encode(t, codec)), device)
    assert restored.shape == shape
    torch.testing.assert_close(restored, t, rtol=0, atol=0.25 if codec == "fixed:8" else 0)


@pytest.mark.parametrize("codec", ["lossless", "raw", "fixed:4"])
@pytest.mark.parametrize("name", VIEWS)
def test_a_view_codes_like_its_copy(device, name, codec):
    view = VIEWS[name](activations((3, 4, 70, 64), device=device))
    copy = view.clone(memory_format=torch.contiguous_format)
    assert_identical(wl.decode(wl.encode(view, codec)), wl.decode(wl.encode(copy, codec)))


def test_an_address_that_is_no_multiple_of_the_element():
    t = activations((100, 64), torch.float32)
    memory = bytearray(1) + t.numpy().tobytes()
    odd = torch.frombuffer(memory, dtype=t.dtype, offset=1).view(t.shape)
    assert odd.data_ptr() % 2 == 1
    assert_identical(wl.decode(wl.encode(odd)), t)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
def test_special_values(device, dtype):
    info = torch.finfo(dtype)
    special = [math.nan, math.inf, -math.inf, -0.0, info.max, info.min, info.tiny / 4]
    t = activations((300, 64), dtype)
    t.view(-1)[::41] = torch.tensor(special, dtype=dtype).repeat(67)[: math.ceil(t.numel() / 41)]
    assert_identical(wl.decode(wl.encode(t.to(device))), t)


@pytest.mark.parametrize("value", [0.0, 1.5])
def test_constant_tensors(device, value):
    t = torch.full((1024, 64), value, dtype=torch.bfloat16, device=device)
    frame = wl.encode(t)
    assert frame.ratio > 1.5
    assert_identical(wl.decode(frame), t)


def test_random_bytes_barely_grow(device):
    t = random_bits((1 << 20,), torch.uint8, device)
    assert wl.encode(t).nbytes <= t.nbytes * 1.01


def test_lazy_conjugate_and_negative(device):
    t = torch.view_as_complex(activations((50, 33, 2), torch.float32, device))
    conjugate = t.conj()
    assert conjugate.is_conj()
    assert conjugate.imag.is_neg()
    assert torch.equal(wl.decode(wl.encode(conjugate)), t.conj_physical())
    assert torch.equal(wl.decode(wl.encode(conjugate.imag)), -t.imag)


def test_tensors_that_require_grad(device):
    parameter = torch.nn.Parameter(activations(device=device))
    for t in (parameter, parameter * 2):
        restored = wl.decode(wl.encode(t))
        assert type(restored) is torch.Tensor
        assert not restored.requires_grad
        assert_identical(restored, t)


def test_inference_mode(device):
    with torch.inference_mode():
        t = activations(device=device)
        assert_identical(wl.decode(wl.encode(t)), t)


def test_torch_defaults_do_not_leak_into_the_result():
    t = activations()
    frame = wl.encode(t)
    with torch.device("meta"):
        restored = wl.decode(frame)
    assert_identical(restored, t)


def test_more_than_2_to_the_31_bytes(device):
    block = activations((4099, 128), device=device)
    t = block.expand(2050, -1, -1).contiguous()
    t[-1, -1] = 7
    assert t.nbytes > 2**31
    frame = wl.encode(t, device="cpu")
    assert torch.equal(wl.decode(frame).view(torch.int64), t.view(torch.int64))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_each_further_bit_lowers_the_error(device, dtype):
    t = activations((2, 1024, 64), dtype, device)
    previous = 0.5
    for bits in range(2, 9):
        frame = wl.encode(t, f"fixed:{bits}")
        assert frame.nbytes == wl.max_frame_bytes(t, f"fixed:{bits}")
        assert frame.nbytes * 8 / t.numel() < bits + 1
        error = relative_error(wl.decode(frame), t)
        assert error < previous * 0.8
        previous = error


def test_naming_the_channel_axis_helps_nchw(device):
    offsets = torch.linspace(-50, 50, 64).view(1, 64, 1, 1)
    t = (activations((2, 64, 32, 32), torch.float32) + offsets).to(device)
    named = relative_error(wl.decode(wl.encode(t, "fixed:4", channel_axis=1)), t)
    assert named < relative_error(wl.decode(wl.encode(t, "fixed:4")), t)
    assert_identical(wl.decode(wl.encode(t, channel_axis=1)), t)


@pytest.mark.parametrize("seed", range(40))
def test_random_views_survive_any_route(device, seed):
    choose = random.Random(seed)
    shape = [choose.choice([1, 2, 3, 17, 64, 130]) for _ in range(choose.randint(1, 3))]
    if choose.random() < 0.5:
        t = random_bits(shape, choose.choice(DTYPES), device, seed)
    else:
        t = activations(shape, choose.choice(FLOATS), device, seed)
    t = t[tuple(slice(choose.randint(0, n // 2), None, choose.randint(1, 3)) for n in shape)]
    t = t.permute(choose.sample(range(t.ndim), t.ndim))
    frame = wl.encode(
        t,
        choose.choice(["lossless", "raw", "auto"]),
        choose.choice([None, "cpu"]),
        channel_axis=choose.randrange(-t.ndim, t.ndim),
    )
    assert_identical(
        wl.decode(choose.choice([frame, bytes(frame)]), choose.choice(["cpu", device])), t
    )
