"""The coded tokens of one layer, and their way back to its device."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from .. import _native
from .._fetch import FailureWatch, Prefetch, fetch_decoded, to_host
from .._native import Codec

#: A row's tokens, in frames of [tokens, heads * head size].
Frames = tuple[_native.Frame, ...]


@dataclass(frozen=True)
class Block:
    """Tokens that were coded together. None is coded again, so a cut only narrows `held`."""

    length: int
    held: range
    #: For keys and for values: each row's frames. Beams share them.
    sides: tuple[tuple[Frames, ...], ...]
    #: For keys and for values: the bytes of one row, decoded.
    row_bytes: tuple[int, ...]

    @classmethod
    def of(cls, pair: Sequence[torch.Tensor], padding: Sequence[int], codec: Codec) -> "Block":
        """Padding gets a frame of its own, so that it has no say in how a row is coded."""

        def frames_of(row: torch.Tensor, pads: int) -> Frames:
            tokens = row.detach().transpose(0, 1).flatten(1)
            return tuple(
                to_host(part, codec) for part in (tokens[:pads], tokens[pads:]) if len(part)
            )

        length = pair[0].shape[2]
        sides = tuple(tuple(map(frames_of, t, padding)) for t in pair)
        return cls(length, range(length), sides, tuple(t.nbytes // len(t) for t in pair))


@dataclass(frozen=True)
class Blocks:
    all: tuple[Block, ...] = ()

    @functools.cached_property
    def tokens(self) -> int:
        return sum(len(block.held) for block in self.all)

    def frames(self, side: int) -> list[_native.Frame]:
        rows = zip(*(block.sides[side] for block in self.all), strict=True)
        return [frame for row in rows for frames in row for frame in frames]

    @functools.cached_property
    def fetches(self) -> list[tuple[list[_native.Frame], int]]:
        """For keys and for values: the frames, and their bytes once decoded."""
        return [
            (self.frames(side), sum(b.row_bytes[side] * len(b.sides[side]) for b in self.all))
            for side in (0, 1)
        ]

    def between(self, start: int, stop: int) -> "Blocks":
        if start <= 0 and stop >= self.tokens:
            return self
        kept = []
        for block in self.all:
            if held := block.held[max(start, 0) : max(stop, 0)]:
                kept.append(replace(block, held=held))
            start, stop = start - len(block.held), stop - len(block.held)
        return Blocks(tuple(kept))

    def with_rows(self, rows: Sequence[int]) -> "Blocks":
        return Blocks(
            tuple(
                replace(block, sides=tuple(tuple(side[i] for i in rows) for side in block.sides))
                for block in self.all
            )
        )

    def pieces(self, fetched: torch.Tensor, like: torch.Tensor) -> list[torch.Tensor]:
        """The held tokens among a fetch's bytes, as views of [rows, heads, tokens, head size]."""
        rows, heads, _, size = like.shape
        whole = fetched.view(like.dtype).view(rows, -1, heads, size).transpose(1, 2)
        return [whole[:, :, start:stop] for start, stop in self._runs]

    @functools.cached_property
    def _runs(self) -> list[list[int]]:
        runs: list[list[int]] = []
        first = 0
        for block in self.all:
            if not runs or runs[-1][1] != first + block.held.start:
                runs.append([first + block.held.start, 0])
            runs[-1][1] = first + block.held.stop
            first += block.length
        return runs


class Prefetcher:
    """Has one layer's coded keys, and one layer's values, on a device or on their way to it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._fetched: list[tuple[Blocks, Prefetch] | None] = [None, None]
        self._watch = FailureWatch()
        #: What will be wanted after the blocks that are being joined.
        self.upcoming: Blocks | None = None

    def prefetch(self, blocks: Blocks) -> None:
        if self._device.type == "cuda":
            for side in (0, 1):
                self._start(blocks, side)

    def join(self, blocks: Blocks, side: int, newest: torch.Tensor) -> torch.Tensor:
        """Returns the keys (side 0) or the values of `blocks`, followed by `newest`."""
        fetched = self._start(blocks, side).take()
        whole = torch.cat([*blocks.pieces(fetched, newest), newest], 2)
        del fetched
        self._fetched[side] = None
        # The next keys are queued while these values still cross, so the link never rests.
        if self.upcoming is not None and self._device.type == "cuda":
            self._start(self.upcoming, side)
        return whole

    def _start(self, blocks: Blocks, side: int) -> Prefetch:
        fetched = self._fetched[side]
        if fetched is None or fetched[0] is not blocks:
            fetched = self._fetched[side] = None
            prefetch = fetch_decoded(*blocks.fetches[side], self._device, self._watch)
            fetched = self._fetched[side] = blocks, prefetch
        return fetched[1]
