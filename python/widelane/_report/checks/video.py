"""The video codec: by NVENC and NVDEC on a GPU, and by x265 and FFmpeg on the CPU.

On a GPU the library would fall back to software without a word. So these checks run there only in
a process that cannot load the software back end, where any result is the engines' own.
"""

import contextlib
import hashlib
import importlib.resources
import math
import time
from collections.abc import Iterator

import torch

from ..._link import decode, encode
from ..._native import Error
from ..._video import VideoDecoder, VideoEncoder
from ..redaction import lacks_software_video, missing_video_engine
from ..results import Failed, Skipped, require
from .measuring import require_close, scaled, speed, usable

#: Frames that x265 encoded, and the SHA-256 of what FFmpeg decodes them to. Every decoder must give
#: those bits. They let NVDEC be checked on a card that has no encoder.
_STORED = {
    "tiles.frame": "b30b2d4acdcc77d44f6d93feb6b455e83b0d8ecabfb179fe7b4e7703179fd300",
    "pictures.frame": "c8c1bdebc4a009f8ef693d8f05cb863febda05459cd61ab76728646f0fd5e327",
}
_TENSOR_CODEC, _PICTURE_QP = "video:14", 18
# Limits on the relative error of a tensor, and on the peak signal-to-noise ratio of a picture.
# They leave room for NVENC to be coarser than x265, and a misplaced row or plane breaks them.
_MOST_ERROR, _LEAST_DECIBELS = 0.12, 33


@contextlib.contextmanager
def _back_end_of(name: str) -> Iterator[tuple[torch.device, str, str]]:
    """Yields the device and the names of its encoder and decoder. Skips if they are absent."""
    device = usable(name)
    try:
        if device.type == "cuda":
            _require_no_software()
            yield device, "NVENC", "NVDEC"
        else:
            yield device, "x265", "FFmpeg"
    except Error as error:
        if reason := missing_video_engine(str(error)):
            raise Skipped(reason) from error
        if device.type == "cpu" and lacks_software_video(str(error)):
            raise Skipped("the FFmpeg module is not installed") from error
        raise


def _require_no_software() -> None:
    with contextlib.suppress(Error):
        decode(_read("tiles.frame"), "cpu")
        raise Failed("the software back end is loaded, and could have stood in for the engines")


def _read(file: str) -> bytes:
    return (importlib.resources.files(__package__) / file).read_bytes()


def stored_frames(name: str) -> str:
    with _back_end_of(name) as (device, _, decoder):
        for file, digest in _STORED.items():
            found = decode(_read(file), device, "torch").cpu().view(torch.uint8).flatten()
            is_same = hashlib.sha256(bytes(found.tolist())).hexdigest() == digest
            require(is_same, f"{decoder} gave wrong bits for {file}")
    return f"decoded by {decoder}, bit for bit, at 8 and 10 bits"


def tensors(name: str) -> str:
    with _back_end_of(name) as (device, encoder, decoder):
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
    with _back_end_of(name) as (device, encoder, decoder):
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
