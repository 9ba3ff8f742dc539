"""`widelane probe` and `widelane plan`. Keywords are the command's options, with underscores."""

import json
import os
from typing import Any

from .. import _native
from .._answer import Answer
from .._errors import raises_error
from .._native import Error
from ._describing import describe, describe_object, is_transformers_object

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
def fetch(model: Any, **options: Any) -> Answer:
    """Whether to fetch a prefix's KV cache, recompute it, or do both at once.

    `model` is a name on the hub, a folder, a config.json, a GGUF file, or a model or config of
    transformers.
    """
    return _ask("fetch", model=model, **options)


@raises_error
def batch(model: Any, example: Any = None, **options: Any) -> Answer:
    """Where each operator turns compute-bound, and the best batch size.

    `model` is what `fetch` takes, or any torch module with an `example` of its input: a tensor, or
    a tuple or dict of arguments, whose first axes are the batch.
    """
    if isinstance(model, (str, os.PathLike)) or (example is None and is_transformers_object(model)):
        if example is not None:
            raise Error("an example is for a torch module")
        return _ask("batch", model=model, **options)
    from ._tracing import operators_of

    return _ask("batch", operators=json.dumps(operators_of(model, example)), **options)


@raises_error
def offload(model: Any, **options: Any) -> Answer:
    """Plans running linear layers on one kind of card, and attention on another or on CPUs."""
    return _ask("offload", model=model, **options)


@raises_error
def split(model: Any, **options: Any) -> Answer:
    """Compares one card, streamed weights, a split by layers and tensor parallelism, by codec."""
    return _ask("split", model=model, **options)


def _ask(question: str, **options: Any) -> Answer:
    texts = {}
    model = options.get("model")
    if model is not None and not isinstance(model, (str, os.PathLike)):
        texts["description"] = describe_object(model)
        options["model"] = type(model).__name__
    for name, value in options.items():
        if value is not None:
            unit = _UNITS.get(name, "") if isinstance(value, (int, float)) else ""
            text = os.fspath(value) if isinstance(value, os.PathLike) else f"{value}{unit}"
            texts[name.replace("_", "-")] = text
    try:
        return Answer(_native.plan(question, texts))
    except _native.UnknownModelError as declined:
        why = str(declined)
    if isinstance(model, os.PathLike) and not os.path.lexists(model):
        raise Error(why)  # A path is never a name on the hub.
    try:
        texts["description"] = describe(texts["model"])
    except ImportError as error:
        advice = "To read other families, and names on the hub, install 'widelane[transformers]'"
        raise Error(f"{why}. Python says: {error}. {advice}") from error
    return Answer(_native.plan(question, texts))
