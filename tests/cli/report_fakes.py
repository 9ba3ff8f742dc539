"""Stand-ins for the hardware report's tests: checks that go wrong, and a machine with GPUs."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

from widelane._report.results import Skipped, require

PRIVATE = {
    "user": "jkowalski",
    "host": "attic-rig.lan",
    "address": "192.168.7.31",
    "mac": "3c:7c:3f:1e:aa:05",
    "uuid": "GPU-5d2f0c1e-90ab-4c3d-8e7f-0123456789ab",
}
LEAKY_ERROR = (
    "{host}:4121 [0] NCCL WARN <{address}> {mac} {uuid} /home/{user}/x.so: ncclSystemError, "
    "out of memory"
).format(**PRIVATE)


def passes(_):
    print("noise from a library")
    return f"in process {os.getpid()}"


def is_absent(_):
    raise Skipped("no such engine")


def is_wrong(_):
    require(False, "wrong bits in a tensor")


def raises(_):
    raise type(f"{PRIVATE['user']}Error", (OSError,), {})(LEAKY_ERROR)


def crashes(_):
    os.kill(os.getpid(), signal.SIGKILL)


def hangs(_=None):
    """Starts a child of its own, and appends both process ids to the file that PIDS names."""
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "60"])
    with Path(os.environ["PIDS"]).open("a") as file:
        file.write(f"{os.getpid()} {child.pid} ")
    time.sleep(60)


#: A driver whose cards 0 and 1 are alike, and whose card 2 is full.
DRIVER = r"""
#include <stdio.h>
static int card;
int cuInit(int flags) { return 0; }
int cuDriverGetVersion(int* version) { *version = 13010; return 0; }
int cuDeviceGet(int* handle, int index) { *handle = card = index; return 0; }
int cuDeviceGetName(char* name, int size, int handle) {
  snprintf(name, size, "RTX | `x` <img src=y> [a](b)\n# @all");
  return 0;
}
int cuDeviceGetAttribute(int* value, int which, int handle) { *value = which - 67; return 0; }
int cuDevicePrimaryCtxRetain(void** context, int handle) { return 0; }
int cuDevicePrimaryCtxRelease_v2(int handle) { return 0; }
int cuCtxSetCurrent(void* context) { return 0; }
int cuMemGetInfo_v2(size_t* available, size_t* total) {
  *total = 24ul << 30;
  *available = card == 2 ? 1ul << 30 : *total;
  return 0;
}
int nvmlInit_v2(void) { return 0; }
int nvmlSystemGetDriverVersion(char* text, int size) { snprintf(text, size, "580.1.2"); return 0; }
"""


def bench_json(devices, codecs, peer="unavailable", encoder="NVENC"):
    routes = [(devices[0], "cpu", None), ("cpu", devices[0], None)]
    if len(devices) == 2:
        routes += [(*devices, peer), (*devices[::-1], peer)]
    row = {"ratio": 1.5, "error": 0.07, "encode_gb_per_s": 400, "decode_gb_per_s": 500}
    row |= {"encoder": encoder}
    return {
        "slot": {"generation": 3, "width": 4, "best_generation": 4, "best_width": 16},
        "routes": [dict(zip(("source", "target", "peer"), r, strict=True)) for r in routes],
        "codecs": [
            row | {"codec": codec, "transfer_gb_per_s": [20 if codec == "copy" else 30] * 4}
            for codec in ("copy", *codecs)
        ],
    }


def bench():
    """`widelane bench --json` on a machine whose moves of 1 MiB fail, or that hangs if asked to."""
    if "PIDS" in os.environ:
        hangs()
    options = dict(zip(sys.argv[3::2], sys.argv[4::2], strict=True))
    devices, codecs = options["--devices"].split(","), options["--codec"].split(",")
    if len(devices) == 2 and options["--size"] == "1MiB" and len(codecs) == 2:
        sys.exit(LEAKY_ERROR)
    print(f"{PRIVATE['host']} NCCL INFO")
    print(json.dumps(bench_json(devices, codecs) | {"file": PRIVATE["user"]}))
