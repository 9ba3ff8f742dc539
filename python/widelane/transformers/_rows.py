"""Which columns of a padded batch hold each row's tokens."""

from dataclasses import dataclass
from typing import Any

import torch

from .._errors import wrong_type
from .._native import Error


@dataclass(frozen=True)
class Row:
    index: int
    #: The ranges of columns that hold the row's tokens, as (start, stop), out of `columns`.
    runs: list[tuple[int, int]]
    columns: int

    def count(self, held: int) -> int:
        """Counts the row's tokens in the last `held` columns, which a sliding layer keeps."""
        return sum(stop - start for start, stop in self._within(held))

    def take(self, tensor: torch.Tensor, axis: int = 2) -> torch.Tensor:
        """The row's tokens from a batch tensor. The result is a view if they are in one run."""
        own = tensor[self.index]
        runs = self._within(tensor.shape[axis]) or [(0, 0)]
        parts = [own.narrow(axis - 1, start, stop - start) for start, stop in runs]
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis - 1)

    def room_in(self, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
        """Memory on `device` for the row's keys or values. If it can be, it is their own place."""
        _, heads, held, size = tensor.shape
        if len(self._within(held)) == 1 and tensor.device == device:
            return self.take(tensor)
        return tensor.new_empty((heads, self.count(held), size), device=device)

    def put(self, tensor: torch.Tensor, tokens: torch.Tensor) -> None:
        """The inverse of `take`, for keys or values. It sets the row's padding to zero."""
        own, runs = tensor[self.index], self._within(tensor.shape[2])
        if len(runs) != 1 or tokens.data_ptr() != self.take(tensor).data_ptr():
            parts = tokens.split([stop - start for start, stop in runs], 1)
            for (start, stop), part in zip(runs, parts, strict=True):
                own[:, start:stop] = part
        edges = [0, *(edge for run in runs for edge in run), tensor.shape[2]]
        for start, stop in zip(edges[::2], edges[1::2], strict=True):
            if start < stop:
                own[:, start:stop].zero_()

    def _within(self, held: int) -> list[tuple[int, int]]:
        gone = self.columns - held
        return [(max(start - gone, 0), stop - gone) for start, stop in self.runs if stop > gone]


def by_token(name: str, value: Any, batch: int, tokens: int) -> torch.Tensor:
    """Checks a [batch, tokens] argument, and returns it as int64 on the CPU.

    One extra column is dropped, because `generate` returns a last token that the cache has not
    seen.
    """
    try:
        tensor = torch.as_tensor(value).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise wrong_type(name, "a [batch, tokens] tensor", value) from None
    if tensor.is_floating_point() and name != "attention_mask":
        raise Error(f"{name} must be integers, not {tensor.dtype}")
    if tensor.dim() == 1 or (name == "position_ids" and tensor.shape[:-1] == (1,)):
        tensor = tensor.expand(batch if name == "position_ids" else 1, -1)
    if tensor.shape not in ((batch, tokens), (batch, tokens + 1)):
        raise Error(
            f"{name} has the shape {list(tensor.shape)}, and the cache holds a batch of {batch} "
            f"with {tokens} tokens"
        )
    return tensor[:, :tokens].long()


def rows_of(mask: torch.Tensor | None, batch: int, tokens: int) -> list[Row]:
    if mask is None:
        return [Row(index, [(0, tokens)], tokens) for index in range(batch)]
    if ((mask != 0) & (mask != 1)).any():
        raise Error("attention_mask must hold only 0 and 1")
    edges = torch.nn.functional.pad(mask, (1, 1)).diff() != 0
    return [
        Row(index, [(start, stop) for start, stop in row.nonzero().view(-1, 2).tolist()], tokens)
        for index, row in enumerate(edges)
    ]
