"""What a worker is asked, and one that answers from this process's memory."""

import enum
import os
from dataclasses import dataclass, field
from typing import Any

import torch

from .. import _native, _torch
from .._arguments import CPU, parse_size


class Edit(enum.IntEnum):
    """Each has a sequence and a number."""

    #: To the sequence of that number.
    COPY = 0
    CROP = 1
    FORGET_BEFORE = 2
    RELEASE = 3
    #: So many of the call's tokens.
    APPEND = 4


@dataclass
class Call:
    """The edits are made in order, and then the queries are answered."""

    edits: list[tuple[int, int, int]] = field(default_factory=list)
    #: [keys and values, heads, the tokens of all appends, channels]
    tokens: torch.Tensor | None = None
    #: For each row of the queries: a sequence, and its first token that counts.
    reaches: list[tuple[int, int]] = field(default_factory=list)
    #: [reaches, heads, queries a head, channels]
    queries: torch.Tensor | None = None
    scale: float = 1


#: Outputs like the queries, and their log-sum-exps.
Answer = tuple[torch.Tensor, torch.Tensor] | None


class HostWorker:
    def __init__(self, codec: _native.Codec, capacity: int | str | None) -> None:
        half = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
        self._cache = _native.AttentionCache(
            codec, half if capacity is None else parse_size("capacity", capacity)
        )

    @property
    def held_bytes(self) -> int:
        return self._cache.nbytes

    def answer(self, call: Call) -> Answer:
        cache, taken = self._cache, 0
        for edit, sequence, number in call.edits:
            if edit == Edit.APPEND:
                tokens: Any = call.tokens
                cache.append(sequence, *map(_view, tokens[:, :, taken : taken + number]))
                taken += number
            elif edit == Edit.RELEASE:
                cache.release(sequence)
            else:
                (cache.copy, cache.crop, cache.forget_before)[edit](sequence, number)
        if call.queries is None:
            return None
        outputs = torch.empty(call.queries.shape, dtype=call.queries.dtype, device="cpu")
        log_sum_exps = outputs.new_empty(outputs.shape[:-1], dtype=torch.float32)
        cache.attend(
            call.reaches, _view(call.queries), call.scale, _view(outputs), _view(log_sum_exps)
        )
        return outputs, log_sum_exps

    def close(self) -> None:
        del self._cache


def _view(tensor: torch.Tensor) -> _native.View:
    return _torch.view(tensor, CPU, 0, False)
