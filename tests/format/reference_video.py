"""The reference decoder's part for docs/video-format.md. `ffmpeg` decodes the HEVC."""

import itertools
import math
import struct
import subprocess

import ml_dtypes
import numpy as np
from reference_stream import pad16

TYPES = {1: "u1", 2: "i1", 3: "u2", 4: "i2", 11: "f2", 12: ml_dtypes.bfloat16, 13: "f4"}


def planes_of(stream, pictures, width, height, depth):
    """With no format named, ffmpeg writes the stream's own samples."""
    command = ["ffmpeg", "-v", "error", "-xerror", "-f", "hevc", "-i", "-", "-f", "rawvideo", "-"]
    samples = subprocess.run(command, input=stream, capture_output=True, check=True).stdout
    planes = np.frombuffer(samples, "u1" if depth == 8 else "u2")
    return planes.reshape(pictures, 3, height, width).astype(np.int32)


def parts_of(chunk, table_bytes, number):
    """Returns the table, the exact rows by their numbers, and the stream."""
    count, length = struct.unpack_from("<2I", chunk)
    at = 16 + table_bytes
    listed = np.frombuffer(chunk, "u4", count, at)
    at += pad16(4 * count)
    rows = np.frombuffer(chunk, number, 64 * count, at).reshape(-1, 64)
    return (
        chunk[16:][:table_bytes],
        zip(listed, rows, strict=True),
        chunk[at + rows.nbytes :][:length],
    )


def rounded(origin, step, steps, number):
    with np.errstate(over="ignore"):
        values = steps.astype(np.float32) * step + origin
    if number.kind in "iu":
        return np.rint(values.clip(np.iinfo(number).min, np.iinfo(number).max)).astype(number)
    largest = np.float32(ml_dtypes.finfo(number).max)
    return values.clip(-largest, largest).astype(number)


def even_part(total, most):
    return math.ceil(total / math.ceil(total / most))


def tile_runs(tiles, band_rows):
    each = even_part(tiles, 24576 // max(band_rows, 1))
    return [min(each, tiles - first) for first in range(0, tiles, each)]


def decode_tiles(chunks, runs, band_rows, dtype):
    number = np.dtype(TYPES[dtype])
    lines = math.ceil(runs[0] * band_rows / 3)
    strips = max(math.ceil(lines / 512), 3)
    height = math.ceil(max(math.ceil(lines / strips), 144) / 32) * 32
    entry = np.dtype([("means", number, 64), ("steps", ml_dtypes.bfloat16, 64)])
    for tiles, chunk in zip(runs, chunks, strict=True):
        table, exact, stream = parts_of(chunk, tiles * entry.itemsize, number)
        rows = np.zeros((tiles * band_rows, 64), number)
        if stream:
            planes = planes_of(stream, 1, 64 * strips, height, 10).reshape(3, height, strips, 64)
            samples = planes.swapaxes(1, 2).reshape(-1, 64)[: len(rows)]
            sides = np.frombuffer(table, entry).repeat(band_rows)
            means, steps = (sides[name].astype(np.float32) for name in entry.names)
            rows = rounded(means, steps, samples - 512, number)
        for row, values in exact:
            rows[row] = values
        yield from rows.reshape(tiles, band_rows, 64)


def image_clips(numbers, dtype):
    """For each clip: a view of [images, channels, lines, pixels], and its pictures' size."""
    third, second, last = (1, 1, 1, *numbers.shape)[-3:]
    if numbers.size and last <= 4 and min(third, second) >= 32:
        images = np.moveaxis(numbers.reshape(-1, third, second, last), -1, 1)
    elif numbers.size and dtype <= 4 and min(second, last) >= 32:
        images = numbers.reshape(-1, 3 if third == 3 else 1, second, last)
    else:
        return []
    h, w = (even_part(side, 4096) for side in images.shape[2:])
    size = [max(side + side % 2, 144) for side in (w, h)]
    steps = (even_part(len(images), min(64, 2**27 // 3 // math.prod(size))), h, w, 3)
    ends = (images.shape[i] for i in (0, 2, 3, 1))
    starts = itertools.product(*(range(0, e, s) for e, s in zip(ends, steps, strict=True)))
    return [
        (images[n : n + steps[0], c : c + 3, y : y + h, x : x + w], size) for n, y, x, c in starts
    ]


def decode_images(chunk, view, size, dtype):
    number = np.dtype(TYPES[dtype])
    images = view.view(number)
    count, channels, height, width = images.shape
    depth = 8 if number.itemsize == 1 else 10
    table, exact, stream = parts_of(chunk, 32, number)
    if stream:
        samples = planes_of(stream, count, *size, depth)[..., :height, :width]
        if channels == 3:
            y, (b, r) = (
                samples[:, 0] * 65536 + 32768,
                samples[:, 1:].swapaxes(0, 1) - 2 ** (depth - 1),
            )
            colours = [y + 91881 * r, y - 22553 * b - 46802 * r, y + 116130 * b]
            samples = (np.stack(colours, 1) >> 16).clip(0, 2**depth - 1)
        lows, steps = np.frombuffer(table, "f4", 6).reshape(2, 3, 1, 1)[:, :channels]
        images[:] = rounded(lows, steps, samples[:, :channels], number)
    for row, values in exact:
        *line, run = np.unravel_index(row, (count, channels, height, math.ceil(width / 64)))
        images[(*line, slice(64 * run, 64 * run + 64))] = values[: width - 64 * run]
