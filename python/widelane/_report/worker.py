"""The child process that runs a batch of Python checks, and prints a line of JSON for each."""

import dataclasses
import faulthandler
import importlib
import json
import os
import sys
import traceback
from collections.abc import Sequence

from .redaction import summary_of
from .results import Outcome, Status, Verdict

# Like the command itself, it drops the current folder from sys.path, which may hold untrusted code.
_SCRIPT = f"import sys; sys.path[:] = filter(None, sys.path); import {__name__} as w; w.main()"

#: A function as "module:name", and the devices that it is called with. It returns the detail of a
#: check that has passed, or a whole Outcome.
Call = tuple[str, Sequence[str]]


def command_for(calls: Sequence[Call]) -> list[str]:
    return [sys.executable, "-c", _SCRIPT, json.dumps(calls)]


def read_outcome(line: str) -> Outcome:
    fields = json.loads(line)
    return Outcome(Status(fields["status"]), fields["detail"], fields["card"])


def main() -> None:
    faulthandler.enable()
    # Whatever a library prints goes to standard error, where it cannot pass for a result.
    results = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for function, devices in json.loads(sys.argv[1]):
        print(json.dumps(dataclasses.asdict(_run(function, devices))), file=results, flush=True)


def _run(function: str, devices: list[str]) -> Outcome:
    module, name = function.split(":")
    try:
        found = getattr(importlib.import_module(module), name)(*devices)
    except Verdict as verdict:
        return verdict.outcome
    except Exception as error:
        traceback.print_exc()
        return Outcome(Status.FAILED, summary_of(error))
    return found if isinstance(found, Outcome) else Outcome(Status.PASSED, found)
