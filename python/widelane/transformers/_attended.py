"""A cache layer whose older tokens are on workers, and attention over both parts."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from .._native import Error
from ..attention._crew import Crew, Lease
from ..attention._worker import Answer, Edit

_MOST_SCORES = 1 << 26
Waiter = Callable[[Callable[[], Answer]], Answer]


def _awaited(waiting: Callable[[], Answer], wait: Waiter | None) -> Any:
    return waiting() if wait is None else wait(waiting)


class AttendedLayer(DynamicLayer):
    """Its first `sent` columns are on workers, less any padding, and the rest are in `tail`."""

    def __init__(self, crew: Crew, index: int, window: int | None, local: int) -> None:
        self.crew, self._index, self._local = crew, index, local
        self.is_sliding, self.sliding_window = window is not None, window
        #: Told of each update, since attention is not given the cache.
        self.on_update: Callable[[AttendedLayer], None] = lambda _: None
        self.record_past = False
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self.sent = 0
        self.leases: list[Lease] = []
        #: [keys and values, rows, heads, tokens, channels]
        self.tail = torch.empty(2, 0, 0, 0, 0)
        #: [rows, sent] on the host, once there has been padding.
        self._is_real: torch.Tensor | None = None

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        new = torch.stack([key_states, value_states])
        self.tail = torch.cat([self.tail, new], 3) if self.tail.shape[3] else new
        if not self.is_initialized:
            self.leases = [self.crew.lease(self._index) for _ in key_states]
        self.is_initialized = True
        self.on_update(self)
        return key_states, value_states

    def attend(
        self, queries: torch.Tensor, mask: torch.Tensor | None, scale: float, wait: Waiter | None
    ) -> torch.Tensor:
        """`queries` are [rows, heads, tokens, channels], and `mask` [rows, columns] on the CPU.

        `wait` may do other work until the workers have answered.
        """
        rows, _, count, channels = queries.shape
        heads, kept = self.tail.shape[2], max(self._local, count)
        grouped = queries.unflatten(1, (heads, -1))
        if count == 1 and self._local == 0:
            return self._ask_alone(grouped, mask, scale, wait).view(queries.shape)
        # Only tokens that every query may see can be on the workers.
        leaving = self._take_older_than(kept, mask)
        waiting = None
        if self.sent:
            firsts = self._firsts(count)
            asked = (
                grouped.permute(0, 3, 1, 2, 4)
                if len(firsts[0]) > 1
                else grouped.flatten(2, 3)[:, None]
            )
            waiting = self.crew.start(self.leases, *leaving, asked, firsts, scale)
        if waiting is None:
            outputs = self._attend_alone(queries, mask, scale)
        else:
            near, near_sums = self._attend_to_tail(grouped, mask, scale)
            answer = _awaited(waiting, wait)
            far, far_sums = (t.to(queries.device) for t in answer)
            if len(firsts[0]) > 1:
                far, far_sums = far.movedim(1, 3), far_sums.movedim(1, 3)
            share = (far_sums.reshape(near_sums.shape) - near_sums).sigmoid()[..., None]
            outputs = near.lerp(far.reshape(near.shape).float(), share).to(queries.dtype)
            self._forget_before([row[0] for row in firsts])
        if count > max(self._local, 1):
            leaving = self._take_older_than(self._local, mask)
            _awaited(self.crew.start(self.leases, *leaving, None, [], scale), wait)
            self.tail = self.tail.clone()
        return outputs.view(rows, -1, count, channels)

    def get_seq_length(self) -> int:
        return self.sent + self.tail.shape[3]

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def activate_past_recording(self) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """As transformers has it, a positive number is the length to keep."""
        length, count = self.get_seq_length(), int(tokens_to_remove)
        kept = min(count, length) if count > 0 else max(length + count, 0)
        self.tail = self.tail[:, :, :, : max(kept - self.sent, 0)]
        if kept < self.sent:
            for lease, (tokens,) in zip(self.leases, self._real_before([kept]), strict=True):
                lease.edit(Edit.CROP, tokens)
            self.sent = kept
            self._is_real = None if self._is_real is None else self._is_real[:, :kept]

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self.leases)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        if self.is_initialized:
            rows = torch.arange(len(self.leases), device="cpu")[
                torch.as_tensor(indices).cpu()
            ].tolist()
            part = self.rows(rows)
            part.leases = [
                x.copy() if x in part.leases[:i] else x for i, x in enumerate(part.leases)
            ]
            self.join([part])

    def rows(self, rows: list[int]) -> "AttendedLayer":
        """They are still this layer's, until `join`."""
        part = copy.copy(self)
        part.leases, part.tail = [self.leases[row] for row in rows], self.tail[:, rows]
        part._is_real = None if self._is_real is None else self._is_real[rows]
        return part

    def join(self, parts: list["AttendedLayer"]) -> None:
        self.sent, self.tail = parts[0].sent, torch.cat([part.tail for part in parts], 1)
        self.leases = [lease for part in parts for lease in part.leases]
        is_padded = any(part._is_real is not None for part in parts)
        self._is_real = torch.cat([part._real_columns() for part in parts]) if is_padded else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "AttendedLayer":
        twin = copy.copy(self)
        twin.leases = [lease.copy() for lease in self.leases]
        return twin

    def _real_columns(self) -> torch.Tensor:
        if self._is_real is not None:
            return self._is_real
        return torch.ones(len(self.leases), self.sent, dtype=torch.bool, device="cpu")

    def _take_older_than(
        self, kept: int, mask: torch.Tensor | None
    ) -> tuple[torch.Tensor | None, torch.Tensor | None]:
        count = self.tail.shape[3] - kept
        if count <= 0:
            return None, None
        leaving, self.tail = self.tail.split([count, kept], 3)
        is_real = None if mask is None else mask[:, self.sent : self.sent + count]
        if is_real is not None or self._is_real is not None:
            more = (
                torch.ones(len(self.leases), count, dtype=torch.bool, device="cpu")
                if is_real is None
                else is_real
            )
            self._is_real = torch.cat([self._real_columns(), more], 1)
        self.sent += count
        return leaving, is_real

    def _real_before(self, columns: list[int]) -> list[list[int]]:
        if self._is_real is None or not any(columns):
            return [columns] * len(self.leases)
        counts: list[list[int]] = torch.nn.functional.pad(self._is_real.cumsum(1), (1, 0))[
            :, columns
        ].tolist()
        return counts

    def _firsts(self, count: int) -> list[list[int]]:
        """For each row: where its queries' windows start on the workers, or one start for all."""
        end, window = self.get_seq_length(), self.sliding_window
        if window is None or end <= window:
            return self._real_before([0])
        return self._real_before(
            [min(max(i + 1 - window, 0), self.sent) for i in range(end - count, end)]
        )

    def _forget_before(self, firsts: list[int]) -> None:
        # A page has 512 tokens, so now and then is enough.
        if self.is_sliding and not self.record_past and self.get_seq_length() % 64 == 0:
            for lease, first in zip(self.leases, firsts, strict=True):
                lease.edit(Edit.FORGET_BEFORE, first)

    def _visible(self, first: int, count: int, mask: torch.Tensor | None) -> torch.Tensor | None:
        """[rows, 1, queries, tail], for so many queries from the tail's column `first`."""
        length, window, device = self.tail.shape[3], self.sliding_window, self.tail.device
        if first == length - 1 and mask is None and length <= (window or length):
            return None
        ages = torch.arange(first, first + count, device=device)[:, None] - torch.arange(
            length, device=device
        )
        visible = ((ages >= 0) & (ages < (window or length)))[None, None]
        # Padding sees itself, as it must see something.
        return (
            visible
            if mask is None
            else visible & (mask[:, None, None, self.sent :].to(device) | (ages == 0))
        )

    def _ask_alone(
        self, grouped: torch.Tensor, mask: torch.Tensor | None, scale: float, wait: Waiter | None
    ) -> torch.Tensor:
        """One new token goes to the workers too, which leaves nothing to merge."""
        leaving = self._take_older_than(0, mask)
        firsts, asked = self._firsts(1), grouped.permute(0, 3, 1, 2, 4)
        waiting = self.crew.start(self.leases, *leaving, asked, firsts, scale, wait is None)
        outputs: torch.Tensor = _awaited(waiting, wait)[0]
        self._forget_before([row[0] for row in firsts])
        return outputs.to(grouped.device, non_blocking=True)

    def _attend_alone(
        self, queries: torch.Tensor, mask: torch.Tensor | None, scale: float
    ) -> torch.Tensor:
        count, length = queries.shape[2], self.tail.shape[3]
        is_plain = count == length and mask is None and length <= (self.sliding_window or length)
        visible = None if is_plain else self._visible(length - count, count, mask)
        return torch.nn.functional.scaled_dot_product_attention(
            queries,
            self.tail[0],
            self.tail[1],
            visible,
            is_causal=is_plain,
            scale=scale,
            enable_gqa=True,
        )

    def _attend_to_tail(
        self, grouped: torch.Tensor, mask: torch.Tensor | None, scale: float
    ) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = self.tail.float()
        first, outputs, sums = self.tail.shape[3] - grouped.shape[3], [], []
        for queries in grouped.split(
            max(_MOST_SCORES // (grouped.shape[:3].numel() * keys.shape[2]), 1), 3
        ):
            scores = ((queries.float() * scale).flatten(2, 3) @ keys.mT).unflatten(
                2, queries.shape[2:4]
            )
            if (visible := self._visible(first, queries.shape[3], mask)) is not None:
                scores.masked_fill_(~visible[:, :, None], -torch.inf)
            sums.append(scores.logsumexp(-1))
            outputs.append((scores.softmax(-1).flatten(2, 3) @ values).view(queries.shape))
            first += queries.shape[3]
        return torch.cat(outputs, 3), torch.cat(sums, 3)

    @property
    def keys(self) -> Any:  # type: ignore[override]
        raise Error("this cache's keys and values are on its workers, and cannot be read back")

    values = keys
