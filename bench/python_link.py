"""From Python on an idle GPU: blocking calls, the cost of queueing, and growing the pinned pool."""

import argparse
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path

import torch
from beside import tiled

import widelane as wl


def race(calls: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Median microseconds until a call returns. The calls take turns, each on an idle GPU."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 3):
        for name, call in calls.items():
            start = time.perf_counter()
            result = call()
            times[name].append(1e6 * (time.perf_counter() - start))
            if isinstance(result, wl.Transfer):
                result.result()
            torch.cuda.synchronize()
            del result
    return {name: statistics.median(own[3:]) for name, own in times.items()}


def measure(t: torch.Tensor) -> None:
    pinned, there = t.cpu().pin_memory(), torch.empty_like(t)
    frames = {codec: wl.encode(t, codec, device="cpu") for codec in ("lossless", "fixed:4")}
    ways = {
        "to the host": {"copy": lambda: pinned.copy_(t)}
        | {c: lambda c=c: wl.encode(t, c, device="cpu") for c in frames},
        "to the GPU": {"copy": lambda: there.copy_(pinned)}
        | {c: lambda c=c: wl.decode(frames[c]) for c in frames},
    }
    for way, calls in ways.items():
        times = race(calls, 101)
        cells = (f"{name} {us:.0f} us, {times['copy'] / us:.2f}x" for name, us in times.items())
        print(f"  {way}: {' | '.join(cells)}")
    queued = {
        "encode_async": lambda: wl.encode_async(t, "lossless", device="cpu"),
        "decode_async": lambda: wl.decode_async(frames["lossless"]),
        "decode_async, out": lambda: wl.decode_async(frames["lossless"], out=there),
        "torch's copy": lambda: there.copy_(pinned, non_blocking=True),
        "move_async to the GPU": lambda: wl.move_async(pinned, "cuda"),
        "move_async between GPUs": lambda: wl.move_async(t, "cuda", "lossless"),
    }
    cells = (f"{name} {race({name: call}, 31)[name]:.1f}" for name, call in queued.items())
    print(f"  us of the caller's time: {' | '.join(cells)}")


def longest_pause(grow: Callable[[], object]) -> float:
    """The most milliseconds that a small kernel took on one thread, while another pinned memory."""
    x, longest = torch.zeros(1, device="cuda").add_(1), 0.0
    thread = threading.Thread(target=grow)
    with torch.cuda.stream(torch.cuda.Stream()):
        thread.start()
        while thread.is_alive():
            start = time.perf_counter()
            x.add_(1)
            torch.cuda.current_stream().synchronize()
            longest = max(longest, 1e3 * (time.perf_counter() - start))
    return longest


def measure_growth(t: torch.Tensor) -> None:
    count, limit = (1 << 30) // t.nbytes, wl.pinned_memory().limit
    wl.set_pinned_limit(0)
    wl.set_pinned_limit(limit)
    ours = longest_pause(lambda: [wl.encode_async(t, device="cpu").result() for _ in range(count)])
    torchs = longest_pause(
        lambda: [torch.empty_like(t, device="cpu", pin_memory=True) for _ in range(count)]
    )
    print(f"  longest pause while 1 GiB is kept: frames {ours:.1f} ms | torch's {torchs:.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="safetensors whose last two dimensions agree")
    parser.add_argument("--mebibytes", type=int, nargs="+", default=[32, 256])
    arguments = parser.parse_args()
    for size in arguments.mebibytes:
        print(f"{torch.cuda.get_device_name()}, {size} MiB")
        t = tiled(arguments.file, size << 20)
        measure(t)
        measure_growth(t)


if __name__ == "__main__":
    main()
