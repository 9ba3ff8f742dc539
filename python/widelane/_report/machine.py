"""The facts about the machine that the page may show. Nothing here identifies it or its owner."""

import ctypes
import importlib.metadata
import os
import platform
import re
from pathlib import Path
from typing import Any

from .._native import __version__
from .results import Failed, Outcome, Skipped, Status

#: What the largest check needs on a card, which is two ranks of NCCL and Widelane.
_LEAST_FREE_BYTES = 3 << 30
# From cuda.h.
_OUT_OF_MEMORY, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 2, 75, 76


def describe_host() -> dict[str, Any]:
    return {
        "widelane": __version__,
        "torch": _version_of("torch"),
        "python": platform.python_version(),
        "kernel": _number_in(platform.release()),
        "is_wsl": "microsoft" in platform.release().lower(),
        "cpu": _cpu_model(),
        "cpu_threads": len(os.sched_getaffinity(0)),
        "memory_bytes": os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
    }


def _number_in(version: str) -> str | None:
    """Keeps the number and a CUDA or CPU tag. The rest is free text from whoever built it."""
    found = re.match(r"\d+(?:\.\d+){0,2}(?:\+(?:cu\d+|cpu)\b)?", version)
    return found[0] if found else None


def _version_of(package: str) -> str | None:
    try:
        return _number_in(importlib.metadata.version(package))
    except importlib.metadata.PackageNotFoundError:
        return None


def _cpu_model() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[1] if found else platform.machine()


def open_card(device: str) -> Outcome:
    """The first check of each GPU. It asks the driver directly, so that it needs no torch."""
    cuda = ctypes.CDLL("libcuda.so.1")

    def call(function: str, *arguments: Any) -> None:
        status = getattr(cuda, function)(*arguments)
        if status == _OUT_OF_MEMORY:
            raise Skipped("not enough free memory to open the card")
        if status != 0:
            raise Failed(f"the driver's {function} returned status {status}")

    handle, major, minor, version = (ctypes.c_int() for _ in range(4))
    name, context = ctypes.create_string_buffer(256), ctypes.c_void_p()
    free, total = ctypes.c_size_t(), ctypes.c_size_t()
    call("cuInit", 0)
    call("cuDriverGetVersion", ctypes.byref(version))
    call("cuDeviceGet", ctypes.byref(handle), int(device.removeprefix("cuda:")))
    call("cuDeviceGetName", name, len(name), handle)
    call("cuDeviceGetAttribute", ctypes.byref(major), _CAPABILITY_MAJOR, handle)
    call("cuDeviceGetAttribute", ctypes.byref(minor), _CAPABILITY_MINOR, handle)
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), handle)
    call("cuCtxSetCurrent", context)
    call("cuMemGetInfo_v2", ctypes.byref(free), ctypes.byref(total))
    call("cuDevicePrimaryCtxRelease_v2", handle)
    card = {
        "model": name.value.decode("utf-8", "replace"),
        "compute_capability": f"{major.value}.{minor.value}",
        "memory_bytes": total.value,
        "driver": _driver_version(),
        "driver_cuda": f"{version.value // 1000}.{version.value % 1000 // 10}",
    }
    room = f"{free.value / 2**30:.1f} GiB free"
    if free.value < _LEAST_FREE_BYTES:
        reason = f"not enough free memory: {room}, and the checks need {_LEAST_FREE_BYTES >> 30}"
        return Outcome(Status.SKIPPED, reason, card)
    return Outcome(Status.PASSED, room, card)


def _driver_version() -> str | None:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return None
    version = ctypes.create_string_buffer(80)
    if nvml.nvmlInit_v2() != 0 or nvml.nvmlSystemGetDriverVersion(version, len(version)) != 0:
        return None
    return _number_in(version.value.decode("ascii", "replace"))
