"""A cache layer whose older tokens are on workers, and attention over both parts."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from transformers.cache_utils import DynamicLayer

from .._native import Error
from ..attention._pool import Lease, WorkerPool
from ..attention._worker import Answer, Edit

_MOST_SCORES = 1 << 26
Waiter = Callable[[Callable[[], Answer]], Answer]


def _awaited(waiting: Callable[[], Answer], wait: Waiter | None) -> Any:
    return waiting() if wait is None else wait(waiting)


class _WithoutGradient(torch.autograd.Function):
    """Makes a backward pass through the workers' outputs raise, instead of dropping gradients."""

    @staticmethod
    def forward(_: Any, outputs: torch.Tensor, *sources: torch.Tensor) -> torch.Tensor:
        return outputs.clone()

    @staticmethod
    def backward(_: Any, *gradients: torch.Tensor) -> None:
        raise Error("gradients do not pass through workers: detach, or pass use_cache=False")


class AttendedLayer(DynamicLayer):
    """A cache layer whose first `sent` columns are on workers, and whose rest are in `tail`.

    A column is one token position of the padded batch. Padding is not sent to the workers.
    """

    def __init__(self, pool: WorkerPool, index: int, window: int | None, local: int) -> None:
        self.pool, self._index, self._local = pool, index, local
        self.is_sliding, self.sliding_window = window is not None, window
        #: How many tokens a query sees, itself included, as the model's mask has it.
        self.window = window
        #: Called before each update. That is how the attention function, which is not given the
        #: cache, learns its layer.
        self.on_update: Callable[[AttendedLayer, torch.Tensor, torch.Tensor], None] | None = None
        self.record_past = False
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self.sent = 0
        #: transformers' own sliding layer would have dropped the columns before this one.
        self._oldest = 0
        #: The workers may have freed the columns before this one.
        self._forgotten = 0
        self.leases: list[Lease] = []
        #: [keys and values, rows, heads, tokens, channels]
        self.tail = torch.empty(2, 0, 0, 0, 0)
        #: Which sent columns are not padding, as [rows, sent] on the host. None until there is
        #: padding.
        self._is_real: torch.Tensor | None = None

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if key_states.dim() != 4 or key_states.shape != value_states.shape:
            raise Error(
                "workers take keys and values of one shape, [batch, heads, tokens, channels], not "
                f"{list(key_states.shape)} and {list(value_states.shape)}"
            )
        if self.on_update is not None:
            self.on_update(self, key_states, value_states)
        if self.is_initialized and len(key_states) != len(self.leases):
            raise Error(f"the cache has {len(self.leases)} rows, and the batch {len(key_states)}")
        self._oldest = self._oldest_after(self.get_seq_length())
        new = torch.stack([key_states, value_states])
        self.tail = torch.cat([self.tail, new], 3) if self.tail.shape[3] else new
        if not self.is_initialized:
            self.leases = [self.pool.lease(self._index) for _ in key_states]
        self.is_initialized = True
        return key_states, value_states

    def attend(
        self, queries: torch.Tensor, mask: torch.Tensor | None, scale: float, wait: Waiter | None
    ) -> torch.Tensor:
        """Attends over the workers' tokens and the tail, and merges the two by their log-sum-exps.

        `queries` is [rows, heads, tokens, channels], and `mask` is [rows, columns] on the CPU.
        `wait` may do other work until the workers have answered.
        """
        rows, _, count, channels = queries.shape
        heads, kept = self.tail.shape[2], max(self._local, count)
        grouped = queries.unflatten(1, (heads, -1))
        if count == 1 and self._local == 0:
            outputs = self._ask_alone(grouped, mask, scale, wait).view(queries.shape)
            return self._without_gradient(outputs, queries)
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
            waiting = self.pool.start(self.leases, *leaving, asked, firsts, scale)
        if waiting is None:
            outputs = self._attend_alone(queries, mask, scale)
        else:
            with torch.autocast(queries.device.type, enabled=False):
                near, near_sums = self._attend_to_tail(grouped, mask, scale)
            answer = _awaited(waiting, wait)
            far, far_sums = (t.to(queries.device) for t in answer)
            if len(firsts[0]) > 1:
                far, far_sums = far.movedim(1, 3), far_sums.movedim(1, 3)
            share = (far_sums.reshape(near_sums.shape) - near_sums).sigmoid()[..., None]
            outputs = near.lerp(far.reshape(near.shape).float(), share).to(queries.dtype)
            outputs = self._without_gradient(outputs, queries)
            self._forget_old_pages()
        if count > max(self._local, 1):
            leaving = self._take_older_than(self._local, mask)
            _awaited(self.pool.start(self.leases, *leaving, None, [], scale), wait)
            self.tail = self.tail.clone()
        return outputs.view(rows, -1, count, channels)

    def has_padding(self, mask: torch.Tensor | None) -> bool:
        """Whether `mask` hides exactly the sent columns that were dropped as padding."""
        if mask is None:
            return self._is_real is None or bool(self._is_real.all())
        return torch.equal(mask[:, : self.sent].expand(len(self.leases), -1), self._real_columns())

    def get_seq_length(self) -> int:
        return self.sent + self.tail.shape[3]

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """As in transformers, a positive argument is the length to keep."""
        length, count = self.get_seq_length(), int(tokens_to_remove)
        kept = min(count, length) if count > 0 else max(length + count, 0)
        if kept and self._forgotten > self._oldest_after(kept):
            raise Error(
                "a sliding layer cannot be cropped unless activate_past_recording() came first"
            )
        self.tail = self.tail[:, :, :, : max(kept - self.sent, 0)]
        if kept < self.sent:
            for lease, (tokens,) in zip(self.leases, self._real_before([kept]), strict=True):
                lease.edit(Edit.CROP, tokens)
            self.sent, self._forgotten = kept, min(self._forgotten, kept)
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
        """A layer of only these rows, which shares their leases with this one until `join`."""
        part = copy.copy(self)
        part.leases, part.tail = [self.leases[row] for row in rows], self.tail[:, rows]
        part._is_real = None if self._is_real is None else self._is_real[rows]
        return part

    def join(self, parts: list["AttendedLayer"]) -> None:
        self.sent, self.tail = parts[0].sent, torch.cat([part.tail for part in parts], 1)
        self._forgotten = max(part._forgotten for part in parts)
        self.leases = [lease for part in parts for lease in part.leases]
        is_padded = any(part._is_real is not None for part in parts)
        self._is_real = torch.cat([part._real_columns() for part in parts]) if is_padded else None

    def __deepcopy__(self, memo: dict[int, Any]) -> "AttendedLayer":
        twin = copy.copy(self)
        twin.leases = [lease.copy() for lease in self.leases]
        return twin

    def _without_gradient(self, outputs: torch.Tensor, queries: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            mark: Callable[..., torch.Tensor] = _WithoutGradient.apply
            return mark(outputs, queries, self.tail)
        return outputs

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
        """For each row, the first token on the workers that each of the last `count` queries sees.

        If no window separates the queries, there is one number for all of them.
        """
        end, window = self.get_seq_length(), self.window
        if window is None or end <= window:
            return self._real_before([min(self._oldest, self.sent)])
        starts = (max(column + 1 - window, self._oldest) for column in range(end - count, end))
        return self._real_before([min(start, self.sent) for start in starts])

    def _oldest_after(self, length: int) -> int:
        if self.sliding_window is None:
            return 0
        return max(length + 1 - self.sliding_window, 0)

    def _forget_old_pages(self) -> None:
        # The workers free whole pages of 512 tokens, so telling them every 64 tokens is enough.
        if self._oldest and not self.record_past and self.get_seq_length() % 64 == 0:
            self._forgotten = min(self._oldest, self.sent)
            firsts = self._real_before([self._forgotten])
            for lease, (first,) in zip(self.leases, firsts, strict=True):
                lease.edit(Edit.FORGET_BEFORE, first)

    def _is_within_window(self) -> bool:
        """Whether the sliding window, if there is one, covers the whole tail."""
        length = self.tail.shape[3]
        return length <= (self.window or length) and self._oldest <= self.sent

    def _visible(self, first: int, count: int, mask: torch.Tensor | None) -> torch.Tensor | None:
        """The attention mask of `count` queries, starting at the tail's column `first`.

        It is [rows, 1, queries, tail], or None if nothing is hidden.
        """
        length, window, device = self.tail.shape[3], self.window, self.tail.device
        if first == length - 1 and mask is None and self._is_within_window():
            return None
        columns = torch.arange(length, device=device)
        ages = torch.arange(first, first + count, device=device)[:, None] - columns
        is_kept = columns >= self._oldest - self.sent
        visible = ((ages >= 0) & (ages < (window or length)) & is_kept)[None, None]
        if mask is None:
            return visible
        return visible & mask[:, None, None, self.sent :].to(device)

    def _ask_alone(
        self, grouped: torch.Tensor, mask: torch.Tensor | None, scale: float, wait: Waiter | None
    ) -> torch.Tensor:
        """Sends a single new token to the workers with its query, so there is no tail to merge."""
        leaving = self._take_older_than(0, mask)
        firsts, asked = self._firsts(1), grouped.permute(0, 3, 1, 2, 4)
        waiting = self.pool.start(self.leases, *leaving, asked, firsts, scale, wait is None)
        outputs: torch.Tensor = _awaited(waiting, wait)[0]
        self._forget_old_pages()
        return outputs.to(grouped.device, non_blocking=True)

    def _attend_alone(
        self, queries: torch.Tensor, mask: torch.Tensor | None, scale: float
    ) -> torch.Tensor:
        count, length = queries.shape[2], self.tail.shape[3]
        is_plain = count == length and mask is None and self._is_within_window()
        visible = None if is_plain else self._visible(length - count, count, mask)
        if visible is not None and mask is not None:
            # A query in leading padding sees no key, and some kernels then give NaN. Let it see
            # all.
            visible = visible | ~visible.any(-1, keepdim=True)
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
                # Mask with a finite score, so that a padding query that sees no key does not give
                # NaN.
                scores.masked_fill_(~visible[:, :, None], torch.finfo(scores.dtype).min)
            sums.append(scores.logsumexp(-1))
            outputs.append((scores.softmax(-1).flatten(2, 3) @ values).view(queries.shape))
            first += queries.shape[3]
        return torch.cat(outputs, 3), torch.cat(sums, 3)

    @property
    def keys(self) -> Any:  # type: ignore[override]
        raise Error("this cache's keys and values are on its workers, and cannot be read back")

    values = keys
