import pytest
import torch
from samples import activations, assert_identical, random_bits, relative_error

import widelane as wl


@pytest.mark.parametrize("non_blocking", [False, True])
@pytest.mark.parametrize("codec", ["auto", "raw", "lossless"])
@pytest.mark.parametrize("shape", [(), (0, 4), (3, 200, 64), (8, 4099, 128)])
def test_exact_codecs(device, target, shape, codec, non_blocking):
    t = activations(shape, device=device)
    moved = wl.move(t, target, codec, non_blocking)
    wl.synchronize()
    assert moved.device == target
    assert_identical(moved, t)


def test_a_lossy_codec_is_applied_even_on_one_device(device, target):
    t = activations(device=device)
    moved = wl.move(t, target, "fixed:4")
    assert moved.device == target
    assert 0.01 < relative_error(moved, t) < 0.15


def test_only_auto_returns_the_tensor_itself(device):
    t = activations(device=device)
    assert wl.move(t, device) is t
    assert wl.move(t, device.type) is t
    for codec in ("raw", "lossless"):
        assert wl.move(t, device, codec).data_ptr() != t.data_ptr()


@pytest.mark.parametrize("codec", ["raw", "lossless"])
def test_layout_is_kept_as_by_to(device, target, codec):
    t = activations((2, 8, 20, 30), device=device).contiguous(memory_format=torch.channels_last)
    for view in (t, t[:, 1:, ::2], t[:1].expand(3, -1, -1, -1)):
        moved = wl.move(view, target, codec, channel_axis=1)
        assert moved.stride() == view.to(target, copy=True).stride()
        assert_identical(moved, view)


@pytest.mark.parametrize("codec", ["auto", "raw", "lossless"])
def test_a_lazy_view_that_is_not_waited_for(device, target, codec):
    z = torch.view_as_complex(activations((4096, 64, 2), torch.float32, device))
    for lazy, wanted in ((z.conj(), z.conj_physical()), (z.conj().imag, -z.imag)):
        moved = wl.move(lazy, target, codec, non_blocking=True)
        wl.synchronize()
        assert torch.equal(moved.cpu(), wanted.cpu())


@pytest.mark.parametrize("codec", ["raw", "lossless"])
def test_other_dtypes_and_lazy_conjugates(device, target, codec):
    conjugate = torch.view_as_complex(activations((50, 2), torch.float32, device)).conj()
    for t in (random_bits((33, 7), torch.int64, device), conjugate):
        assert_identical(wl.move(t, target, codec), t)


@pytest.mark.parametrize("codec", ["auto", "lossless"])
def test_results_on_the_host_are_pinned(cuda, codec):
    assert wl.move(activations(device=cuda), "cpu", codec).is_pinned()


@pytest.mark.parametrize("codec", ["auto", "lossless", "fixed:2"])
def test_the_gradient_returns_exactly(device, target, codec):
    t = activations(dtype=torch.float32, device=device).requires_grad_()
    gradient = activations(dtype=torch.float32, device=target, seed=1)
    wl.move(t, target, codec).backward(gradient)
    assert t.grad.device == device
    assert_identical(t.grad, gradient)


def test_second_derivatives(device, target):
    t = activations((3, 4), torch.float64, device).requires_grad_()
    (slope,) = torch.autograd.grad(
        wl.move(t, target, "lossless").pow(3).sum(), t, create_graph=True
    )
    (curvature,) = torch.autograd.grad(slope.sum(), t)
    torch.testing.assert_close(curvature, 6 * t.detach())


def test_a_sparse_gradient(device, target):
    table = activations((10, 4), torch.float32, device).requires_grad_()
    rows = torch.tensor([2, 2, 7], device=target)
    torch.nn.functional.embedding(rows, wl.move(table, target, "raw"), sparse=True).sum().backward()
    assert table.grad.to_dense()[:, 0].tolist() == [0, 0, 2, 0, 0, 0, 0, 1, 0, 0]


def test_no_graph_is_built_without_grad_mode(device, target):
    t = torch.nn.Parameter(activations(device=device))
    with torch.no_grad():
        assert not wl.move(t, target, "lossless").requires_grad


@pytest.mark.parametrize("codec", ["auto", "lossless"])
def test_between_two_gpus(cuda, codec):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    t = activations((8, 4099, 128), device=cuda)
    there = wl.move(t, "cuda:1", codec)
    assert there.device == torch.device("cuda:1")
    assert_identical(wl.move(there, cuda, codec), t)
    assert torch.cuda.current_device() == 0
