"""The video codec on tensors and on live pictures. `video_back_end` says what runs it."""

import math
import time

import torch

from ..._link import decode, encode
from ..._video import VideoDecoder, VideoEncoder
from ..results import require
from ..video_back_end import back_end_of
from .measuring import require_close, scaled, speed, usable

_TENSOR_CODEC, _PICTURE_QP = "video:14", 18
# Limits on the relative error of a tensor, and on the peak signal-to-noise ratio of a picture.
# They leave room for NVENC to be coarser than x265, and a misplaced row or plane breaks them.
_MOST_ERROR, _LEAST_DECIBELS = 0.12, 33


def tensors(name: str) -> str:
    device = usable(name)
    with back_end_of(name) as (encoder, decoder):
        pictures = scene(5, 150, 200)
        found = decode(encode(pictures.to(device), f"video:{_PICTURE_QP}", "cpu"), device)
        _require_likeness(found, pictures, "a stack of pictures")
        # 16 MiB on a GPU, which keeps several engines busy, and 64 KiB for the slow software.
        wanted = torch.randn(scaled(16, device), scaled(4096, device), 128).bfloat16()
        tensor = wanted.to(device)
        frame = encode(tensor, _TENSOR_CODEC, "cpu")
        error = require_close(decode(frame, device), wanted, _MOST_ERROR, "a tensor")
        encoding = speed(tensor.nbytes, lambda: encode(tensor, _TENSOR_CODEC, "cpu"), device)
        decoding = speed(tensor.nbytes, lambda: decode(frame, device), device)
    return (
        f"{_TENSOR_CODEC} encoded by {encoder} at {encoding} GB/s, decoded by {decoder} at "
        f"{decoding} GB/s; ratio {frame.ratio:.2f}, error {error:.1%}"
    )


def live_pictures(name: str) -> str:
    device = usable(name)
    with back_end_of(name) as (encoder, decoder):
        height, width = (1080, 1920) if device.type == "cuda" else (150, 200)
        sender, receiver = VideoEncoder(_PICTURE_QP, key_interval=5), VideoDecoder(device, "torch")
        decibels, seconds = [], []
        for number, wanted in enumerate(scene(12, height, width)):
            picture = wanted.to(device)
            start = time.perf_counter()
            shown = receiver.decode(sender.encode(picture))
            seconds.append(time.perf_counter() - start)
            require(shown is not None, f"{decoder} dropped picture {number}")
            decibels.append(_require_likeness(shown, wanted, f"picture {number}"))
    return (
        f"{width}x{height} encoded by {encoder} and decoded by {decoder} in "
        f"{1e3 * sorted(seconds)[len(seconds) // 2]:.1f} ms a picture; PSNR {min(decibels):.1f} dB"
    )


def scene(pictures: int, height: int, width: int) -> torch.Tensor:
    """Rings of colour under a camera that pans, as uint8 [pictures, height, width, 3]."""
    x = torch.arange(width) + 3.0 * torch.arange(pictures)[:, None, None]
    radius = torch.hypot(x, torch.arange(float(height))[:, None])
    periods = torch.tensor([5.0, 7.0, 9.0])
    return (radius[..., None] / periods).sin_().mul_(120).add_(127).to(torch.uint8)


def _require_likeness(found: torch.Tensor, wanted: torch.Tensor, what: str) -> float:
    """Returns the peak signal-to-noise ratio in decibels."""
    noise = float((found.cpu().float() - wanted).square().mean())
    decibels = 10 * math.log10(255**2 / max(noise, 1e-9))
    require(decibels >= _LEAST_DECIBELS, f"{what} came back with a PSNR of {decibels:.1f} dB")
    return decibels
