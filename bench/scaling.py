"""How much longer the command takes over ten times the input, in each way that it can grow."""

import io
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from safetensors.numpy import save

PROGRAM = Path(sys.executable).with_name("widelane")
CONFIG = {
    "model_type": "llama",
    "intermediate_size": 128,
    "hidden_size": 512,
    "num_hidden_layers": 8,
    "num_attention_heads": 8,
    "vocab_size": 999,
}
PACK = ["pack", "input", "/dev/null"]
PLAN = ["plan", "fetch", "--tokens", "8k", "--link", "10Gbps", "--gpu", "H100", "--model", "input"]
REPLAY = ["replay", "input", "--model", "config.json", "--gpu", "H100", "--tier", "ram:1GiB"]


def values(count: int) -> bytes:
    return save({"x": np.random.default_rng(0).standard_normal((count // 64, 64), np.float32)})


def tensors(count: int) -> bytes:
    return save({f"t{i}": np.ones(4, np.float32) for i in range(count)})


def members(count: int) -> bytes:
    stream = io.BytesIO()
    np.savez(stream, *np.ones((count, 4)))
    return stream.getvalue()


def keys(count: int) -> bytes:
    return json.dumps(CONFIG | {f"k{i}": {"v": i} for i in range(count)}).encode()


def requests(count: int) -> bytes:
    lines = (
        {"timestamp": 100 * i, "input_length": 1500, "hash_ids": [i % 50, 50 + i % 999, 2000 + i]}
        for i in range(count)
    )
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def blocks(count: int) -> bytes:
    line = {"timestamp": 0, "input_length": 512 * count, "hash_ids": list(range(count))}
    return json.dumps(line).encode()


CASES: list[tuple[str, Callable[[int], bytes], int, list[str]]] = [
    ("values in a tensor", values, 10_000_000, PACK),
    ("tensors in a safetensors file", tensors, 30_000, PACK),
    ("members of an npz", members, 10_000, PACK),
    ("keys in a config", keys, 50_000, PLAN),
    ("requests in a trace", requests, 30_000, REPLAY),
    ("blocks in a request", blocks, 50_000, REPLAY),
]


def seconds(folder: Path, arguments: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run([PROGRAM, *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config.json").write_text(json.dumps(CONFIG))
        for what, make, count, arguments in CASES:
            times = []
            for size in (count, 10 * count):
                (folder / "input").write_bytes(make(size))
                times.append(min(seconds(folder, arguments) for _ in range(3)))
            print(
                f"{10 * count:>11,} {what:30} {times[1]:6.2f} s, {times[1] / times[0]:4.1f} times"
            )


if __name__ == "__main__":
    main()
