"""Keeps the promise that every failure is an Error."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from ._native import Error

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
            raise Error(f"{function.__qualname__} ran out of memory: {cause!r}") from cause
        except Exception as cause:
            raise Error(f"{function.__qualname__}: {type(cause).__name__}: {cause}") from cause

    return guarded


def wrong_type(name: str, expected: str, value: object) -> Error:
    return Error(f"{name} must be {expected}, not {type(value).__name__}")
