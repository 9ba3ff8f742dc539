"""Transfers of real KV beside a busy model, against plain copies that get the same chance.

The model is a prefill of eight layers at Llama-3.1-8B's shape with random weights, or square GEMMs.
It runs without a pause on one stream, while a thread keeps transfers going on another.
"""

import argparse
import collections
import functools
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch.nn import functional

import widelane as wl

HIDDEN, INNER, HEADS, KV_HEADS = 4096, 14336, 32, 8
ROUNDS = 3

#: Starts one transfer, and returns what waits for it and gives its result.
Start = Callable[[], Callable[[], Any]]


side_stream = functools.cache(torch.cuda.Stream)


def tiled(path: Path, nbytes: int) -> torch.Tensor:
    stack = torch.cat([t.reshape(-1, *t.shape[-2:]) for t in load_file(path).values()]).cuda()
    return stack[torch.arange(round(nbytes / stack[0].nbytes)) % len(stack)]


def random(*shape: int) -> torch.Tensor:
    return (torch.randn(shape, device="cuda") * 0.02).bfloat16()


def graphed(work: Callable[[], object]) -> Callable[[], None]:
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    # The graph does not keep its inputs alive, but `work` does.
    return lambda inputs=work: graph.replay()


def prefill(tokens: int) -> Callable[[], None]:
    x, size = random(tokens, HIDDEN), HIDDEN // HEADS
    qkv, out = random((HEADS + 2 * KV_HEADS) * size, HIDDEN), random(HIDDEN, HIDDEN)
    gate_up, down = random(2 * INNER, HIDDEN), random(HIDDEN, INNER)

    def layer() -> torch.Tensor:
        heads = functional.linear(functional.rms_norm(x, (HIDDEN,)), qkv).view(1, tokens, -1, size)
        q, k, v = heads.transpose(1, 2).split([HEADS, KV_HEADS, KV_HEADS], 1)
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        y = x + functional.linear(mixed.transpose(1, 2).reshape(tokens, -1), out)
        gate, up = functional.linear(functional.rms_norm(y, (HIDDEN,)), gate_up).chunk(2, -1)
        return y + functional.linear(functional.silu(gate) * up, down)

    return graphed(lambda: [layer() for _ in range(8)])


def gemms(size: int) -> Callable[[], None]:
    a = torch.randn(size, size, device="cuda", dtype=torch.bfloat16)
    product = torch.empty_like(a)
    return graphed(lambda: [torch.mm(a, a, out=product) for _ in range(16)])


def starters(t: torch.Tensor, codec: str, is_queued: bool) -> dict[str, Start]:
    """For the way to the host and the way back."""
    if codec == "copy":
        pinned, there = t.cpu().pin_memory(), torch.empty_like(t)

        def copy(to: torch.Tensor, source: torch.Tensor) -> Callable[[], Any]:
            to.copy_(source, non_blocking=True)
            event = torch.cuda.current_stream().record_event()
            return lambda: event.synchronize() or to

        return {"out": lambda: copy(pinned, t), "in": lambda: copy(there, pinned)}
    frame = wl.encode(t, codec, device="cpu")
    if is_queued:
        return {
            "out": lambda: wl.encode_async(t, codec, device="cpu").result,
            "in": lambda: wl.decode_async(frame).result,
        }
    return {
        "out": lambda: lambda: wl.encode(t, codec, device="cpu"),
        "in": lambda: lambda: wl.decode(frame),
    }


def run_model(step: Callable[[], None], steps: int) -> tuple[float, float]:
    """When the timed steps began and ended. Others come first, so that the clocks have settled."""
    for _ in range(steps // 2):
        step()
    torch.cuda.current_stream().synchronize()
    start = time.perf_counter()
    for _ in range(steps):
        step()
    torch.cuda.current_stream().synchronize()
    return start, time.perf_counter()


def measure(
    step: Callable[[], None], steps: int, start: Start, window: int, expected: torch.Tensor
) -> tuple[float, float]:
    """Returns the model's seconds and the transfers' bytes a second. Checks the last transfer."""
    stop, is_warm = threading.Event(), threading.Event()
    finished: list[float] = []
    last: list[Any] = []

    def keep_transferring() -> None:
        under_way: collections.deque[Callable[[], Any]] = collections.deque()
        with torch.cuda.stream(side_stream()):
            while under_way or not stop.is_set():
                if len(under_way) < window and not stop.is_set():
                    under_way.append(start())
                    continue
                last[:] = [under_way.popleft()()]
                finished.append(time.perf_counter())
                if len(finished) > 2 * window:
                    is_warm.set()

    thread = threading.Thread(target=keep_transferring)
    thread.start()
    is_warm.wait(20)
    began, ended = run_model(step, steps)
    stop.set()
    thread.join()
    values = wl.decode(last[0]) if isinstance(last[0], wl.Frame) else last[0]
    if not torch.equal(values.cuda(), expected):
        raise SystemExit("a transfer gave wrong values")
    moments = [moment for moment in finished if began < moment <= ended]
    return ended - began, (len(moments) - 1) * expected.nbytes / (moments[-1] - moments[0])


def codec_seconds(t: torch.Tensor, codec: str) -> dict[str, float]:
    """The GPU time of each way's kernels, for one byte."""
    codec = "lossless" if codec == "auto" else codec
    frames = [t.new_empty(wl.max_frame_bytes(t, codec), dtype=torch.uint8)]
    workspace = t.new_empty(wl.workspace_bytes([t], codec), dtype=torch.uint8)
    size, status = t.new_zeros(1, dtype=torch.int64), t.new_zeros(1, dtype=torch.int32)
    out = torch.empty_like(t)
    ways = {
        "out": lambda: wl.encode_into([t], frames, size, workspace, codec),
        "in": lambda: wl.decode_into(frames, [out], status, workspace, codec),
    }
    seconds = {}
    for way, call in ways.items():
        began, ended = run_model(call, 20)
        seconds[way] = (ended - began) / 20 / t.nbytes
    return seconds


def compare(
    step: Callable[[], None], steps: int, t: torch.Tensor, codecs: list[str], window: int
) -> None:
    """The rivals take turns, as a shared server's link drifts. It prints medians of the rounds."""
    copies = starters(t, "copy", is_queued=True)
    for codec in codecs:
        expected = wl.decode(wl.encode(t, codec)) if codec.startswith("fixed") else t
        own, cells = codec_seconds(t, codec), []
        for way, start in starters(t, codec, window > 1).items():
            rounds = []
            for _ in range(ROUNDS):
                began, ended = run_model(step, steps)
                _, plain = measure(step, steps, copies[way], window, t)
                seconds, speed = measure(step, steps, start, window, expected)
                rounds.append((speed, speed / plain, 1 - (ended - began) / seconds))
            speed, gain, loss = map(statistics.median, zip(*rounds, strict=True))
            cells.append(
                f"{way} {speed / 1e9:5.1f} GB/s {gain:.2f}x, "
                f"model loses {loss:5.1%} (codec {own[way] * speed:4.1%})"
            )
        print(f"    {codec:9}", " | ".join(cells), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, help="safetensors whose last two dimensions agree")
    parser.add_argument(
        "--models", nargs="+", default=["prefill:2048", "prefill:8192", "gemm:8192"]
    )
    parser.add_argument("--window", type=int, default=8, help="queued transfers under way at once")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each round")
    arguments = parser.parse_args()

    large, small = tiled(arguments.file, 256 << 20), tiled(arguments.file, 32 << 20)
    cases = {
        "queued, 256 MiB": (large, ["lossless", "auto", "fixed:4"], arguments.window),
        "blocking, 256 MiB": (large, ["lossless", "fixed:4"], 1),
        "queued, 32 MiB": (small, ["lossless", "auto"], arguments.window),
    }
    wl.reserve_pinned((arguments.window + 3) * large.nbytes)  # As the plain copies' memory is.
    for model in arguments.models:
        kind, size = model.split(":")
        step = {"prefill": prefill, "gemm": gemms}[kind](int(size))
        began, ended = run_model(step, 10)
        steps = max(round(arguments.seconds * 10 / (ended - began)), 2)
        print(f"{torch.cuda.get_device_name()}, beside {model}")
        for title, (t, codecs, window) in cases.items():
            print(f"  {title}")
            compare(step, steps, t, codecs, window)


if __name__ == "__main__":
    with torch.no_grad():
        main()
