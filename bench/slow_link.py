"""widelane.distributed beside plain gloo, between two network namespaces on a link of 1 Gbit/s.

It needs root, `ip` and `tc`. Each rank has half of the cores, and 64 MiB of normal bfloat16 values.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from shaped_link import inside, shape, two_hosts

import widelane.distributed as wd

SHAPE, ROUNDS = (8192, 4096), 5
CODECS = ("lossless", "fixed:4")


def measure(rank: int, store: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=rank)
    torch.manual_seed(rank)
    source = torch.randn(SHAPE).bfloat16()
    tensor, other = source.clone(), 1 - rank

    def seconds(call: Callable[[], object]) -> float:
        tensor.copy_(source)
        dist.barrier()
        start = time.perf_counter()
        call()
        dist.barrier()
        return time.perf_counter() - start

    plain, ours = (dist.recv, wd.recv) if rank else (dist.send, wd.send)
    for name, rivals in {
        "send": [lambda: plain(tensor, other)]
        + [lambda c=c: ours(tensor, other, c) for c in CODECS],
        "all_reduce": [lambda: dist.all_reduce(tensor)]
        + [lambda c=c: wd.all_reduce(tensor, c) for c in CODECS],
    }.items():
        rounds = [[seconds(call) for call in rivals] for _ in range(ROUNDS)]
        gloo, *coded = map(statistics.median, zip(*rounds, strict=True))
        cells = (
            f"{c} {1e3 * t:.0f} ms ({gloo / t:.2f}x)" for c, t in zip(CODECS, coded, strict=True)
        )
        if rank == 0:
            print(f"{name}: gloo {1e3 * gloo:.0f} ms, {', '.join(cells)}")
    dist.destroy_process_group()


def main() -> None:
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "wire",
        "WIDELANE_SHARED_MEMORY": "0",
        "WIDELANE_THREADS": str(max(len(os.sched_getaffinity(0)) // 2, 1)),
    }
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as folder:
        for host in hosts:
            shape("1gbit", host)
        command = [sys.executable, __file__, f"{folder}/store"]
        ranks = [
            subprocess.Popen([*inside(host), *command, str(rank)], env=environment)
            for rank, host in enumerate(hosts)
        ]
        sys.exit(max(abs(process.wait()) for process in ranks))


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(int(sys.argv[2]), sys.argv[1])
    else:
        main()
