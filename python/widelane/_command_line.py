"""Shared code of the subcommands that run in Python.

The `widelane` executable has already checked the arguments.
"""

import json
import os
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ._native import Error

_BAD_DATA, _BAD_USAGE, _INTERRUPTED = 1, 2, 130
#: A command's output: the text for people, and the fields for --json.
Result = tuple[str, dict[str, Any]]


class UsageError(Error):
    pass


class Options:
    """A command's options, parsed from arguments of the form --NAME=VALUE. A name may repeat."""

    def __init__(self, arguments: Sequence[str]) -> None:
        self.all: dict[str, list[str]] = {}
        for argument in arguments:
            name, _, value = argument.removeprefix("--").partition("=")
            self.all.setdefault(name, []).append(value)

    def get(self, name: str) -> str | None:
        return self.all[name][0] if name in self.all else None

    def path(self, name: str) -> Path:
        return Path(self.all[name][0])

    def integers(self, *names: str) -> dict[str, Any]:
        return {name: int(self.all[name][0]) for name in names if name in self.all}


def run(command: Callable[[Options], Result], arguments: Sequence[str]) -> int:
    """Runs the command, prints its result or its error, and returns the exit status."""
    shown: set[str] = set()

    def show(message: Warning | str, *_: Any, **__: Any) -> None:
        if str(message) not in shown:
            shown.add(str(message))
            say(f"warning: {message}")

    warnings.showwarning = show
    options = Options(arguments)
    try:
        text, fields = command(options)
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (Error, OSError) as error:
        say(str(error))
        return _BAD_USAGE if isinstance(error, UsageError) else _BAD_DATA
    print(json.dumps(fields) if "json" in options.all else printable(text))
    return 0


def check_output(path: Path, inputs: Sequence[Path]) -> None:
    """Refuses an unusable output path now, so that the command does not fail after its work."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise Error(f"cannot write {path}: it is a folder, or its folder is missing or read-only")
    if path.exists() and (any(map(path.samefile, inputs)) or not path.is_file()):
        raise UsageError(f"{path} is an input, or no regular file, and would be overwritten")


def printable(text: str) -> str:
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def say(message: str) -> None:
    print(f"widelane: {printable(message)}", file=sys.stderr)
