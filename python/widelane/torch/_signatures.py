"""Groups a model's calls by signature, so that each signature is examined only once."""

import enum
from collections.abc import Hashable, Iterable
from typing import Any, TypeVar

import torch

from ._nested import parts_of

_Finding = TypeVar("_Finding")
_MOST_SIGNATURES, _LARGEST_CHOICE = 64, 8


def signature_of(value: Any) -> Hashable:
    """Summarises what may affect a model's control flow, ignoring tensors' lengths and values."""
    parts = parts_of(value)
    if parts is not None:
        return tuple((key, signature_of(part)) for key, part in parts.items())
    if isinstance(value, torch.Tensor):
        return value.dtype, value.dim()
    if isinstance(value, int):
        # A small number may choose a mode or an axis, while a large one counts something.
        return max(-_LARGEST_CHOICE, min(value, _LARGEST_CHOICE))
    if isinstance(value, float):
        return value == 0
    if isinstance(value, (str, enum.Enum)):
        return value
    kind: type = type(value)
    return kind


def settings_of(modules: Iterable[torch.nn.Module]) -> Hashable:
    """The signature of modules' flags and numeric attributes, such as `training`."""
    return tuple(
        signature_of(value)
        for module in modules
        for value in vars(module).values()
        if value is None or isinstance(value, (int, float, str, enum.Enum))
    )


class Signatures(dict[Hashable, _Finding]):
    """A cache of findings by call signature. When it is full, the oldest entry is evicted."""

    def __setitem__(self, signature: Hashable, finding: _Finding) -> None:
        if signature not in self and len(self) >= _MOST_SIGNATURES:
            self.pop(next(iter(self)), None)
        super().__setitem__(signature, finding)
