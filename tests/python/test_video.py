"""`video` through the package. The C++ tests cover its shapes, faults and back ends."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from tiny_models import bits_a_value, cache_of, make_model, profile_of, random_ids, relative_error

import widelane as wl
import widelane.transformers as wt

EXAMPLE = Path(__file__).parents[2] / "examples/live_pictures.py"


def scene(pictures, height=150, width=200):
    """A camera that pans over rings of colour."""
    n, y, x, c = np.indices((pictures, height, width, 3))
    return (127 + 120 * np.sin(np.hypot(x + 3 * n, y) / (5 + 2 * c))).astype(np.uint8)


def psnr(restored, original):
    return 10 * np.log10(255**2 / np.square(np.float32(restored) - original).mean())


def test_a_tensor_crosses_between_any_two_places(device, target):
    t = torch.randn(4, 300, 128, device=device).bfloat16().transpose(0, 1)[:, 1:].transpose(0, 1)
    frame = wl.encode(t, "video:14", device="cpu")
    assert (frame.codec, frame.ratio > 3) == ("video:14", True)
    for restored in (wl.decode(bytes(frame), target), wl.move(t, target, "video:14")):
        assert restored.device == target
        assert 0 < (restored.cpu() - t.cpu()).float().norm() < 0.1 * t.float().norm()


def test_it_starts_after_the_work_on_the_current_stream(cuda):
    with torch.cuda.stream(torch.cuda.Stream()):
        t = torch.zeros(256, 64, device=cuda)
        torch.cuda._sleep(200_000_000)
        t.normal_()
        restored = wl.decode(wl.encode(t, "video:8", device="cpu"))
        assert (restored - t).norm() < 0.05 * t.norm()


def test_a_player_shows_a_stack_in_its_own_geometry_and_colours():
    stack = scene(5)
    frame = bytes(wl.encode(stack, "video:12"))
    stream = frame[frame.index(b"\0\0\0\1\x40\1") :]
    command = ["ffmpeg", "-v", "error", "-f", "hevc", "-i", "-", "-f", "rawvideo"]
    shown = subprocess.run(
        [*command, "-pix_fmt", "rgb24", "-"], input=stream, capture_output=True, check=True
    )
    assert psnr(np.frombuffer(shown.stdout, np.uint8).reshape(stack.shape), stack) > 40


def test_channels_first_costs_what_channels_last_does():
    stack = scene(3)
    planar = np.ascontiguousarray(stack.transpose(0, 3, 1, 2))
    assert wl.encode(planar, "video:22").nbytes == wl.encode(stack, "video:22").nbytes
    floats = wl.decode(wl.encode(np.float32(planar / 255), "video:22", channel_axis=1))
    assert psnr(floats * 255, planar) > 38


@pytest.mark.parametrize("name", ["qwen3", "gemma3"])
def test_a_profile_makes_a_dump_smaller(name, device):
    model, ids, profile = make_model(name).to(device), random_ids(2, 2100), profile_of(name)
    cache = cache_of(model, ids)
    plain = wt.dump_cache(cache, model, None, "video:16")
    fitted = wt.dump_cache(cache, model, ids, "video:4", profile=profile)
    assert bits_a_value(fitted, cache) < bits_a_value(plain, cache) < 5
    assert relative_error(wt.load_cache(plain, model), cache) < 0.1
    restored = wt.load_cache(fitted, model, profile=profile)
    assert relative_error(restored, cache) < 0.2
    assert restored.widelane_lossy == ("video:4",)
    with pytest.raises(wl.Error, match="needs its profile"):
        wt.load_cache(fitted, model)
    with pytest.raises(wl.Error, match="token ids"):
        wt.dump_cache(cache, model, None, "video:4", profile=profile)


def test_live_pictures_recover_at_a_key_picture(device, target):
    stack = scene(7)
    encoder, decoder = wl.VideoEncoder(18, key_interval=5), wl.VideoDecoder(target)
    packets = [encoder.encode(torch.from_numpy(picture).to(device)) for picture in stack]
    shown = {i: decoder.decode(packets[i]) for i in (0, 1, 3, 4, 5, 6)}
    assert [i for i, picture in shown.items() if picture is not None] == [0, 1, 5, 6]
    assert shown[6].device == target
    assert psnr(shown[6].cpu().numpy(), stack[6]) > 38
    with pytest.raises(wl.FormatError, match="checksum"):
        decoder.decode(packets[0][:-1])


def test_a_live_picture_may_be_a_view_of_a_numpy_array():
    with_alpha = np.pad(scene(1)[0], [(0, 0), (0, 0), (0, 1)])
    packet = wl.VideoEncoder().encode(with_alpha[::-1, :, :3])
    assert psnr(wl.VideoDecoder(framework="numpy").decode(packet), with_alpha[::-1, :, :3]) > 38


def test_the_example_loses_packets_and_goes_on(device):
    options = ("--pictures", "7", "--lose", "4", "--device", str(device))
    result = subprocess.run(
        [sys.executable, EXAMPLE, *options], capture_output=True, text=True, check=True
    )
    assert "5 of 7 pictures shown" in result.stdout
    assert "p99" in result.stdout


def test_without_the_module_the_error_says_what_to_install(run_python):
    result = run_python(
        """
        import numpy, widelane as wl
        try:
            wl.encode(numpy.zeros((99, 64), "f2"), "video:22")
        except wl.Error as error:
            print(error)
        """,
        WIDELANE_FFMPEG="no-such-module.so",
    )
    assert "apt install libavcodec-dev" in result.stdout


def test_a_forked_child_encodes_too(run_python):
    run_python("""
        import os, signal, numpy, widelane as wl
        t = numpy.arange(6400, dtype="f4").reshape(100, 64)
        frame = bytes(wl.encode(t, "video:22"))
        if os.fork() == 0:
            signal.alarm(30)
            os._exit(bytes(wl.encode(t, "video:22")) != frame)
        assert os.wait()[1] == 0
        assert bytes(wl.encode(t, "video:22")) == frame
    """)


def test_no_ffmpeg_is_loaded_until_it_is_needed(run_python):
    run_python("""
        import numpy, widelane as wl
        loaded = lambda: "libavcodec" in open("/proc/self/maps").read()
        t = numpy.zeros((99, 64), "f2")
        wl.decode(wl.encode(t))
        assert not loaded()
        wl.encode(t, "video:22")
        assert loaded()
    """)


def test_ten_thousand_calls_leak_no_memory(device):
    """On the CPU the calls alternately encode and decode. On a GPU each resizes a decoder."""
    tensors = [torch.zeros(rows, 64).half() for rows in (8, 1500 if device.type == "cuda" else 9)]
    frames = [wl.encode(t, "video:30") for t in tensors]

    def used_after(calls):
        for i in range(calls):
            if device.type == "cpu" and i % 2:
                wl.encode(tensors[0], "video:30")
            else:
                wl.decode(frames[i % 2], device)
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        return np.array(
            [4096 * pages, -torch.cuda.mem_get_info()[0] if device.type == "cuda" else 0]
        )

    before = used_after(500)
    assert (used_after(10_000) - before).max() < 4 << 20
