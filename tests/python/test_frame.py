"""What a Frame tells, where it lives, and what decode makes of damaged ones."""

import array
import copy
import gc
import mmap
import pickle

import numpy as np
import pytest
import torch
from samples import activations, assert_identical

import widelane as wl


def test_a_frame_describes_itself(device):
    t = activations(device=device)
    frame = wl.encode(t, "Fixed:4")
    assert (frame.codec, frame.dtype, frame.shape) == ("fixed:4", "bfloat16", (3, 200, 64))
    assert frame.device == str(device)
    assert frame.nbytes == len(bytes(frame))
    assert frame.ratio == pytest.approx(t.nbytes / frame.nbytes)
    assert f"fixed:4 bfloat16[3, 200, 64] on {device}" in repr(frame)
    parsed = wl.Frame(bytes(frame))
    assert (parsed.codec, parsed.shape, parsed.device) == ("fixed:4", (3, 200, 64), "cpu")


def test_the_default_is_lossless_and_auto_is_exact(device):
    t = activations(device=device)
    assert wl.encode(t).codec == "lossless"
    assert wl.encode(t).ratio > 1.3
    assert wl.encode(t, "auto", "cpu").codec in ("raw", "lossless")


@pytest.mark.parametrize("codec", ["lossless", "raw", "auto", "fixed:5"])
def test_frames_cross_devices_and_remember_their_source(device, target, codec):
    frame = wl.encode(activations(device=device), codec, target)
    assert frame.device == str(target)
    at_home, away, from_bytes = wl.decode(frame), wl.decode(frame, target), wl.decode(bytes(frame))
    assert (at_home.device, away.device, from_bytes.device.type) == (device, target, "cpu")
    assert_identical(away, at_home)
    assert_identical(from_bytes, at_home)


@pytest.mark.parametrize("spelling", ["cuda", "CUDA:0", 0, torch.device("cuda")], ids=repr)
def test_ways_to_name_a_gpu(cuda, spelling):
    assert wl.decode(wl.encode(activations()), spelling).device == cuda


def test_a_frame_does_not_depend_on_its_tensor(device):
    t = activations(device=device)
    frames = [wl.encode(t, codec) for codec in ("raw", "lossless")]
    t.zero_()
    for frame in frames:
        assert_identical(wl.decode(frame), activations())


@pytest.mark.parametrize("clone", [lambda f: pickle.loads(pickle.dumps(f)), copy.deepcopy])
def test_pickles_keep_device_and_framework(device, clone):
    t = activations(device=device)
    restored = wl.decode(clone(wl.encode(t)))
    assert restored.device == device
    assert_identical(restored, t)
    assert isinstance(wl.decode(clone(wl.encode(np.arange(5)))), np.ndarray)


@pytest.mark.parametrize(
    "wrap",
    [
        bytearray,
        memoryview,
        lambda data: array.array("B", data),
        lambda data: np.frombuffer(data, np.uint8),
        lambda data: memoryview(b"x" + data)[1:],
        lambda data: np.frombuffer(data, np.uint8).repeat(2)[::2],
    ],
    ids=["bytearray", "memoryview", "array", "numpy", "misaligned", "strided"],
)
def test_any_buffer_decodes(device, wrap):
    t = activations()
    assert_identical(wl.decode(wrap(bytes(wl.encode(t))), device), t)


def test_a_mapped_file_decodes_and_can_then_be_closed(tmp_path):
    t = activations()
    path = tmp_path / "frame"
    path.write_bytes(bytes(wl.encode(t)))
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        restored = wl.decode(mapped)
    assert_identical(restored, t)


def test_a_frame_keeps_its_buffer_in_place():
    t = activations()
    data = bytearray(bytes(wl.encode(t)))
    with memoryview(data) as memory:
        frame = wl.Frame(memory)
    with pytest.raises(BufferError):
        data.clear()
    del data, memory
    gc.collect()
    assert_identical(wl.decode(frame), t)


@pytest.mark.parametrize("codec", ["lossless", "raw", "fixed:4"])
def test_every_truncation_and_changed_byte_is_refused(device, codec):
    data = bytes(wl.encode(activations((5, 64)), codec))
    damaged = [data[:length] for length in range(len(data))] + [data + b"\0"]
    for position in range(len(data)):
        flipped = bytearray(data)
        flipped[position] ^= 1 << position % 8
        damaged.append(flipped)
    for candidate in damaged:
        with pytest.raises(wl.FormatError):
            wl.decode(candidate, device)
    assert wl.decode(data, device).shape == (5, 64)
