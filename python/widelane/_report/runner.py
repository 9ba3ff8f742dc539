"""Runs checks in child processes, so that a crash or a hang becomes a result like any other."""

import json
import signal
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from .._command_line import printable, say
from . import worker
from .child import Child
from .redaction import summary_of, summary_of_text
from .results import Check, Failed, Outcome, Skipped, Status, Verdict

#: The time for all checks. It leaves enough of five minutes to start, and to write the page.
BUDGET_SECONDS = 285
#: A check that takes longer is taken to hang. The first of a batch also has to import torch.
CHECK_SECONDS = 75

_POLL_SECONDS = 0.02
_OUT_OF_TIME = "the five minutes ran out; choose fewer cards with --devices"


class Runner:
    """Runs one child at a time, so that no check disturbs another's timing."""

    def __init__(self, program: str, budget_seconds: float = BUDGET_SECONDS) -> None:
        """`program` is the `widelane` executable."""
        self._program, self._end = program, time.monotonic() + budget_seconds
        self.outcomes: dict[Check, Outcome] = {}

    def skip(self, check: Check, reason: str) -> None:
        self._record(check, Outcome(Status.SKIPPED, reason))

    def run_functions(
        self,
        functions: Mapping[Check, str],
        environment: Mapping[str, str] | None = None,
        seconds: float = CHECK_SECONDS,
    ) -> None:
        """Runs a batch of Python checks, each named as "module:function", in one child.

        After a failure the rest get a new child, because a CUDA error can outlast its cause.
        """
        waiting = list(functions)
        while waiting and time.monotonic() < self._end:
            command = worker.command_for([(functions[check], check.devices) for check in waiting])
            with Child(command, environment or {}) as child:
                for number in range(len(waiting)):
                    outcome = self._outcome_of_function(child, number, seconds)
                    self._record(waiting.pop(0), outcome, child.take_errors())
                    if outcome.status is Status.FAILED or time.monotonic() >= self._end:
                        break
        for check in waiting:
            self.skip(check, _OUT_OF_TIME)

    def run_bench(
        self,
        check: Check,
        arguments: Sequence[str],
        judge: Callable[[dict[str, Any]], Outcome],
        excuse: Callable[[str], str | None] = lambda _: None,
        seconds: float = CHECK_SECONDS,
    ) -> None:
        """Runs `widelane bench` on the check's devices, and has `judge` read its JSON.

        If the command fails, `excuse` reads its error, and may return a reason to skip the check.
        """
        if time.monotonic() >= self._end:
            self.skip(check, _OUT_OF_TIME)
            return
        devices = ",".join(check.devices)
        command = [self._program, "bench", "--json", "--devices", devices, *arguments]
        with Child(command, {"WIDELANE_PYTHON": sys.executable}) as child:
            errors = ""
            try:
                self._wait(child, lambda: False, seconds)
                errors = child.take_errors()
                if child.status != 0:
                    if reason := excuse(errors):
                        raise Skipped(reason)
                    raise Failed(f"{_ending_of(child)}: {summary_of_text(errors)}")
                # NCCL prints its own messages to standard output, before the result.
                outcome = judge(json.loads(child.output.splitlines()[-1]))
            except Verdict as verdict:
                outcome = verdict.outcome
            except (ValueError, LookupError, TypeError, ArithmeticError) as error:
                errors += f"{child.output}\n{error!r}"
                outcome = Outcome(Status.FAILED, f"unreadable result: {summary_of(error)}")
            self._record(check, outcome, errors + child.take_errors())

    def _outcome_of_function(self, child: Child, number: int, seconds: float) -> Outcome:
        def lines() -> list[str]:
            return [line for line in child.output.split("\n")[:-1] if line.startswith('{"status"')]

        try:
            self._wait(child, lambda: len(lines()) > number, seconds)
        except Verdict as verdict:
            return verdict.outcome
        if len(lines()) > number:
            return worker.read_outcome(lines()[number])
        return Outcome(Status.FAILED, _ending_of(child))

    def _wait(self, child: Child, has_answered: Callable[[], bool], seconds: float) -> None:
        """Returns when the child has answered or ended, and raises if the time is up first."""
        deadline = time.monotonic() + seconds
        while child.status is None and not has_answered():
            if time.monotonic() >= deadline:
                raise Failed(f"no answer in {seconds:g} s, so the process was killed")
            if time.monotonic() >= self._end:
                raise Skipped(f"stopped unfinished: {_OUT_OF_TIME}")
            time.sleep(_POLL_SECONDS)

    def _record(self, check: Check, outcome: Outcome, errors: str = "") -> None:
        """Keeps the outcome, and shows it on the terminal, after the whole error of a failure."""
        self.outcomes[check] = outcome
        if outcome.status is Status.FAILED and errors.strip():
            print(printable(errors.rstrip()), file=sys.stderr)
        say(f"{outcome.status.word:7} {check.title} ({check.place}): {outcome.detail}")


def _ending_of(child: Child) -> str:
    status = child.status
    assert status is not None
    if status >= 0:
        return f"the process exited with status {status}"
    return f"the process was ended by signal {-status} ({signal.strsignal(-status)})"
