"""What the reference decoder's codecs share: the page's tables, the stream, and byte planes."""

import itertools
import re
import struct
from pathlib import Path

PAGE = (Path(__file__).parents[2] / "docs/format.md").read_text()


def listed(name):
    block = re.search(f"```{name}\n(.*?)```", PAGE, re.DOTALL)[1]
    parts = re.split(r"(\d+):", block)[1:]
    return {
        int(key): list(map(int, text.split()))
        for key, text in zip(parts[::2], parts[1::2], strict=True)
    }


def pad16(n):
    return -(-n // 16) * 16


def in_lane(n, lane):
    return n[lane] if isinstance(n, dict) else n


class Stream:
    """Each step takes, and returns, a dictionary by lane. `n` is a number, or one of those."""

    def __init__(self, data, words):
        self.stack = list(struct.unpack_from(f"<{words}H", data))
        self.x = list(struct.unpack("<32I", data[pad16(2 * words) :]))

    def refill(self):
        for lane in reversed(range(32)):
            if self.x[lane] < 2**16:
                self.x[lane] = self.x[lane] << 16 | self.stack.pop()

    def bits(self, lanes, n):
        found = {}
        for lane in lanes:
            self.x[lane], found[lane] = divmod(self.x[lane], 2 ** in_lane(n, lane))
        self.refill()
        return found

    def symbol(self, tables, p, n):
        found = {}
        for lane, table in tables.items():
            x, low = divmod(self.x[lane], 2 ** in_lane(n, lane))
            s, rank = 0, x % 2**p
            while rank >= table[s]:
                s, rank = s + 1, rank - table[s]
            found[lane] = s, low
            self.x[lane] = table[s] * (x >> p) + rank
        self.refill()
        return found


def plane_step(stream, model):
    """Reads one plane's entry from the iterator `model`. Returns what decodes a side of a row."""
    kind = next(model)
    if kind == 0:
        byte = next(model)
        return lambda lanes: dict.fromkeys(lanes, byte)
    if kind == 1:
        return lambda lanes: stream.bits(lanes, 8)
    bitmap = int.from_bytes(bytes(itertools.islice(model, 32)), "little")
    table = []
    for value in range(256):
        slots = next(model) if bitmap >> value & 1 else 0
        table.append(slots if slots < 128 else slots % 128 + 128 * next(model))
    return lambda lanes: {
        j: s for j, (s, _) in stream.symbol(dict.fromkeys(lanes, table), 11, 0).items()
    }
