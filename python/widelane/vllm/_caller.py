"""Finds those of vLLM's objects that it does not hand to a connector."""

import inspect
from typing import Any


def caller_with(attribute: str) -> Any:
    """The nearest object that has `attribute` among those whose methods are calling, or None."""
    frame = inspect.currentframe()
    while frame is not None:
        if hasattr(owner := frame.f_locals.get("self"), attribute):
            return owner
        frame = frame.f_back
    return None
