"""`video` from a host frame to a GPU tensor, alone and beside a large GEMM.

The KV cache in FILE is repeated to 256 MiB. The result is checked against the software decoder's.
"""

import argparse
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
from llama_shape import race
from safetensors.torch import load_file

import widelane as wl

BYTES = 256 << 20
GEMM, GEMMS = 8192, 400


def beside_gemms(transfer: Callable[[], object] | None) -> tuple[float, float]:
    """Returns the GEMMs' TFLOP/s, and the GB/s of transfers that keep running beside them."""
    a, b = torch.randn(2, GEMM, GEMM, device="cuda", dtype=torch.bfloat16)
    done, ends = threading.Event(), []

    def keep_going() -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            while transfer and not done.is_set():
                transfer()
                torch.cuda.current_stream().synchronize()
                ends.append(time.perf_counter())

    def multiply(count: int) -> float:
        for _ in range(count):
            a @ b
        torch.cuda.current_stream().synchronize()
        return time.perf_counter()

    other = threading.Thread(target=keep_going)
    other.start()
    start, end = multiply(GEMMS // 2), multiply(GEMMS)
    done.set()
    other.join()
    within = [at for at in ends if start <= at <= end]
    speed = (len(within) - 1) * BYTES / (within[-1] - within[0]) / 1e9 if transfer else 0
    return GEMMS * 2 * GEMM**3 / (end - start) / 1e12, speed


def measure(cache: torch.Tensor, qp: int) -> wl.Frame:
    frame = wl.encode(cache, f"video:{qp}", device="cpu")
    if not torch.equal(wl.decode(frame).cpu(), wl.decode(frame, "cpu")):
        raise SystemExit("the GPU and the CPU decode it differently")
    seconds = race({"decode": lambda: wl.decode(frame)}, 11)["decode"] / 1e3
    bits = 8 * frame.nbytes / cache.numel()
    print(f"video:{qp}: {bits:.2f} bits a value, {cache.nbytes / seconds / 1e9:.1f} GB/s")
    return frame


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument(
        "--qp", type=int, nargs="+", default=[12, 28, 20], help="the GEMM has the last"
    )
    arguments = parser.parse_args()
    heads = torch.cat([t.flatten(0, -3) for t in load_file(arguments.file).values()]).cuda()
    cache = heads[torch.arange(BYTES // heads[0].nbytes) % len(heads)]
    print(torch.cuda.get_device_name())
    frame = [measure(cache, qp) for qp in arguments.qp][-1]

    pinned = cache.cpu().pin_memory()
    transfers = {
        "nothing": None,
        "a plain copy": lambda: cache.copy_(pinned, non_blocking=True),
        "video": lambda: wl.decode(frame),
    }
    rounds = torch.tensor([[beside_gemms(call) for call in transfers.values()] for _ in range(5)])
    medians = rounds.median(0).values.tolist()
    for name, (flops, speed) in zip(transfers, medians, strict=True):
        print(f"beside {name} ({speed:.1f} GB/s): {flops:.0f} TFLOP/s, {flops / medians[0][0]:.1%}")


if __name__ == "__main__":
    main()
