"""widelane.distributed beside plain gloo, between two network namespaces on a link of 1 Gbit/s.

It needs root, `ip` and `tc`. Each rank has half of the cores, and 64 MiB of normal bfloat16 values.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

import widelane.distributed as wd

SHAPE, ROUNDS = (8192, 4096), 5
CODECS = ("lossless", "fixed:4")


@contextlib.contextmanager
def shaped_link() -> Iterator[list[str]]:
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    spaces = [f"widelane-{os.getpid()}-{rank}" for rank in (0, 1)]
    with contextlib.ExitStack() as undo:
        for space in spaces:
            run(f"ip netns add {space}")
            undo.callback(run, f"ip netns del {space}")
        run(f"ip link add wire netns {spaces[0]} type veth peer name wire netns {spaces[1]}")
        for rank, space in enumerate(spaces):
            run(f"ip -n {space} address add 192.0.2.{rank + 1}/24 dev wire")
            run(f"ip -n {space} link set dev wire up")
            run(f"tc -n {space} qdisc add dev wire root tbf rate 1gbit burst 256kb latency 20ms")
        yield spaces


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
    with shaped_link() as spaces, tempfile.TemporaryDirectory() as folder:
        ranks = [
            subprocess.Popen(
                [
                    "ip",
                    "netns",
                    "exec",
                    space,
                    sys.executable,
                    __file__,
                    str(rank),
                    f"{folder}/store",
                ],
                env=environment,
            )
            for rank, space in enumerate(spaces)
        ]
        sys.exit(max(abs(process.wait()) for process in ranks))


if __name__ == "__main__":
    measure(int(sys.argv[1]), sys.argv[2]) if sys.argv[1:] else main()
