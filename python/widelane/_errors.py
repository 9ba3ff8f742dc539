"""Keeps the promise that every failure is an Error."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ._native import Error, OutOfMemoryError

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def raises_error(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Turns what a framework or Python itself raises into an Error that has it as its cause."""

    @functools.wraps(function)
    def guarded(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return function(*args, **kwargs)
        except Error:
            raise
        except MemoryError as cause:
            message = f"{function.__qualname__} ran out of memory: {cause!r}"
            raise OutOfMemoryError(message) from cause
        except Exception as cause:
            kind = Error
            if isinstance(cause, getattr(sys.modules.get("torch"), "OutOfMemoryError", ())):
                kind = importlib.import_module("._torch", __package__).OutOfMemoryError
            raise kind(f"{function.__qualname__}: {type(cause).__name__}: {cause}") from cause

    return guarded


def wrong_type(name: str, expected: str, value: object) -> Error:
    return Error(f"{name} must be {expected}, not {type(value).__name__}")
