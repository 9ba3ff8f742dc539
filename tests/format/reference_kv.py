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


def integers_of(chunk, words_at, tokens, base, tables):
    (words,) = struct.unpack_from("<I", chunk)
    stream = Stream(chunk[words_at:], words)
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


def coefficients_of(chunk, version, tokens, s, spreads, tables):
    bits = (np.minimum(spreads / s, 1024) ** 2).view(np.int32) >> 22
    base = np.maximum(bits, 246 if version == 1 else 230) - 246
    fineness_at = 4 + -(-tokens // 4) * 4
    fineness, words_at = np.zeros(tokens, np.int32), pad16(fineness_at)
    if version > 1:
        fineness += np.frombuffer(chunk, np.int8, tokens, fineness_at)
        words_at = pad16(fineness_at + tokens)
    steps = s * (508 - fineness << 21).view(np.float32)[:, None]
    return np.maximum(steps, spreads / 1024) * integers_of(chunk, words_at, tokens, base, tables)


def basis_of(group):
    """The rows of the features and of the components, without the encoder's columns."""
    if "basis" in group:
        return group["basis"][:, : len(group["mean"])]
    integers = np.frombuffer(reference_decoder.decode(group["directions"].tobytes()), np.int16)
    directions = (integers * group["unit"]).astype(np.float16).reshape(-1, len(group["mean"]))
    return np.vstack([group["prediction"], directions])


def listed(chunk):
    """The tokens of the list that `chunk` starts with, and the rest of the chunk."""
    (count,) = struct.unpack_from("<I", chunk)
    return list(struct.unpack_from(f"<{count}I", chunk, 4)), chunk[pad16(4 + 4 * count) :]


def outliers_of(chunk, dtype, widths):
    """For each group, the tokens and their rows."""
    exact, chunk = listed(chunk)
    stored = np.frombuffer(chunk, dtype, len(exact) * sum(widths))
    rows = [[own] for own in np.split(stored, np.cumsum(widths)[:-1] * len(exact))]
    fixed, chunk = [], chunk[pad16(stored.nbytes) :]
    if chunk:
        fixed, chunk = listed(chunk)
        frames = iter(b"WLNF" + frame for frame in chunk.split(b"WLNF")[1:])
        for own in rows:
            for _ in range(0, len(fixed), 2048):
                own.append(np.frombuffer(reference_decoder.decode(next(frames)), dtype))
    return [(exact + fixed, np.concatenate(own)) for own in rows]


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
    assert (magic, fingerprint) == (b"WLNK", checksum(profile_file[:-8], 0, 0))
    pairs = list(struct.iter_unpack("<2I", frame[32 : 32 + 8 * (groups + runs)]))
    positions = [first + i for first, count in pairs[groups:] for i in range(count)]
    ids = list(struct.unpack_from(f"<{tokens}I", frame, 32 + 8 * len(pairs)))
    length = pad16(32 + 8 * len(pairs) + 4 * tokens + 8)
    numbers, ranks, spans = zip(
        *struct.iter_unpack("<IHH", frame[32 : 32 + 8 * groups]), strict=True
    )
    if version == 1:
        spans = [2048 if by_video else 2 ** (max(16384 // r, 1).bit_length() - 1) for r in ranks]
    count = sum(-(-tokens // span) for span in spans) + 1
    *chunks, last = chunks_of(frame, length, count, checksum(frame[: length - 8], 0, 0))
    outliers = outliers_of(last, FLOATS[dtype], [len(profile[f"{n}.mean"]) for n in numbers])

    heads, tables = {}, profile["tables"].tolist()
    for number, rank, span, (kept, own) in zip(numbers, ranks, spans, outliers, strict=True):
        group = {k.partition(".")[2]: v for k, v in profile.items() if k.startswith(f"{number}.")}
        s, spreads = np.float32(step) * group["gain"], group["spreads"][:rank]
        coefficients = [
            np.frombuffer(reference_decoder.decode(chunks.pop(0)), np.float16).reshape(-1, rank)
            if by_video
            else coefficients_of(
                chunks.pop(0), version, min(span, tokens - first), s, spreads, tables
            )
            for first in range(0, tokens, span)
        ]
        factors = np.hstack(
            [
                profile["features"][ids] / 128,
                np.vstack(coefficients) / profile["emphasis"][ids, None],
            ]
        )
        rows = factors @ basis_of(group)[: factors.shape[1]] * group["scale"] + group["mean"]
        planes = turned(rows, group, positions)
        planes[kept] = own.reshape(planes[kept].shape)
        for i, layer in enumerate(group["layers"].tolist()):
            for head in range(group["heads"][1]):
                heads[layer, group["heads"][0] + head] = planes[:, i, :, head].swapaxes(0, 1)
    return heads
