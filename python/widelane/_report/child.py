"""A child process that cannot outlive this one, and neither can its own children."""

import contextlib
import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

# The command gets a process group of its own, which also holds a watchdog. The watchdog reads a
# pipe from this process, and kills the group when the pipe closes. That works even after SIGKILL.
_WITH_WATCHDOG = 'exec 3<&0 </dev/null; (read -r _ <&3; kill -s KILL 0) & exec "$@" 3<&-'
# A process that is stuck in a driver may not die even of SIGKILL.
_SECONDS_TO_DIE = 3


class Child:
    """A context that runs a command. Its output and temporary files are removed at the end."""

    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="widelane-", ignore_cleanup_errors=True)
            )
            self._output, self._errors = Path(folder, "output"), Path(folder, "errors")
            with self._output.open("wb") as output, self._errors.open("wb") as errors:
                self._process = subprocess.Popen(
                    ["/bin/sh", "-c", _WITH_WATCHDOG, "sh", *command],
                    stdin=subprocess.PIPE,
                    stdout=output,
                    stderr=errors,
                    env={**os.environ, **environment, "TMPDIR": folder},
                    start_new_session=True,
                )
            stack.callback(self._kill)
            self._clean_up = stack.pop_all()
        self._errors_taken = 0

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: object) -> None:
        self._clean_up.close()

    @property
    def status(self) -> int | None:
        """None while it runs, and minus the signal's number if one ended it."""
        return self._process.poll()

    @property
    def output(self) -> str:
        return self._output.read_text("utf-8", "replace")

    def take_errors(self) -> str:
        """What it has written to standard error since the last call."""
        new = self._errors.read_bytes()[self._errors_taken :]
        self._errors_taken += len(new)
        return new.decode("utf-8", "replace")

    def _kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        assert self._process.stdin is not None
        self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_DIE)
