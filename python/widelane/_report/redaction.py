"""Reduces an error's text to the parts that are safe to publish.

An error can quote a path, a host name or an address in any form, so no filter could remove them
all. Instead, only the phrases that are listed here are kept.
"""

import re
import traceback
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_MOST_PHRASES = 4

#: Why a GPU's video engines are not there to be checked. Any other obstacle is a failure.
_NO_VIDEO_ENGINE = (
    r"this GPU has no NV(?:ENC|DEC)(?: for HEVC 4:4:4(?: at 10 bits)?)?",
    r"the driver's video library is missing or too old",
    r"the driver offers NVENC's API \d+\.\d+, and this build needs \d+\.\d+",
    r"the system's limit on NVENC sessions is reached, or the GPU's memory is full",
    r"WIDELANE_VIDEO asks for software",
)
_SAFE_PHRASES = (
    *_NO_VIDEO_ENGINE,
    # Widelane's own errors. An action is a few words from its source, such as "open a session".
    r"NV(?:ENC|DEC) could not [a-z' ]{1,40}: (?:CUDA )?status \d{1,4}\b",
    r"CUDA could not [a-z' ]{1,40}(?=: )",
    r"NVENC failed its test",
    r"NVENC lacks the preset P1",
    r"a picture of \d\d? bits came back wrong",
    r"held a live picture back",
    r"(?:lossless|fixed:\d|video:\d\d?|a plain copy) gave wrong bytes",
    r"(?:fixed:\d|video:\d\d?) did not restore the sample",
    r"through host memory arrived damaged",
    r"rank \d has not answered",
    r"a rank has (?:failed|died)",
    r"checksum",
    r"pinned memory",
    # CUDA's, NCCL's and the system's.
    r"out of memory",
    r"an illegal (?:memory access|instruction)",
    r"misaligned address",
    r"no kernel image is available",
    r"unsupported toolchain",
    r"unspecified launch failure",
    r"the launch timed out",
    r"too many resources requested",
    r"invalid (?:argument|configuration argument|device function|resource handle)",
    r"operation not supported",
    r"driver version is insufficient",
    r"busy or unavailable",
    r"uncorrectable ECC error",
    r"peer access",
    r"\bCUBLAS_STATUS_[A-Z_]{1,20}\b",
    r"\bnccl(?:UnhandledCuda|System|Internal|Remote)Error\b",
    r"\bncclInvalid(?:Usage|Argument)\b",
    r"\bSIG(?:SEGV|ABRT|BUS|ILL|FPE|KILL)\b",
    r"No space left on device",
    r"Permission denied",
)


def summary_of_text(error: str) -> str:
    phrases = list(dict.fromkeys(re.findall("|".join(_SAFE_PHRASES), error)))
    return "; ".join(phrases[:_MOST_PHRASES]) or "the message is shown only on the terminal"


def summary_of(error: BaseException) -> str:
    """The error's type, the last line of Widelane that it passed, and its safe phrases."""
    kind = next(
        kind.__name__
        for kind in type(error).__mro__
        if kind.__module__.partition(".")[0] in ("builtins", "torch", "widelane")
    )
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        # Every public call passes its errors through _errors.py, which therefore tells nothing.
        if path.is_relative_to(_PACKAGE) and path.name != "_errors.py":
            kind += f" at {path.relative_to(_PACKAGE)}:{frame.lineno}"
            break
    return f"{kind}: {summary_of_text(str(error))}"


def missing_video_engine(error: str) -> str | None:
    """The reason, if the error says that there is no usable NVENC or NVDEC to check."""
    found = re.search("|".join(_NO_VIDEO_ENGINE), error)
    return found[0] if found else None


def lacks_software_video(error: str) -> bool:
    return "software video back end cannot be loaded" in error or "without libx265" in error
