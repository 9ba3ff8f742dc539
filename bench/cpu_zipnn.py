"""`lossless` on the CPU beside ZipNN, from Python, on the same threads.

A ratio is that of the file's tensors, each coded alone. Speeds are for its first kind of tensor,
repeated to the size, with each call allocating its result.
"""

import argparse
import os
import statistics
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from zipnn import ZipNN

import widelane as wl

ROUNDS = 21


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="+")
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--mebibytes", type=int, default=32)
    arguments = parser.parse_args()
    os.environ["WIDELANE_THREADS"] = str(arguments.threads)
    torch.set_num_threads(1)
    peer = ZipNN(input_format="torch", threads=arguments.threads)
    codecs = {"ZipNN": (peer.compress, peer.decompress), "lossless": (wl.encode, wl.decode)}

    print(f"{arguments.threads} threads: ratio, GB/s to encode and to decode")
    for file in arguments.files:
        tensors = list(load_file(file).values())
        stack = torch.stack([t for t in tensors if t.shape == tensors[0].shape])
        sample = torch.cat([stack] * -(-(arguments.mebibytes << 20) // stack.nbytes))
        times: dict[str, list[tuple[float, float]]] = {name: [] for name in codecs}
        for _ in range(ROUNDS):
            for name, (encode, decode) in codecs.items():
                source = sample.clone()  # ZipNN rearranges its input in place.
                start = time.perf_counter()
                coded = encode(source)
                middle = time.perf_counter()
                restored = decode(coded)
                times[name].append((middle - start, time.perf_counter() - middle))
                if not torch.equal(restored.view(torch.uint8), sample.view(torch.uint8)):
                    raise SystemExit(f"{name} gave wrong bytes")
                del coded, restored
        cells = []
        for name, (encode, _) in codecs.items():
            size = sum(len(bytes(encode(t.clone()))) for t in tensors)
            speeds = [
                sample.nbytes / statistics.median(t) / 1e9 for t in zip(*times[name], strict=True)
            ]
            ratio = sum(t.nbytes for t in tensors) / size
            cells.append(f"{name} {ratio:.3f} {speeds[0]:5.2f} {speeds[1]:5.2f}")
        print(f"{file.stem:20}", " | ".join(cells), flush=True)


if __name__ == "__main__":
    main()
