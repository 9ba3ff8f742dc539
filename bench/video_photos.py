"""Sizes of `video` on stacks of 8-bit photos, beside FFmpeg's x265 at the same PSNR and preset.

    pip install --group bench
    python bench/video_photos.py

FFmpeg is given each pixel format, with and without its tuning for PSNR, at constant QP and at
constant quality. Its smallest result counts. PSNR is of the RGB values.
"""

import itertools
import subprocess

import numpy as np
from skimage import data

import widelane as wl

SIDE = 288
QPS = (17, 22, 27, 32)


def stacks() -> dict[str, np.ndarray]:
    left, right, _ = data.stereo_motorcycle()
    photos = [data.astronaut(), data.coffee(), data.chelsea(), data.rocket(), left, right]
    return {
        "six photos": np.stack([photo[:SIDE, 100 : 100 + SIDE] for photo in photos]),
        "a pan": np.stack([left[3 * i :, 7 * i :][:SIDE, :SIDE] for i in range(24)]),
    }


def psnr(restored: np.ndarray, original: np.ndarray) -> float:
    return float(10 * np.log10(255**2 / np.square(np.float32(restored) - original).mean()))


def ffmpeg(arguments: str, given: bytes) -> bytes:
    command = ["ffmpeg", "-v", "error", *arguments.split(), "-"]
    return subprocess.run(command, input=given, capture_output=True, check=True).stdout


def peer_point(stack: np.ndarray, options: str) -> tuple[float, float]:
    """PSNR, and the logarithm of the size."""
    source = f"-f rawvideo -pix_fmt rgb24 -s {SIDE}x{SIDE} -i -"
    coder = "-c:v libx265 -preset medium -x265-params log-level=none:info=0"
    stream = ffmpeg(f"{source} {coder} {options} -f hevc", stack.tobytes())
    pixels = ffmpeg("-f hevc -i - -pix_fmt rgb24 -f rawvideo", stream)
    return psnr(np.frombuffer(pixels, np.uint8).reshape(stack.shape), stack), np.log(len(stream))


def main() -> None:
    print("| Stack | QP | PSNR | Bits a pixel | Size against FFmpeg's | Its options |")
    print("|---|---|---|---|---|---|")
    for name, stack in stacks().items():
        curves = {}
        for parts in itertools.product(
            ("-pix_fmt gbrp", "-pix_fmt yuv444p"), ("", "-tune psnr"), ("-qp", "-crf")
        ):
            options = " ".join(filter(None, parts))
            points = [peer_point(stack, f"{options} {level}") for level in range(38, 0, -6)]
            curves[options] = np.transpose(points)
        for qp in QPS:
            frame = wl.encode(stack, f"video:{qp}")
            ours = psnr(wl.decode(frame), stack)
            size, best = min(
                (np.exp(np.interp(ours, *curve, left=np.inf, right=np.inf)), options)
                for options, curve in curves.items()
            )
            bits = 8 * frame.nbytes / stack[..., 0].size
            print(
                f"| {name} | {qp} | {ours:.1f} | {bits:.2f} | {frame.nbytes / size:.2f} | {best} |"
            )


if __name__ == "__main__":
    main()
