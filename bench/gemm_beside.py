"""How much a large GEMM slows down while 256 MiB transfers run beside it without a pause."""

import argparse
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

import widelane as wl

BYTES = 256 << 20
SECONDS = 1.0

Transfer = Callable[[], object]


def tiled(path: Path) -> torch.Tensor:
    stack = torch.cat([t.reshape(-1, *t.shape[-2:]) for t in load_file(path).values()]).cuda()
    count = round(BYTES / stack[0].nbytes)
    return stack[torch.arange(count) % len(stack)]


def transfers(t: torch.Tensor, codec: str | None) -> dict[str, Transfer]:
    if codec is None:
        pinned, other = t.cpu().pin_memory(), torch.empty_like(t)
        return {
            "out": lambda: pinned.copy_(t),
            "in": lambda: other.copy_(pinned),
            "across": lambda: wl.move(t, t.device, "raw"),
        }
    frame = wl.encode(t, codec, device="cpu")
    return {
        "out": lambda: wl.encode(t, codec, device="cpu"),
        "in": lambda: wl.decode(frame),
        "across": lambda: wl.move(t, t.device, codec),
    }


def measure(
    a: torch.Tensor, transfer: Transfer | None, expected: torch.Tensor
) -> tuple[float, float]:
    """Returns the GEMM's TFLOP/s and the transfer's GB/s. Checks the last transfer."""
    stop = threading.Event()
    finished: list[float] = []
    results: list[object] = []

    def keep_transferring(transfer: Transfer) -> None:
        with torch.cuda.stream(torch.cuda.Stream()):
            while not stop.is_set():
                results[:] = [transfer()]
                finished.append(time.perf_counter())

    thread = threading.Thread(target=keep_transferring, args=(transfer,))
    if transfer:
        thread.start()
        time.sleep(0.1)
    product = torch.empty_like(a)
    products = 0
    start = time.perf_counter()
    while time.perf_counter() - start < SECONDS:
        for _ in range(50):
            torch.mm(a, a, out=product)
        products += 50
        torch.cuda.current_stream().synchronize()
    end = time.perf_counter()
    stop.set()
    if transfer:
        thread.join()
        last = wl.decode(results[0]) if isinstance(results[0], wl.Frame) else results[0]
        if not isinstance(last, torch.Tensor) or not torch.equal(last.cuda(), expected):
            raise SystemExit("a transfer gave wrong values")
    moved = sum(start < moment <= end for moment in finished) * expected.nbytes
    return 2 * len(a) ** 3 * products / (end - start) / 1e12, moved / (end - start) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="safetensors whose last two dimensions agree")
    parser.add_argument("--sizes", type=int, nargs="+", default=[8192], help="of the square GEMM")
    arguments = parser.parse_args()

    t = tiled(arguments.file)
    for size in arguments.sizes:
        a = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
        measure(a, None, t)
        alone, _ = measure(a, None, t)
        print(f"{torch.cuda.get_device_name()}: {size}^3 in bfloat16, {alone:.0f} TFLOP/s alone")
        for codec in (None, "lossless", "fixed:4"):
            expected = wl.decode(wl.encode(t, codec)) if codec == "fixed:4" else t
            cells = []
            for route, transfer in transfers(t, codec).items():
                speed, moved = measure(a, transfer, expected)
                cells.append(f"{route}: GEMM at {speed / alone:4.0%}, {moved:5.1f} GB/s")
            print(f"  {codec or 'copy':9}", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
