"""Tries a codec on samples of a program's tensors, on the device that had them."""

import time
from collections.abc import Sequence
from typing import Any

import torch

from .._arguments import parse_codec
from .._link import decode, encode
from .._native import Error
from .._torch import LOSSY_DTYPES

_MOST_SAMPLE_BYTES, _ROUNDS = 32 << 20, 3


def sample_of(tensor: torch.Tensor) -> torch.Tensor:
    part = tensor.detach()
    while part.nbytes > _MOST_SAMPLE_BYTES:
        part = part[0] if len(part) == 1 else part[: len(part) // 2]
    return torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part)


def try_codec(
    codec: str, samples: Sequence[tuple[torch.Tensor, torch.device]], kind: str
) -> dict[str, Any] | None:
    """Returns the codec's ratio, error, and seconds per byte, or None if it took no sample.

    A resident cache is encoded to the host and decoded from there, as it would be if offloaded.
    """
    size = coded = 0
    encoding = decoding = error = energy = 0.0
    for sample, device in samples:
        tensor = sample.to(device)
        is_exact = parse_codec(codec, -1).is_lossy and tensor.dtype not in LOSSY_DTYPES
        times = []
        try:
            for _ in range(_ROUNDS):
                start = time.perf_counter()
                frame = encode(
                    tensor, "lossless" if is_exact else codec, "cpu" if kind == "cache" else None
                )
                middle = time.perf_counter()
                restored = decode(frame)
                times.append((middle - start, time.perf_counter() - middle))
        except Error:
            continue
        size, coded = size + tensor.nbytes, coded + frame.nbytes
        encoding += min(first for first, _ in times)
        decoding += min(second for _, second in times)
        if tensor.dtype in LOSSY_DTYPES:
            wanted, found = (t.double().nan_to_num(0, 0, 0) for t in (tensor, restored))
            error += float((found - wanted).square().sum())
            energy += float(wanted.square().sum())
    if not size:
        return None
    return {
        "ratio": size / coded,
        "error": (error / energy) ** 0.5 if energy else 0.0,
        "encode_seconds": encoding / size,
        "decode_seconds": decoding / size,
    }
