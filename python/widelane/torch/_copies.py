"""Copies of a module's arguments, whose changes are passed back to the caller's originals."""

from collections.abc import Callable
from typing import Any

import torch

from .._native import Error
from .._torch import copy_by_torch, is_plain
from ._nested import has_parts, parts_of, refill, with_parts
from ._operators import storage_of, unobserved
from ._values import have_same_bits


class _Copy:
    """A copy that a module receives in place of a tensor, with the state to detect writes to it."""

    def __init__(self, path: str, original: torch.Tensor, copy: torch.Tensor) -> None:
        self.path, self.original = path, original
        self._before = copy.detach()
        self._original_before = original.detach().clone() if original.is_cpu else None
        # Clone outside inference mode, because an inference tensor has no version counter.
        is_tracked = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_tracked):
            self.tensor = copy.clone()
        self._version, self._history = self.tensor._version, self.tensor.grad_fn
        self._original_version = _version_of(original)
        self._is_flagged = _may_flag(self.tensor)
        if self._is_flagged:
            # This marks the memory as copy-on-write, and torch clears the mark when anything asks
            # for a pointer to write through. The clone is dropped, so nothing is ever copied.
            with unobserved():
                torch._lazy_clone(self.tensor.detach())

    def is_written(self) -> bool:
        """Whether the module wrote to the copy.

        The version counter is not enough: it misses writes through `.data`, numpy or a custom
        kernel.
        """
        is_untouched = self._is_flagged and torch._C._is_cow_tensor(self.tensor)  # type: ignore[attr-defined]
        if is_untouched:
            self.tensor.data_ptr()  # This clears the mark, under which `record_stream` is ignored.
        if self.tensor._version != self._version:
            return True
        if is_untouched or not is_plain(self.tensor):
            return False
        return not have_same_bits(self.tensor, self._before)

    def is_outdated(self) -> bool:
        """Whether the original has changed. On a GPU, it is compared only if its version has."""
        if not is_plain(self.original):
            return False
        if self._original_before is not None:
            return not have_same_bits(self.original, self._original_before)
        if _version_of(self.original) == self._original_version:
            return False
        return not have_same_bits(self.original, copy_by_torch(self._before, self.original.device))

    def write_back(self, values: torch.Tensor) -> None:
        """Writes `values` to the original. Autograd sees that only if it saw the module write."""
        if values.shape != self.original.shape and not self.original.requires_grad:
            self.original.data = values
        elif self.tensor._version == self._version:
            self.original.data.copy_(values.detach())
        else:
            with torch.set_grad_enabled(self.tensor.grad_fn is not self._history):
                self.original.copy_(values)


def _may_flag(tensor: torch.Tensor) -> bool:
    """Whether to use the copy-on-write mark, which spares a GPU the wait for a comparison."""
    return tensor.is_cuda and is_plain(tensor) and tensor.numel() > 0


def _version_of(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Copies:
    """The arguments of one call of a module."""

    def __init__(
        self, place: str, carry: Callable[[str, torch.Tensor], torch.Tensor], is_watched: bool
    ) -> None:
        """`carry(path, tensor)` returns the tensor at that path of the arguments, or a copy.

        Writes to the copies are detected and passed back only if `is_watched`.
        """
        self._place, self._carry, self._is_watched = place, carry, is_watched
        self._tensors: list[_Copy] = []
        #: Each container that had to be copied, its copy, and the parts that the copy was given.
        self._containers: list[tuple[Any, Any, dict[Any, Any]]] = []
        #: Maps each original's id to (original, copy). Holding the original stops its id being
        #: reused.
        self._given: dict[int, tuple[Any, Any]] = {}

    def of(self, value: Any, path: str) -> Any:
        """Returns the module's copy of `value`. An object that is passed twice is copied once."""
        if id(value) in self._given:
            return self._given[id(value)][1]
        copy = value
        if isinstance(value, torch.Tensor):
            copy = self._carry(path, value)
            if copy is not value and self._is_watched:
                self._tensors.append(_Copy(path, value, copy))
                copy = self._tensors[-1].tensor
        elif (parts := parts_of(value)) is not None:
            copies = {key: self.of(part, f"{path}.{key}") for key, part in parts.items()}
            if any(copies[key] is not part for key, part in parts.items()):
                copy = with_parts(value, dict(copies))
                self._containers.append((value, copy, copies))
        self._given[id(value)] = value, copy
        return copy

    def pass_back(self, carry: Callable[[torch.Tensor, torch.device], torch.Tensor]) -> None:
        """Applies the module's changes of the copies to the originals."""
        written = [copy for copy in self._tensors if copy.is_written()]
        for copy in self._tensors:
            if copy.is_outdated():
                raise Error(
                    f"{self._place} was given a copy of its argument {copy.path}, and the original "
                    "was changed in place during the call: change it through the argument instead"
                )
        for copy in written:
            self._write_back(copy, carry(copy.tensor, copy.original.device))
        originals = {id(copy): original for original, copy in self._given.values()}
        for original, copy, given in self._containers:
            if not has_parts(copy, given):
                parts = parts_of(copy) or {}
                refill(original, {key: originals.get(id(x), x) for key, x in parts.items()})

    def _write_back(self, copy: _Copy, values: torch.Tensor) -> None:
        storage = storage_of(copy.original)
        neighbours = [
            (other, other.original.detach().clone())
            for other in self._tensors
            if other is not copy and is_plain(other.original)
            if storage_of(other.original) is storage
        ]
        copy.write_back(values)
        for other, before in neighbours:
            if not have_same_bits(other.original, before):
                raise Error(
                    f"{self._place} changed its argument {copy.path} in place, which overlaps its "
                    f"argument {other.path}; their copies do not, so pass only one of them"
                )
