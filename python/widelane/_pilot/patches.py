"""Monkey-patches a running program, without importing modules that it would not import itself."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any


def around(owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replaces `owner.name` by `wrapper`, which gets the original function, then its arguments."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    setattr(owner, name, replacement)


def when_imported(name: str, action: Callable[[Any], object]) -> None:
    sys.meta_path.insert(0, _ImportHook(name, action))


class _ImportHook:
    def __init__(self, name: str, action: Callable[[Any], object]) -> None:
        self._name, self._action, self._is_searching = name, action, False

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            around(spec.loader, "exec_module", self._execute)
        return spec

    def _execute(self, original: Callable[[Any], None], module: Any) -> None:
        original(module)
        if module.__name__ == self._name:
            self._action(module)
