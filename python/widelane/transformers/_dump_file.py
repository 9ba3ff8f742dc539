"""The file format of a dump: a JSON description, followed by the frames that it refers to.

docs/kv-formats.md describes it.
"""

import json
import struct
from typing import Any

from .. import _native
from .._arguments import parse_buffer
from .._native import FormatError

_START = struct.Struct("<4sII")
_CHECKSUM = struct.Struct("<Q")
_MAGIC, _VERSION = b"WLNC", 2
_MOST_DESCRIPTION_BYTES = 64 << 20
# A frame has its own checksums. The dump only has to tie it to its place, so it hashes this many
# bytes at each end, which cover the frame's header and first checksums.
_ENDS_BYTES = 4096


class DumpWriter:
    def __init__(self) -> None:
        self._frames: list[memoryview] = []
        self._owners: list[object] = []

    def add(self, frame: memoryview, owner: object = None) -> int:
        """Returns the frame's number. `owner` keeps its bytes alive."""
        self._frames.append(frame)
        self._owners.append(owner)
        return len(self._frames) - 1

    def finish(self, description: dict[str, Any]) -> bytes:
        frames = [[frame.nbytes, _mark_of(frame)] for frame in self._frames]
        text = json.dumps(description | {"frames": frames}, separators=(",", ":")).encode()
        text += b" " * (-(_START.size + len(text) + _CHECKSUM.size) % 16)
        head = _START.pack(_MAGIC, _VERSION, len(text)) + text
        parts: list[bytes | memoryview] = [head, _CHECKSUM.pack(_native.checksum(memoryview(head)))]
        for frame in self._frames:
            parts += [frame, bytes(-frame.nbytes % 16)]
        return b"".join(parts)


def read_dump(data: Any) -> tuple[int, dict[str, Any], list[memoryview]]:
    """Returns the version, the description and the frames, which share the memory of `data`."""
    memory = parse_buffer("the dump", data)
    if memory[: len(_MAGIC)] != _MAGIC:
        raise FormatError("not a dumped cache: it does not start with WLNC")
    if memory.nbytes < _START.size:
        raise FormatError("the dump is truncated inside its header")
    _, version, length = _START.unpack_from(memory)
    if not 1 <= version <= _VERSION:
        raise FormatError(
            f"the dump has format version {version}, and this Widelane reads 1 to {_VERSION}"
        )
    end = _START.size + length
    if length > _MOST_DESCRIPTION_BYTES or memory.nbytes < end + _CHECKSUM.size:
        raise FormatError("the dump is truncated or damaged: its description runs past its end")
    if _CHECKSUM.unpack_from(memory, end)[0] != _native.checksum(memory[:end]):
        raise FormatError("the dump is damaged: the checksum of its description does not match")
    try:
        description = json.loads(bytes(memory[_START.size : end]))
        frames = _split(memory[end + _CHECKSUM.size :], description["frames"])
        return version, description, frames
    except (ValueError, TypeError, KeyError, RecursionError) as cause:
        raise FormatError(f"the dump's description is invalid: {cause!r}") from cause


def _split(memory: memoryview, entries: list[list[int]]) -> list[memoryview]:
    missing = sum(size + -size % 16 for size, _ in entries) - memory.nbytes
    if missing > 0:
        raise FormatError(f"the dump is truncated: {missing} bytes are missing")
    if missing < 0:
        raise FormatError(f"the dump is followed by {-missing} bytes that are not part of it")
    frames, start = [], 0
    for size, mark in entries:
        frames.append(memory[start : start + size])
        padding = memory[start + size : start + size + -size % 16]
        if _mark_of(frames[-1]) != mark or any(padding):
            raise FormatError(f"the dump is damaged: frame {len(frames) - 1} fails its checksum")
        start += size + padding.nbytes
    return frames


def _mark_of(frame: memoryview) -> int:
    return (_native.checksum(frame[:_ENDS_BYTES]) + _native.checksum(frame[-_ENDS_BYTES:])) % 2**32
