"""Checks a dump's description against itself and its frames, before anything is allocated.

A checksum only shows that a description is as its writer left it. docs/kv-formats.md has its keys.
"""

import contextlib
import math
from collections.abc import Iterator
from typing import Any

import torch

from .._frame import Frame
from .._native import FormatError
from ._layers import KV
from ._rows import Row

# Limits the memory that a hostile description can make us allocate, in values per byte of the dump.
# The limit is generous because padding takes no bytes at all.
_MOST_VALUES_A_BYTE = 1 << 16
# A dump of version 1 may hold a convolution's state that is narrower than its kernel.
_MOST_KERNEL_TO_STATE = 256
_MOST_COUNT = 1 << 40


@contextlib.contextmanager
def reading_description() -> Iterator[None]:
    """Turns the exception that a missing key or a value of the wrong type causes into ours."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as cause:
        raise invalid(repr(cause)) from cause


def invalid(why: str) -> FormatError:
    return FormatError(f"the dump's description is invalid: {why}")


def checked_rows(description: dict[str, Any], frames: list[memoryview]) -> list[Row]:
    """Returns the batch's rows, if the whole description is sound. Call it in the context above."""
    tokens = _whole("tokens", description["tokens"])
    rows = [_row(index, runs, tokens) for index, runs in enumerate(description["rows"])]
    for delta in description.get("rope_deltas", ()):
        _whole("rope_deltas", delta, -_MOST_COUNT)
    values, unfilled = 0, set()
    for index, layer in enumerate(description["layers"]):
        _check_layer(layer, frames)
        for name, how in layer["tensors"].items():
            if isinstance(how, int):
                continue
            _check_by_row(name, how, rows, frames)
            values += math.prod(max(length, 1) for length in how["shape"])
            if "rows" not in how:
                unfilled.add((index, name))
    if values > _MOST_VALUES_A_BYTE * sum(frame.nbytes for frame in frames):
        raise invalid(f"its frames have no room for {values} values")
    parts = description["calibrated"].get("parts", ())
    if sorted(unfilled) != sorted((i, n) for part in parts for i in part["layers"] for n in KV):
        raise invalid("a layer has no frame, or two")
    return rows


def _whole(name: str, value: Any, least: int = 0, most: int = _MOST_COUNT) -> int:
    if type(value) is not int or not least <= value <= most:
        raise invalid(f"{name} has {value!r:.40}, not a whole number from {least} to {most}")
    return value


def _row(index: int, runs: list[list[int]], tokens: int) -> Row:
    edge = 0
    for start, stop in runs:
        edge = _whole("rows", stop, _whole("rows", start, edge, tokens), tokens)
    return Row(index, [(start, stop) for start, stop in runs], tokens)


def _check_layer(layer: dict[str, Any], frames: list[memoryview]) -> None:
    _whole("seen", layer.get("seen", 0))
    _whole("counted", layer.get("counted", 0))
    _whole("window", layer.get("window", 0), -1)
    for name, how in layer["tensors"].items():
        if isinstance(how, int):
            rank = len(Frame(frames[how]).shape)
            if rank < (3 if name in KV else 1):
                raise invalid(f"{name!r:.40} has {rank} dimensions")
    for index, (_, kernel) in enumerate(layer.get("states", ())):
        number = layer["tensors"].get(f"conv_states.{index}")
        if number is not None and kernel is not None:
            _whole("states", kernel, 0, _MOST_KERNEL_TO_STATE * Frame(frames[number]).shape[-1])


def _check_by_row(
    name: str, how: dict[str, Any], rows: list[Row], frames: list[memoryview]
) -> None:
    """Checks keys or values that are restored row by row, from their own frames or from a part."""
    batch, heads, held, size = (_whole("shape", length) for length in how["shape"])
    if name not in KV or batch != len(rows) or held > rows[0].columns:
        raise invalid(f"{name!r:.40} cannot have the shape {how['shape']}")
    if not isinstance(vars(torch).get(how["dtype"]), torch.dtype):
        raise invalid(f"{how['dtype']!r:.40} is not a dtype")
    for row, number in zip(rows, how["rows"], strict=True) if "rows" in how else ():
        frame = Frame(frames[number])
        if (frame.dtype, frame.shape) != (how["dtype"], (heads, row.count(held), size)):
            raise invalid(f"frame {number} is not row {row.index} of {how['dtype']}{how['shape']}")
