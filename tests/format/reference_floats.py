"""The reference decoder's part for lossless floats."""

import struct

import numpy as np
from reference_stream import listed, pad16

FINE_BITS = {11: 9, 12: 6, 13: 6, 14: 3, 15: 9, 16: 6, 17: 3}


def symbols_of(entries):
    """Returns, by its code, each symbol's sign, first cell and `k`."""
    symbols, code = {}, 0
    for length in range(1, 8):
        for at, entry in enumerate(entries):
            if entry % 10 == length:
                symbols[f"{code:0{length}b}"] = (at // 32, at % 32, entry // 10)
                code += 1
        code *= 2
    return symbols


TABLES = {number: symbols_of(entries) for number, entries in listed("tables").items()}


class String:
    def __init__(self, bits):
        self.bits = bits

    def text(self, n):
        assert n <= len(self.bits)
        taken, self.bits = self.bits[:n], self.bits[n:]
        return taken

    def take(self, n):
        return int("0" + self.text(n), 2)

    def symbol(self, table):
        """None stands for the escape."""
        code = self.text(1)
        while code not in table and code != "1111111":
            code += self.text(1)
        return table.get(code)

    def mark(self):
        return self.text(1) * 8 if self.take(1) else self.text(8)


def bitstreams(chunk, parts):
    """Yields each with its part and lane. It must be read to its end."""
    width, least = struct.unpack_from("<3xBI", chunk)
    bits = "".join(f"{word:032b}" for (word,) in struct.iter_unpack("<I", chunk))
    fields = String(bits[len(bits) - 32 * parts * width :])
    start = 8 * 136
    for part, lane in np.ndindex(parts, 32):
        length = least + fields.take(width)
        string, start = String(bits[start : start + length]), start + length
        yield part, lane, string
        assert not string.bits
    assert pad16(-(-start // 8) + 4 * parts * width) == len(chunk)


def decode_tile(chunk, present, dtype, unsigned):
    mode, dropped, signs, *shapes = struct.unpack_from("<3B5x64H", chunk)
    size, fine = 8 * unsigned.itemsize, FINE_BITS[dtype]
    tail, part_rows = size - 16, 1024 // size
    parts = -(-int(present.any(1).sum()) // part_rows)
    tile = np.zeros(present.shape, unsigned)
    for part, lane, string in bitstreams(chunk, parts):
        length = len(string.bits)
        columns = (2 * lane, 2 * lane + 1) if size == 16 else (lane, lane + 32)
        rows = range(part * part_rows, min((part + 1) * part_rows, len(present)))
        places = [(r, side) for r in rows for side in (0, 1) if present[r, columns[side]]]
        raw = length == len(places) * (size - dropped)
        mark = "0" * 8
        for row, side in places:
            if mode == 2 and not raw and (row % 4, side) == (0, 0):
                mark = string.mark()
            if mark[row % 4 * 2 + side] == "1":
                tile[row, columns[side]] = string.take(signs) << size - 1
                continue
            shape = shapes[2 * lane + side]
            symbol = None if raw else string.symbol(TABLES[shape % 16])
            sign, cell, k = symbol or (0, 0, 16 - fine)
            first = (shape - shape % 16 + (sign << 15) + (cell << fine)) << tail
            rest = string.take(k + fine + tail - dropped) << dropped
            tile[row, columns[side]] = (first + rest) % 2**size
    return tile


def decode_float8_tile(chunk, tile):
    if len(chunk) == pad16(len(tile)):
        tile[:] = np.frombuffer(chunk, np.uint8, len(tile))
        return
    if chunk[0] == 0:
        tile[:] = chunk[8]
        return
    lengths = [byte >> shift & 15 for byte in chunk[8:136] for shift in (0, 4)]
    values, code = {}, 0
    for length in range(1, 11):
        for value in np.flatnonzero(np.equal(lengths, length)):
            values[f"{code:0{length}b}"] = value
            code += 1
        code *= 2
    for part, lane, string in bitstreams(chunk, -(-len(tile) // 8192)):
        places = [at for at in range(8192 * part, len(tile))[:8192] if at // 4 % 32 == lane]
        raw = len(string.bits) == 8 * len(places)
        for at in places:
            found = [] if raw else [n for n in range(1, 11) if string.bits[:n] in values]
            tile[at] = (
                values[string.text(found[0])] if found else string.take(8 if raw else 12) % 256
            )
