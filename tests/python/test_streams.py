"""Calls are ordered on the caller's stream in both directions, even when that stream runs late."""

import pytest
import torch
from samples import Foreign, activations, assert_identical

import widelane as wl

SHAPE = (8, 4096, 128)

pytestmark = pytest.mark.parametrize("codec", ["auto", "raw", "lossless"])


def delay():
    """Keeps the current stream busy for about 50 ms."""
    torch.cuda._sleep(100_000_000)


@pytest.fixture
def truth(cuda, codec):
    """What must arrive. The test runs on a stream that does not wait for the default one."""
    t = activations(SHAPE, device=cuda)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        # First calls allocate and load kernels, and the waits in that would hide a missing one.
        wl.decode(wl.encode(t, codec, "cpu"))
        wl.move(t, cuda, codec)
        wl.move(t, "cpu", codec)
        spare = [torch.zeros_like(t) for _ in range(4)]
        del spare
        torch.cuda.synchronize()
        # Pooled buffers now hold this data, so the test needs other data.
        yield t.neg_()


def written_late(truth):
    t = torch.zeros_like(truth)
    delay()
    return t.copy_(truth)


def test_encode_waits_for_the_writer(truth, codec, target):
    assert_identical(wl.decode(bytes(wl.encode(written_late(truth), codec, target))), truth)


def test_encode_waits_for_a_dlpack_producer(truth, codec):
    assert_identical(wl.decode(bytes(wl.encode(Foreign(written_late(truth)), codec))), truth)


def test_decode_waits_for_readers_of_the_memory_that_it_is_given(truth, codec):
    frame = wl.encode(truth, codec, "cpu")
    old = torch.ones_like(truth)
    delay()
    seen = old.clone()
    del old  # Torch hands this block to the next tensor on the stream, while the clone is pending.
    restored = wl.decode(frame)
    assert (seen == 1).all()
    assert_identical(restored, truth)


@pytest.mark.parametrize("non_blocking", [False, True])
def test_move_reads_after_the_writer_and_before_the_next(truth, codec, target, non_blocking):
    t = written_late(truth)
    moved = wl.move(t, target, codec, non_blocking)
    if moved is not t:
        t.zero_()
    seen = moved.clone() if moved.is_cuda else moved
    wl.synchronize()
    # A copy on the host, so that nothing but synchronize can have waited for a host result.
    assert_identical(seen.cpu().clone(), truth)


def test_a_dropped_source_from_another_stream_is_not_reused_early(truth, codec, cuda):
    t = truth.clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay()
        moved = wl.move(t, cuda, codec, non_blocking=True)
    del t
    intruder = torch.zeros_like(truth)
    torch.cuda.synchronize()
    assert not intruder.any()
    assert_identical(moved, truth)


def test_many_queued_moves_share_the_pool_safely(truth, codec, cuda):
    delay()
    moved = [wl.move(truth + i, cuda, codec, non_blocking=True) for i in range(12)]
    for i, result in enumerate(moved):
        assert torch.equal(result, truth + i)
