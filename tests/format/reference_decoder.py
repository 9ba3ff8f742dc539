"""A slow decoder that follows docs/format.md, and reads its tables from there.

It shares nothing with the library, so it shows that the page is complete. It expects sound frames.
"""

import itertools
import math
import struct

import ml_dtypes
import numpy as np
import reference_floats
import reference_panels
import reference_video
from reference_stream import Stream, listed, pad16, plane_step

ELEMENT_BYTES = [1, 1, 1, 2, 2, 4, 4, 8, 8, 1, 1, 2, 2, 4, 8, 4, 8, 16, 1, 1, 1, 1]
FLOATS = {11: np.float16, 12: ml_dtypes.bfloat16, 13: np.float32}
LEVELS = listed("levels")


def checksum(data, seed, position):
    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    total = 0
    for q, words in enumerate(struct.iter_unpack("<4I", data.ljust(pad16(len(data)), b"\0"))):
        k = (q + 1) * 0x9E3779B1 % 2**32
        k = (k ^ k >> 15) * 0x85EBCA6B % 2**32
        k = (k ^ k >> 13) | 1
        factors = (1, 0xC2B2AE35, 0x27D4EB2F, 0x165667B1)
        total += sum(word * (k * f % 2**32) for word, f in zip(words, factors, strict=True))
    return (total + mix(mix(seed + position + 0x9E3779B97F4A7C15) + len(data))) % 2**64


def lossless_tile(chunk, present, dtype, unsigned):
    tile = np.zeros(present.shape, unsigned)
    if len(chunk) == pad16(present.sum() * unsigned.itemsize):
        tile[present] = np.frombuffer(chunk, unsigned, present.sum())
        return tile
    mode, words, value = struct.unpack_from("<B3xIQ", chunk)
    if mode == 0:
        return tile + np.frombuffer(chunk, unsigned, 1, 8)
    if mode != 3:
        return reference_floats.decode_tile(chunk, present, dtype, unsigned)
    model, stream = iter(chunk[16 : 16 + value]), Stream(chunk[16 + value :], words)
    for plane in range(unsigned.itemsize):
        step = plane_step(stream, model)
        for row, places in zip(tile, present, strict=True):
            for side in (slice(0, 32), slice(32, 64)):
                for lane, byte in step(np.flatnonzero(places[side]).tolist()).items():
                    row[side][lane] |= unsigned.type(byte << 8 * plane)
    assert not stream.stack
    assert set(stream.x) == {2**16}
    return tile


def fixed_tile(chunk, band_rows, by_channel, bits, dtype, unsigned):
    number = FLOATS[dtype]
    exact_rows = (
        min(band_rows // 16, 4 + band_rows // 320) if by_channel else (band_rows + 32) // 64
    )
    size = unsigned.itemsize
    rest = 64 * size - 8 * bits
    lengths = [
        64 * size * by_channel,
        64 * by_channel,
        pad16(2 * band_rows),
        pad16(rest * exact_rows),
    ]
    means, gains, entries, exact, packed = np.split(
        np.frombuffer(chunk, np.uint8), np.cumsum(lengths)
    )
    means = means.view(number).astype(np.float32) if by_channel else np.float32(0)
    gains = (0x3F800000 - ((gains if by_channel else np.zeros(64)).astype(np.uint32) << 19)).view(
        np.float32
    )
    gains = gains * np.float32([1 - 2 * (0xB7E151628AED2A6A >> i & 1) for i in range(64)])
    codes = np.unpackbits(packed, bitorder="little")[: band_rows * 64 * bits]
    codes = codes.reshape(-1, 64, bits) @ (1 << np.arange(bits))
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)])
    levels = np.array(LEVELS[bits])
    nan = {11: 0x7E00, 12: 0x7FC0, 13: 0x7FC00000}[dtype]
    largest = np.float32(ml_dtypes.finfo(number).max)

    tile = np.zeros((band_rows, 64), unsigned)
    for i, (row, code) in enumerate(zip(tile, codes, strict=True)):
        e = int(entries.view("<u2")[i])
        f, marks_nan = e % 2**14, e >> 15
        if f >= 0x3FC0:
            rank = f - 0x3FC0
            whole = np.concatenate(
                [packed[i * 8 * bits :][: 8 * bits], exact[rank * rest :][:rest]]
            )
            row[:] = whole.view(unsigned) if rank < exact_rows else nan
            continue
        index = code % len(levels)
        level = (levels[index] + levels[index ^ 1]) // 2 if marks_nan else levels[index]
        h = (hadamard @ np.where(code >= len(levels), -level, level)).astype(np.float32)
        with np.errstate(all="ignore"):
            v = h * gains * np.uint32(f << 17).view(np.float32) + (
                np.float32(0) if e >> 14 & 1 else means
            )
        row[:] = np.fmax(np.fmin(v, largest), -largest).astype(number).view(unsigned)
        row[(code & marks_nan) == 1] = nan
    return tile


def grouping(codec, g, r, c):
    """Returns the groups, their width, and whether they are by channel."""
    if g * r * c == 0:
        return 1, 64, False
    fold = next(2**k for k in range(7) if 32 * (-c * 2**k % 64) <= c * 2**k)
    if codec == 2 and r == 1:
        g, r = r, g
    if r >= (128 * fold if codec == 1 else max(64, 32 * fold)):
        return g, c * fold, True
    if codec == 1 and g * r >= 128 * fold:
        return 1, c * fold, True
    return 1, 64, False


def read_shape(header, rank):
    shape, data = [], iter(header[11:])
    for _ in range(rank):
        digits = [next(data)]
        while digits[-1] >= 128:
            digits.append(next(data))
        shape.append(sum(digit % 128 << 7 * i for i, digit in enumerate(digits)))
    return shape


def read_chunks(frame, count):
    length = 16 * frame[5]
    seed = checksum(frame[: length - 8], 0, 0)
    assert frame[length - 8 : length] == struct.pack("<Q", seed)
    start = length + 16 * count
    for position, (end, wanted) in enumerate(struct.iter_unpack("<QQ", frame[length:start])):
        assert checksum(frame[start:end], seed, position) == wanted
        yield frame[start:end]
        start = end
    assert start == len(frame)


def decode(frame):
    """Returns the tensor's bytes."""
    magic, version, _, codec, bits, dtype, rank, axis = struct.unpack_from("<4s7B", frame)
    assert magic == b"WLNF"
    assert version == 1 or (version == 2 and codec == 1 and dtype in (9, 10, 18, 19))
    shape = read_shape(frame, rank)
    if codec == 0:
        count = max(1, math.ceil(math.prod(shape) * ELEMENT_BYTES[dtype] / 16384))
        return b"".join(read_chunks(frame, count))

    parts = 2 if 15 <= dtype <= 17 else 1
    unsigned = np.dtype(f"<u{ELEMENT_BYTES[dtype] // parts}")
    shape = shape or [1]
    axis = len(shape) - 1 if axis == 255 else axis
    before, after = shape[:axis], shape[axis + 1 :]
    if codec == 3 or (codec == 1 and 1 <= dtype <= 8):
        moved = np.zeros([*before, *after, shape[axis]], unsigned)
        tiles = reference_panels.tiles_of(moved.shape)
        for tile, chunk in zip(tiles, read_chunks(frame, len(tiles)), strict=True):
            reference_panels.decode_tile(chunk, tile, dtype, moved.reshape(-1))
        return np.moveaxis(moved, -1, axis).tobytes()

    moved = np.zeros([*before, *after, shape[axis]], unsigned)
    if version == 2:
        most = 32768 if moved.size <= 2**20 else 65536
        tiles = np.split(moved.reshape(-1), range(most, moved.size, most))
        for tile, chunk in zip(tiles, read_chunks(frame, len(tiles)), strict=True):
            reference_floats.decode_float8_tile(chunk, tile)
        return np.moveaxis(moved, -1, axis).tobytes()

    if codec == 5 and (clips := reference_video.image_clips(moved, dtype)):
        for clip, chunk in zip(clips, read_chunks(frame, len(clips)), strict=True):
            reference_video.decode_images(chunk, *clip, dtype)
        return np.moveaxis(moved, -1, axis).tobytes()

    outer, inner = (before, after) if after else (before[:-1], before[-1:])
    groups, width, by_channel = grouping(
        min(codec, 2), math.prod(outer), math.prod(inner), shape[axis] * parts
    )
    length = math.prod(shape) * parts // groups
    most_rows = 512
    if codec == 1 and 11 <= dtype <= 17:
        most_rows = min(1024 // unsigned.itemsize, 256 if groups * length <= 2**20 else 512)
    bands = max(1, math.ceil(length / width / most_rows))
    band_rows = math.ceil(math.ceil(length / width) / bands)
    places = list(itertools.product(range(groups), range(bands), range(0, width, 64)))

    numbers = np.zeros((groups, length), unsigned)
    if codec == 5:
        runs = reference_video.tile_runs(len(places), band_rows)
        chunks = read_chunks(frame, len(runs))
        # They are decoded already, and stand in for a chunk each.
        chunks = reference_video.decode_tiles(chunks, runs, band_rows, dtype)
    else:
        chunks = read_chunks(frame, len(places))
    for (group, band, left), chunk in zip(places, chunks, strict=True):
        columns = left + np.arange(64)
        index = (band * band_rows + np.arange(band_rows))[:, None] * width + columns
        present = (index < length) & (columns < width)
        if codec == 1:
            tile = lossless_tile(chunk, present, dtype, unsigned)
        elif codec == 5:
            tile = chunk.view(unsigned)
        else:
            tile = fixed_tile(chunk, band_rows, by_channel, bits, dtype, unsigned)
        numbers[group, index[present]] = tile[present]
    moved = numbers.reshape(*before, *after, shape[axis], parts)
    return np.moveaxis(moved, -2, axis).tobytes()
