"""A slow decoder of calibrated frames that follows docs/kv-formats.md. It expects sound ones."""

import struct

import numpy as np
import reference_decoder
import safetensors.numpy
from reference_decoder import FLOATS, Stream, checksum, pad16


def chunks_of(frame, start, count, seed):
    entries = struct.iter_unpack("<2Q", frame[start : start + 16 * count])
    start += 16 * count
    for number, (end, expected) in enumerate(entries):
        assert checksum(frame[start:end], seed, number) == expected
        yield frame[start:end]
        start = end


def integers_of(chunk, tokens, base, tables):
    (words,) = struct.unpack_from("<I", chunk)
    stream = Stream(chunk[pad16(4 + tokens) :], words)
    found = []
    for block in base.reshape(-1, 32):
        for t in struct.unpack_from(f"<{tokens}b", chunk, 4):
            levels = np.clip(block + t, 0, 55).tolist()
            plain = [max(level - 12, 0) >> 2 for level in levels]
            symbols = stream.symbol({j: tables[levels[j] - 4 * plain[j]] for j in range(32)}, 10, 0)
            for j, n in enumerate(plain):
                a = symbols[j][0]
                stream.x[j], b = divmod(stream.x[j], 2 ** (16 if a == 63 else n))
                found.append((b ^ 2**15) - 2**15 if a == 63 else a * 2**n + b - (63 * 2**n >> 1))
            stream.refill()
    assert (stream.stack, stream.x) == ([], [2**16] * 32)
    return np.reshape(found, (-1, tokens, 32)).swapaxes(0, 1).reshape(tokens, -1)


def turned(rows, group, positions):
    layers, _, half = group["pairs"].shape
    planes = rows.reshape(len(rows), layers, 2, -1, 2 * half)
    for layer, (first, second) in enumerate(group["pairs"]):
        angles = (np.float32(positions)[:, None] * group["frequencies"][layer])[:, None].astype(
            float
        )
        keys = planes[:, layer, 0]
        u, v = keys[..., first], keys[..., second]
        keys[..., first] = u * np.cos(angles) - v * np.sin(angles)
        keys[..., second] = v * np.cos(angles) + u * np.sin(angles)
    return planes


def decode(frame, profile_file):
    """By layer and head: [keys and values, tokens, head size], before rounding to the dtype."""
    profile = safetensors.numpy.load(profile_file)
    magic, version, dtype, by_video, fingerprint, step, tokens, groups, runs = struct.unpack_from(
        "<4sBBBxQf3I", frame
    )
    assert (magic, version, fingerprint) == (b"WLNK", 1, checksum(profile_file[:-8], 0, 0))
    pairs = list(struct.iter_unpack("<2I", frame[32 : 32 + 8 * (groups + runs)]))
    positions = [first + i for first, count in pairs[groups:] for i in range(count)]
    ids = list(struct.unpack_from(f"<{tokens}I", frame, 32 + 8 * len(pairs)))
    length = pad16(32 + 8 * len(pairs) + 4 * tokens + 8)
    spans = [
        2048 if by_video else 2 ** (max(16384 // rank, 1).bit_length() - 1)
        for _, rank in pairs[:groups]
    ]
    count = sum(-(-tokens // span) for span in spans) + 1
    *chunks, exact = chunks_of(frame, length, count, checksum(frame[: length - 8], 0, 0))
    kept = list(struct.unpack_from(f"<{struct.unpack_from('<I', exact)[0]}I", exact, 4))
    stored = np.frombuffer(exact[pad16(4 + 4 * len(kept)) :], FLOATS[dtype])

    heads = {}
    for (number, rank), span in zip(pairs, spans, strict=False):
        group = {k.partition(".")[2]: v for k, v in profile.items() if k.startswith(f"{number}.")}
        s, spreads = np.float32(step) * group["gain"], group["spreads"][:rank]
        base = np.maximum((np.minimum(spreads / s, 1024) ** 2).view(np.int32) >> 22, 246) - 246
        coefficients = [
            np.frombuffer(reference_decoder.decode(chunks.pop(0)), np.float16).reshape(-1, rank)
            if by_video
            else np.maximum(s, spreads / 1024)
            * integers_of(
                chunks.pop(0), min(span, tokens - first), base, profile["tables"].tolist()
            )
            for first in range(0, tokens, span)
        ]
        factors = np.hstack(
            [
                profile["features"][ids] / 128,
                np.vstack(coefficients) / profile["emphasis"][ids, None],
            ]
        )
        rows = (
            factors @ group["basis"][: factors.shape[1], : len(group["mean"])] * group["scale"]
            + group["mean"]
        )
        planes = turned(rows, group, positions)
        own, stored = np.split(stored, [planes[kept].size])
        planes[kept] = own.reshape(planes[kept].shape)
        for i, layer in enumerate(group["layers"].tolist()):
            for head in range(group["heads"][1]):
                heads[layer, group["heads"][0] + head] = planes[:, i, :, head].swapaxes(0, 1)
    return heads
