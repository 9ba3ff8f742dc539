"""Finds vLLM objects that it does not pass to a connector, by searching the call stack."""

import inspect
from typing import Any


def caller_with(attribute: str) -> Any:
    """The `self` of the innermost calling method whose `self` has `attribute`, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        if hasattr(owner := frame.f_locals.get("self"), attribute):
            return owner
        frame = frame.f_back
    return None
