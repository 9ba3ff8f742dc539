"""The reference decoder's part for frames in panels, from that section of docs/format.md."""

import math
import struct
from typing import NamedTuple

import numpy as np
from reference_stream import Stream, listed, pad16, plane_step

TABLES = {
    key: slots + [0] * (63 - len(slots)) + [1024 - sum(slots)]
    for key, slots in listed("residuals").items()
}
FRACTION_BITS = {9: 3, 10: 2, 11: 10, 12: 7, 13: 23, 14: 52}


class Tile(NamedTuple):
    panels: list  # Each is a list of rows, a row of runs, and a run of indices of numbers.
    flat: bool
    series: bool


def part(n, most):
    return math.ceil(n / math.ceil(n / most))


def tiles_of(shape):
    if 0 in shape:
        return [Tile([], False, False)]
    axes = [size for size in shape if size != 1]
    c = axes.pop() if len(axes) > 1 and axes[-1] <= 16 else 1
    w, h, d = (axes[-k] if k <= len(axes) else 1 for k in (1, 2, 3))
    lines = math.prod(axes) // w
    index = np.arange(math.prod(shape))
    series = w < 16 or lines < 16
    volume = not series and c == 1 and h >= 16
    planes = index.reshape(-1, h, w) if volume else index.reshape(lines, w, c).transpose(2, 0, 1)
    flat = len(planes) == 1
    most = 128 if flat else 32
    if series:
        planes = [np.split(plane.ravel(), range(most, lines * w, most)) for plane in planes]
        w = most
    depth = d if volume and d <= 4 else part(len(planes), 4)
    columns, rows = part(w, most), len(planes[0])
    most_rows = 32768 // (depth * columns)
    band_rows = part(rows, most_rows)

    def runs(front, row, left):
        found = [plane[row][left : left + columns] for plane in planes[front : front + depth]]
        return np.split(found[0], range(32, len(found[0]), 32)) if flat else found

    panels = [
        [runs(front, row, left) for row in range(top, min(top + band_rows, rows))]
        for top in range(0, rows, band_rows)
        for front in range(0, len(planes), depth)
        for left in range(0, w, columns)
    ]
    each = part(len(panels), most_rows // band_rows)
    return [Tile(panels[i : i + each], flat, series) for i in range(0, len(panels), each)]


def signed(value, bits):
    return (value + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def weigh(v, w):
    return v - (signed(v * (4 - w) + 1, 32) >> 2)


def folded_residuals(stream, count, up, higher, near):
    c = [2 * a + b for a, b in zip(up, higher, strict=True)]
    tables, k = {}, {}
    for j in range(count):
        total = c[max(j - 1, 0)] + 2 * c[j] + c[min(j + 1, 31)] + 4 * near[j] + 3
        h = (int(np.float32(total).view(np.uint32)) >> 22) - 257
        k[j] = 27 if h >= 58 else max(h - 8, 0) >> 1
        tables[j] = TABLES[10 if h >= 58 else h - 2 * k[j]]
    n = {j: min(k[j], 6) for j in k}
    symbols = stream.symbol(tables, 10, n)
    escaped = stream.bits([j for j, (s, _) in symbols.items() if s == 63], 5)
    m = {j: escaped.get(j, k[j] - n[j]) for j in k}
    a = stream.bits(m, {j: min(m[j], 16) for j in m})
    b = stream.bits(m, {j: max(m[j] - 16, 0) for j in m})
    return [
        ((((1 if j in escaped else s) << m[j]) + (b[j] << 16) + a[j] << n[j]) + low) % 2**32
        for j, (s, low) in symbols.items()
    ]


def panel_words(stream, panel, tile, predictor, spread):
    """Yields the words in order."""
    order, above = predictor & 3, predictor >> 2 & 7
    up, higher = ([[2**spread // 2] * 32] * 4 for _ in range(2))
    d = [[0] * 32 for _ in range(4)]
    ends = [[0, 0]] * 4
    for row in panel:
        e = [0] * 32
        for k, run in enumerate(row):
            alone = k == 0 or tile.flat
            beside = 0 if alone else predictor >> 2 + 3 * k & 7
            z = folded_residuals(stream, len(run), up[k], higher[k], up[k - 1 if beside else k])
            higher[k], up[k] = up[k], [min(v, 2**27 - 1) for v in z] + [0] * (32 - len(z))
            continues = tile.series or (tile.flat and k > 0)
            plane = 0 if tile.flat else k
            x = list(ends[plane]) if continues else [0, 0]
            for j, v in enumerate(z):
                e[j] = (-(v + 1) // 2 if v % 2 else v // 2) + (0 if alone else weigh(e[j], beside))
                d[k][j] = e[j] + weigh(d[k][j], 4 if j < order and not continues else above)
                x.append((d[k][j] + (0, x[-1], 2 * x[-1] - x[-2])[order]) % 2**32)
            ends[plane] = x[-2:]
            yield from x[2:]


def number_of(q, step, filler, binade, dtype, bits):
    q = q % 2**bits if dtype in (5, 7) else signed(q, max(bits, 32))
    if dtype not in FRACTION_BITS:
        lowest = 0 if dtype % 2 else -(2 ** (bits - 1))
        product = signed(q * step, 32) if bits < 32 else q * step
        return min(max(product, lowest), lowest + 2**bits - 1) % 2**bits
    f = FRACTION_BITS[dtype]
    edge, end = (-(-(2 ** (f + 1)) // step), binade + 1 << f) if binade else (0, 0)
    if q < 0 and -q == edge:
        return filler % 2**bits
    if abs(q) >= edge:
        magnitude = end + (q if q >= 0 else -q - 1) - edge
    else:
        subnormals = abs(q) * step << binade - 1
        shift = max(subnormals.bit_length() - f - 1, 0)
        magnitude = (shift << f) + (subnormals >> shift)
    return magnitude % 2 ** (bits - 1) | (q < 0) << bits - 1


def decode_tile(chunk, tile, dtype, numbers):
    """Writes the tile's places in `numbers`, which are unsigned."""
    runs = [run for panel in tile.panels for row in panel for run in row]
    places = [place for run in runs for place in run]
    size = numbers.itemsize
    if len(chunk) == pad16(len(places) * size):
        numbers[places] = np.frombuffer(chunk, numbers.dtype, len(places))
        return
    mode, _, words, value = struct.unpack_from("<B3sIQ", chunk)
    if mode == 0:
        numbers[places] = value % 256**size
        return
    model, stream = chunk[16 : 16 + value], Stream(chunk[16 + value :], words)
    if mode == 3:
        entries = iter(model)
        for plane in range(size):
            step = plane_step(stream, entries)
            for run in runs:
                numbers[run] |= (
                    np.array([*step(range(len(run))).values()], numbers.dtype) << 8 * plane
                )
    else:
        base, *ladder = struct.unpack_from("<3QH", model)
        levels = [base] * len(places)
        for high in range(mode - 3):
            predictor, spread = struct.unpack_from("<H", model, 26 + 2 * high)[0], model[30 + high]
            found = (
                x for p in tile.panels for x in panel_words(stream, p, tile, predictor, spread)
            )
            levels = [q + (signed(x, 32) << 32 * high) for q, x in zip(levels, found, strict=True)]
        numbers[places] = np.array(
            [number_of(q, *ladder, dtype, 8 * size) for q in levels], numbers.dtype
        )
    assert not stream.stack
    assert set(stream.x) == {2**16}
