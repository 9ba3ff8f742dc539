"""Times the Python calls beside plain torch copies, and checks what each of them returns.

With a GPU, the baselines are blocking copies to and from a pinned tensor that already exists.
Without one, it shows how much of a small call on CPU tensors is Python.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file

import widelane as wl
from widelane import _native

SIZES = [4096 * 4**step for step in range(9)]
ROUNDS = 15

Calls = dict[str, Callable[[], object]]


def sample(path: Path | None) -> torch.Tensor:
    """Rows of channels: a file's, or normal values whose channels differ in mean and spread."""
    if path is None:
        generator = torch.Generator().manual_seed(0)
        mean, spread = torch.randn(2, 64, generator=generator)
        return (torch.randn(8192, 64, generator=generator) * (spread / 2).exp() + mean).bfloat16()
    tensors = list(load_file(path).values())
    first = tensors[0]
    alike = [t for t in tensors if (t.dtype, t.shape[-1:]) == (first.dtype, first.shape[-1:])]
    return torch.cat([t.reshape(-1, first.shape[-1]) for t in alike])


def tiled(rows: torch.Tensor, nbytes: int) -> torch.Tensor:
    count = max(nbytes // rows[0].nbytes, 1)
    return rows[torch.arange(count) % len(rows)]


def microseconds(calls: Calls, nbytes: int) -> dict[str, float]:
    """The median over rounds, in which the calls take turns so that drift meets them alike."""
    repeats = max(2, min(200, 2**26 // nbytes))
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append((time.perf_counter() - start) / repeats * 1e6)
    return {name: statistics.median(values) for name, values in times.items()}


def verify(calls: Calls, expected: torch.Tensor) -> None:
    for name, call in calls.items():
        result = call()
        actual = (wl.decode(result) if isinstance(result, wl.Frame) else result).cpu()
        if "fixed" in name:
            correct = (actual.float() - expected.float()).norm() < 0.2 * expected.float().norm()
        else:
            correct = torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))
        if not correct:
            raise SystemExit(f"{name} gave a wrong result at {expected.nbytes} bytes")


def to_host(t: torch.Tensor) -> Calls:
    gpu, pinned = t.cuda(), torch.empty_like(t, pin_memory=True)
    return {
        "copy_": lambda: pinned.copy_(gpu),
        "move": lambda: wl.move(gpu, "cpu"),
        "encode auto": lambda: wl.encode(gpu, "auto", device="cpu"),
        "lossless": lambda: wl.encode(gpu, "lossless", device="cpu"),
        "fixed:4": lambda: wl.encode(gpu, "fixed:4", device="cpu"),
    }


def to_gpu(t: torch.Tensor) -> Calls:
    gpu, pinned = t.cuda(), t.pin_memory()
    auto, lossless, fixed = (wl.encode(gpu, c, "cpu") for c in ("auto", "lossless", "fixed:4"))
    return {
        "copy_": lambda: gpu.copy_(pinned),
        ".to()": lambda: pinned.to("cuda"),
        "move": lambda: wl.move(pinned, "cuda"),
        "decode auto": lambda: wl.decode(auto, device="cuda"),
        "lossless": lambda: wl.decode(lossless, device="cuda"),
        "fixed:4": lambda: wl.decode(fixed, device="cuda"),
    }


def report_gpu(rows: torch.Tensor) -> None:
    for title, make_calls in (("GPU to host", to_host), ("Host to GPU", to_gpu)):
        print(f"\n{title} on {torch.cuda.get_device_name()}, microseconds a call")
        for nbytes in SIZES:
            t = tiled(rows, nbytes)
            calls = make_calls(t)
            verify(calls, t)
            times = microseconds(calls, nbytes)
            verify(calls, t)
            if nbytes == SIZES[0]:
                print(f"{'KiB':>8}" + "".join(f"{name:>13}" for name in times))
            print(f"{t.nbytes // 1024:>8}" + "".join(f"{value:13.1f}" for value in times.values()))


def report_cpu(rows: torch.Tensor) -> None:
    t = tiled(rows, SIZES[0])
    frame, out = wl.encode(t, "raw"), torch.empty_like(t)
    codec, address = _native.Codec.parse("raw", -1), out.data_ptr()
    source, target = (
        _native.View(x.data_ptr(), frame._coded.dtype, x.shape, x.stride(), -1, x, True)
        for x in (t, out)
    )
    public: Calls = {
        "encode": lambda: wl.encode(t, "raw", device="cpu"),
        "decode": lambda: wl.decode(frame, device="cpu"),
        "move": lambda: wl.move(t, "cpu", "raw"),
    }
    native: Calls = {
        "native encode": lambda: _native.encode(source, codec, -1, 0),
        "native decode": lambda: _native.decode(frame._coded, address, -1, 0),
        "native move": lambda: _native.move(source, target, codec, 0, 0, False),
    }
    verify(public, t)
    times = microseconds({**public, **native, "empty": lambda: torch.empty_like(t)}, t.nbytes)
    print(f"No GPU. A CPU tensor of {t.nbytes} bytes with the raw codec, microseconds a call")
    print(f"{'':8}{'whole':>9}{'library':>9}{'Python':>9}")
    for name in public:
        whole, library = times[name], times[f"native {name}"]
        print(f"{name:8}{whole:9.2f}{library:9.2f}{whole - library:9.2f}")
    print(f"In decode and move, {times['empty']:.2f} of Python's share is torch's allocation.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", help="safetensors to tile to each size")
    rows = sample(parser.parse_args().file)
    if torch.cuda.is_available():
        report_gpu(rows)
    else:
        report_cpu(rows)


if __name__ == "__main__":
    main()
