"""Widelane in vLLM: the store as a KV connector, and collectives. docs/vllm.md has both."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._collectives.worker import WidelaneWorker
    from ._connector import WidelaneConnector

__all__ = ["WidelaneConnector", "WidelaneWorker"]

_HOMES = {"WidelaneConnector": "._connector", "WidelaneWorker": "._collectives.worker"}


def __getattr__(name: str) -> Any:
    # vLLM loads the plug-in while it chooses its platform, which these modules need to have.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
