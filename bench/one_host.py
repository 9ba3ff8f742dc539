"""all_reduce of a 25 MiB bucket between two processes of one host, on its first GPU or its CPU.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 bench/one_host.py
"""

import statistics
import time
from collections.abc import Callable
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook

import widelane.distributed as wd

ROUNDS = 21


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    source = torch.randn(25 << 18, device="cuda" if torch.cuda.is_available() else "cpu")
    tensor = source.clone()
    bucket = SimpleNamespace(buffer=lambda: tensor)
    rivals = {c: lambda c=c: wd.all_reduce(tensor, c) for c in ("raw", "lossless", "fixed:4")}
    rivals["gloo"] = lambda: dist.all_reduce(tensor)
    rivals["bf16_compress_hook"] = lambda: bf16_compress_hook(None, bucket).wait()

    def seconds(call: Callable[[], object]) -> float:
        tensor.copy_(source)[0].item()
        dist.barrier()
        start = time.perf_counter()
        call()
        tensor[0].item()
        return time.perf_counter() - start

    rounds = [[seconds(call) for call in rivals.values()] for _ in range(1 + ROUNDS)][1:]
    medians = list(map(statistics.median, zip(*rounds, strict=True)))
    for name, median in zip(rivals, medians, strict=True) if dist.get_rank() == 0 else ():
        print(f"{name} on {source.device}: {1e3 * median:.2f} ms ({medians[0] / median:.2f}x raw)")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
