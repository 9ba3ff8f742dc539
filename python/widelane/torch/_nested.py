"""Tensors inside tuples, lists, dicts and dataclasses."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import torch


def parts_of(value: Any) -> dict[Any, Any] | None:
    """A container's items by index, key or field name, or None if `value` is not a container."""
    if value is None or isinstance(value, torch.Tensor):
        return None
    if isinstance(value, (tuple, list)):
        return dict(enumerate(value))
    if isinstance(value, (dict, Mapping)):
        return dict(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return None


def with_parts(container: Any, parts: dict[Any, Any]) -> Any:
    if type(container) is dict:
        return parts
    if isinstance(container, (tuple, list)):
        return getattr(type(container), "_make", type(container))(parts.values())
    if isinstance(container, Mapping) and not isinstance(container, MutableMapping):
        return parts
    twin = copy.copy(container)
    for key, part in parts.items():
        if isinstance(twin, MutableMapping):
            twin[key] = part
        else:
            object.__setattr__(twin, key, part)  # It may be frozen.
    return twin


def map_leaves(change: Callable[[str, Any], Any], value: Any, path: str = "") -> Any:
    """Applies `change` to every leaf.

    A container whose leaves are unchanged is not copied, because the callee may write into it.
    """
    parts = parts_of(value)
    if parts is None:
        return change(path, value)
    changed = {key: map_leaves(change, part, f"{path}.{key}") for key, part in parts.items()}
    is_same = all(changed[key] is part for key, part in parts.items())
    return value if is_same else with_parts(value, changed)


def leaves_of(value: Any) -> list[Any]:
    parts = parts_of(value)
    return [value] if parts is None else [x for part in parts.values() for x in leaves_of(part)]


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in leaves_of(value) if isinstance(leaf, torch.Tensor)]


def containers_in(value: Any) -> list[Any]:
    parts = parts_of(value)
    return [] if parts is None else [value, *(x for p in parts.values() for x in containers_in(p))]


def has_parts(container: Any, parts: dict[Any, Any]) -> bool:
    """Whether the container holds exactly these objects, in this order."""
    own = parts_of(container) or {}
    return list(own) == list(parts) and all(own[key] is part for key, part in parts.items())


def refill(container: Any, parts: dict[Any, Any]) -> None:
    """Like `with_parts`, but in place."""
    if isinstance(container, list):
        container[:] = parts.values()
    elif isinstance(container, MutableMapping):
        for key in container.keys() - parts.keys():
            del container[key]
        for key, part in parts.items():
            container[key] = part
    else:
        for key, part in parts.items():
            setattr(container, key, part)
