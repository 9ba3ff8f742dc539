"""`widelane probe` and `widelane plan`. Keywords are the command's options, with underscores."""

import json
import os
from typing import Any

from .. import _native
from .._answer import Answer
from .._errors import raises_error
from .._native import Error

# The unit of an option that is passed as a bare number. The command line requires a unit.
_UNITS = {
    "link": "B/s",
    "memory_bandwidth": "B/s",
    "memory": "B",
    "latency": "s",
    "link_latency": "s",
}


@raises_error
def probe(disk: str | os.PathLike[str] | None = None) -> Answer:
    """Measures this machine, and the disk that holds a folder. As JSON, it is a machine file."""
    return Answer(_native.probe(os.fspath(disk or "")))


@raises_error
def fetch(model: str | os.PathLike[str], **options: Any) -> Answer:
    """Whether to fetch a prefix's KV cache, recompute it, or do both at once."""
    return _ask("fetch", model=model, **options)


@raises_error
def batch(model: Any, example: Any = None, **options: Any) -> Answer:
    """Where each operator turns compute-bound, and the best batch size.

    `model` is what --model takes, or a torch module. A module needs an `example` of its input: a
    tensor, or a tuple or dict of arguments, whose first axes are the batch.
    """
    if isinstance(model, (str, os.PathLike)):
        if example is not None:
            raise Error("an example is for a torch module")
        return _ask("batch", model=model, **options)
    from ._tracing import operators_of

    return _ask("batch", operators=json.dumps(operators_of(model, example)), **options)


@raises_error
def offload(model: str | os.PathLike[str], **options: Any) -> Answer:
    """Plans running linear layers on one kind of card, and attention on another or on CPUs."""
    return _ask("offload", model=model, **options)


@raises_error
def split(model: str | os.PathLike[str], **options: Any) -> Answer:
    """Compares a split by layers with tensor parallelism, under each codec."""
    return _ask("split", model=model, **options)


def _ask(question: str, **options: Any) -> Answer:
    texts = {}
    for name, value in options.items():
        if value is not None:
            unit = _UNITS.get(name, "") if isinstance(value, (int, float)) else ""
            text = os.fspath(value) if isinstance(value, os.PathLike) else f"{value}{unit}"
            texts[name.replace("_", "-")] = text
    return Answer(_native.plan(question, texts))
