"""Which back end runs the video codec, and the checks of it that need no torch.

That is NVENC and NVDEC on a GPU, and x265 and FFmpeg on the CPU. On a GPU the library would fall
back to software without a word. So the video checks run there only in a process that cannot load
the software back end, where any result is the engines' own.
"""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from .._link import decode, encode
from .._native import Error
from .redaction import lacks_software_video, missing_video_engine
from .results import Failed, Skipped, require

#: The environment of such a process.
WITHOUT_SOFTWARE = {"WIDELANE_FFMPEG": os.devnull}

# Frames that x265 encoded at 10 and at 8 bits, which let NVDEC be checked on a card that has no
# encoder. Each has the SHA-256 of the raw frame of what FFmpeg decodes it to, and every other
# decoder must give the same bits.
_STORED = {
    "tiles.frame": "b9c7bb9a81cf71036571c526269ddeb261b47e2716d6484f632d57d887336c34",
    "pictures.frame": "60169d6983495a30cfe80060edbfdd5fef5aac47e389e0eb5590afaa8f86a79a",
}


@contextlib.contextmanager
def back_end_of(device: str) -> Iterator[tuple[str, str]]:
    """Yields the names of the encoder and the decoder. Skips the check if either is absent."""
    try:
        if device == "cpu":
            yield "x265", "FFmpeg"
        else:
            _require_no_software()
            yield "NVENC", "NVDEC"
    except Error as error:
        if reason := missing_video_engine(str(error)):
            raise Skipped(reason) from error
        if device == "cpu" and lacks_software_video(str(error)):
            raise Skipped("the FFmpeg module is not installed") from error
        raise


def stored_frames(device: str) -> str:
    with back_end_of(device) as (_, decoder):
        for file, digest in _STORED.items():
            found = bytes(encode(_decode_stored(file, device), "raw", "cpu"))
            is_same = hashlib.sha256(found).hexdigest() == digest
            require(is_same, f"{decoder} gave wrong bits for {file}")
    return f"decoded by {decoder}, bit for bit, at 8 and 10 bits"


def encoder_self_test(device: str) -> str:
    """Before its first use of NVENC, the library verifies pictures of 8 and 10 bits through it."""
    with back_end_of(device) as (encoder, decoder):
        frame = encode(_decode_stored("pictures.frame", device), "video:18", "cpu")
        decode(frame, device, "dlpack")
    return f"test pictures were encoded by {encoder} and decoded by {decoder}"


def _require_no_software() -> None:
    with contextlib.suppress(Error):
        _decode_stored("tiles.frame", "cpu")
        raise Failed("the software back end is loaded, and could have stood in for the engines")


def _decode_stored(file: str, device: str) -> Any:
    return decode(Path(__file__).with_name(file).read_bytes(), device, "dlpack")
