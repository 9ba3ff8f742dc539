"""Checks that a wheel is fit to publish, in the ways that auditwheel does not.

auditwheel copies into a wheel whatever the wheel links, under any licence. A release must hold no
FFmpeg or x265, which are under the GPL, and must hold the licence of the code that it does link.
"""

import re
import subprocess
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path

OWN_BINARY = re.compile(r"widelane/_native\.[\w.-]+|widelane-[^/]+\.data/scripts/widelane")
SYSTEM_LIBRARY = re.compile(r"(lib(c|m|dl|rt|pthread|gcc_s)|ld-linux-x86-64)\.so\.\d")
# Text that each of these libraries holds, even when it is linked statically and stripped.
GPL_MARKS = {
    "FFmpeg": re.compile(rb"libav(codec|util) license"),
    "x265": re.compile(rb"Multicoreware"),
}
THIRD_PARTIES = (
    "cli11",
    "ffnvcodec-headers",
    "hiredis",
    "libstdc++",
    "nanobind",
    "nlohmann_json",
    "nvidia-cuda-cccl",
    "nvidia-cuda-runtime",
    "nvidia-nvtx",
    "robin_map",
    "zlib",
)


def binary_faults(name: str, content: bytes) -> Iterator[str]:
    if not OWN_BINARY.fullmatch(name):
        yield "is bundled, but is neither the extension nor the command"
    for library, mark in GPL_MARKS.items():
        if mark.search(content):
            yield f"holds code of {library}"
    with tempfile.NamedTemporaryFile() as file:
        file.write(content)
        file.flush()
        headers = subprocess.check_output(["objdump", "--private-headers", file.name], text=True)
    for needed in re.findall(r"^ +NEEDED +(.+)", headers, re.MULTILINE):
        if not SYSTEM_LIBRARY.fullmatch(needed):
            yield f"links {needed}"
    # Whoever could create such a folder on a user's machine could have code loaded from it.
    for folders in re.findall(r"^ +R(?:UN)?PATH +(.+)", headers, re.MULTILINE):
        yield f"searches for libraries in {folders}"


def faults(wheel: Path) -> Iterator[str]:
    with zipfile.ZipFile(wheel) as archive:
        names = archive.namelist()
        for name in names:
            content = archive.read(name)
            if content.startswith(b"\x7fELF"):
                yield from (f"{wheel.name}: {name} {why}" for why in binary_faults(name, content))
    for party in THIRD_PARTIES:
        folder = f".dist-info/licenses/third-party/{party}/"
        if not any(folder in name and not name.endswith("/") for name in names):
            yield f"{wheel.name}: the licence of {party} is missing"
