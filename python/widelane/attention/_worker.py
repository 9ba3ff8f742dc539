"""The calls that a worker answers, and a worker that keeps its KV in this process."""

import contextlib
import enum
import os
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _native, _torch
from .._arguments import CPU, parse_size


class Edit(enum.IntEnum):
    """A change to a worker's KV. A call lists edits as (edit, sequence, number)."""

    #: Copies the sequence to the sequence whose id is `number`.
    COPY = 0
    CROP = 1
    FORGET_BEFORE = 2
    RELEASE = 3
    #: Appends the next `number` of the call's tokens.
    APPEND = 4


@dataclass
class Call:
    """The edits are made in order, and then the queries are answered."""

    edits: list[tuple[int, int, int]] = field(default_factory=list)
    #: [keys and values, heads, the tokens of all appends, channels]
    tokens: torch.Tensor | None = None
    #: One reach for each row of the queries: the sequence to attend over, and the first token of it
    #: that the row may see.
    reaches: list[tuple[int, int]] = field(default_factory=list)
    #: [reaches, heads, queries per head, channels]
    queries: torch.Tensor | None = None
    scale: float = 1


#: The outputs, shaped like the queries, and their log-sum-exps.
Answer = tuple[torch.Tensor, torch.Tensor] | None


class LocalWorker:
    """Keeps KV pages in host or GPU memory. Its calls and answers are host tensors either way."""

    def __init__(self, codec: _native.Codec, capacity: int | str | None, device: int = CPU) -> None:
        self._device = torch.device(_native.device_name(device))
        self._stream = None if device == CPU else torch.cuda.Stream(device)
        if capacity is not None:
            room = parse_size("capacity", capacity)
        elif device == CPU:
            room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        else:
            room = torch.cuda.mem_get_info(device)[0] * 9 // 10
        handle = 0 if self._stream is None else self._stream.cuda_stream
        self._cache = _native.AttentionCache(codec, room, device, handle)

    @property
    def held_bytes(self) -> int:
        return self._cache.nbytes

    def answer(self, call: Call) -> Answer:
        try:
            with self._stream or contextlib.nullcontext():
                self._edit(call)
                return None if call.queries is None else self._attend(call, call.queries)
        except torch.OutOfMemoryError as cause:
            raise _native.Error(f"it is full: {self._device} is out of memory") from cause

    def close(self) -> None:
        del self._cache

    def _edit(self, call: Call) -> None:
        cache, taken = self._cache, 0
        tokens: Any = None if call.tokens is None else call.tokens.to(self._device)
        for edit, sequence, number in call.edits:
            if edit == Edit.APPEND:
                cache.append(
                    sequence, *map(_torch.view_in_place, tokens[:, :, taken : taken + number])
                )
                taken += number
            elif edit == Edit.RELEASE:
                cache.release(sequence)
            else:
                (cache.copy, cache.crop, cache.forget_before)[edit](sequence, number)

    def _attend(self, call: Call, queries: torch.Tensor) -> Answer:
        queries = queries.to(self._device)
        outputs = queries.new_empty(queries.shape)
        log_sum_exps = queries.new_empty(queries.shape[:-1], dtype=torch.float32)
        self._cache.attend(
            call.reaches,
            _torch.view_in_place(queries),
            call.scale,
            _torch.view_in_place(outputs),
            _torch.view_in_place(log_sum_exps),
        )
        return outputs.cpu(), log_sum_exps.cpu()
