"""A reader and a writer of a pack's records, which follow docs/pack-format.md and share no code
with the product. Frames are left as bytes."""

import struct
from typing import NamedTuple

MAGIC = b"\x89WLPACK\n"
START, MEMBER, END, STORED, DEFLATED, FRAME = range(6)
FIELDS = struct.Struct("<BBIIQ")
U32 = 2**32
U64 = 2**64


class Record(NamedTuple):
    type: int
    payload: bytes = b""
    content_bytes: int = 0
    flags: int = 0


def scramble(x):
    x %= U64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % U64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % U64
    return x ^ x >> 31


def checksum(data, seed=0):
    total = scramble(scramble(seed + 0x9E3779B97F4A7C15) + len(data))
    for place, words in enumerate(struct.iter_unpack("<4I", data + bytes(-len(data) % 16))):
        key = (place + 1) * 0x9E3779B1 % U32
        key = (key ^ key >> 15) * 0x85EBCA6B % U32
        key = (key ^ key >> 13) | 1
        for word, factor in zip(words, (1, 0xC2B2AE35, 0x27D4EB2F, 0x165667B1), strict=True):
            total += word * (key * factor % U32)
    return total % U64


def write_records(records, version=1):
    pack = MAGIC + struct.pack("<I", version)
    last = checksum(pack)
    for kind, payload, content_bytes, flags in records:
        fields = FIELDS.pack(kind, flags, len(payload), content_bytes, checksum(payload))
        last = checksum(fields, last)
        pack += fields + struct.pack("<Q", last) + payload
    return pack


def read_records(pack):
    """Checks nothing: write_records() gives the same bytes back if every checksum is right."""
    records = []
    at = len(MAGIC) + 4
    while at < len(pack):
        kind, flags, payload_bytes, content_bytes, _ = FIELDS.unpack_from(pack, at)
        at += FIELDS.size + 8 + payload_bytes
        records.append(Record(kind, pack[at - payload_bytes : at], content_bytes, flags))
    return records
