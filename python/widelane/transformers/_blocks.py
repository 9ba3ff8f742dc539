"""The coded tokens of one layer, and the buffers through which they come back."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from .. import _native
from .._fetch import lane_of, restore, to_host
from .._native import Codec, Fetch

#: A row's tokens, in frames of [tokens, heads * head size].
Frames = tuple[_native.Frame, ...]


@dataclass(frozen=True)
class Block:
    """Tokens that were coded together. None is coded again, so a cut only narrows `held`."""

    length: int
    held: range
    #: For keys and for values: each row's frames. Beams share them.
    sides: tuple[tuple[Frames, ...], ...]

    @classmethod
    def of(cls, pair: Sequence[torch.Tensor], padding: Sequence[int], codec: Codec) -> "Block":
        """Padding gets a frame of its own, so that it has no say in how a row is coded."""

        def frames_of(row: torch.Tensor, pads: int) -> Frames:
            tokens = row.detach().transpose(0, 1).flatten(1)
            return tuple(
                to_host(part, codec) for part in (tokens[:pads], tokens[pads:]) if len(part)
            )

        length = pair[0].shape[2]
        return cls(length, range(length), tuple(tuple(map(frames_of, t, padding)) for t in pair))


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
    def fetches(self) -> list[Fetch]:
        return [Fetch(self.frames(side)) for side in (0, 1)]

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


class _Slot:
    """For keys or for values. While one slot's frames are decoded, the other's cross the link."""

    def __init__(self, device: torch.device) -> None:
        self.lane = lane_of(device)
        self.staging = self.out = torch.empty(0, dtype=torch.uint8, device=device)
        self.done: torch.Event | None = None

    def start(self, fetch: Fetch) -> None:
        if fetch.staging_bytes > len(self.staging) or fetch.tensor_bytes > len(self.out):
            self.wait()
            sizes = (
                max(fetch.staging_bytes * 33 // 32, len(self.staging)),
                max(fetch.tensor_bytes, len(self.out)),
            )
            self.staging = self.out = self.out.new_empty(0)
            self.staging, self.out = (self.out.new_empty(size) for size in sizes)
            for buffer in (self.staging, self.out):
                buffer.record_stream(self.lane.decoder)
            self.done = None
        self.done = self.lane.start(fetch, self.staging, self.out, self.done)

    def wait(self) -> None:
        if self.done is not None:
            torch.cuda.current_stream(self.lane.device).wait_event(self.done)


class Dock:
    """Has one layer's coded tokens on a device at a time."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._slots = [_Slot(device), _Slot(device)] if device.type == "cuda" else []
        self._holds: Blocks | None = None

    def prefetch(self, blocks: Blocks) -> None:
        if blocks is self._holds:
            return
        self._holds = None
        for slot, fetch in zip(self._slots, blocks.fetches, strict=False):
            slot.start(fetch)
        self._holds = blocks

    def join(self, blocks: Blocks, side: int, newest: torch.Tensor) -> torch.Tensor:
        """Returns the keys (side 0) or the values of `blocks`, followed by `newest`."""
        fetch = blocks.fetches[side]
        if self._slots:
            self.prefetch(blocks)
            self._slots[side].wait()
            fetched = self._slots[side].out[: fetch.tensor_bytes]
        else:
            fetched = restore(fetch, self._device)
        return torch.cat([*blocks.pieces(fetched, newest), newest], 2)
