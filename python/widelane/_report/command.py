"""The entry point, to which the `widelane` executable hands the checked arguments."""

import signal
import time
from typing import Any

from .._command_line import Options, Result, check_output, run
from .machine import describe_host
from .page import page, tally
from .results import Status
from .runner import Runner
from .schedule import Schedule, cards_in


def main(_: str, *arguments: str) -> int:
    # These end the command as Ctrl-C does, so that it removes its temporary files.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is not signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    runner = Runner(Options(arguments).all["program"][0])
    status = run(lambda options: _report(options, runner), arguments)
    return status or int(any(o.status is Status.FAILED for o in runner.outcomes.values()))


def _report(options: Options, runner: Runner) -> Result:
    out = options.path("out")
    check_output(out, [])
    names = options.all["devices"][0].split(",")
    devices = [name if name == "cpu" else f"cuda:{name}" for name in names]
    start = time.monotonic()
    Schedule(runner).run(devices)
    report: dict[str, Any] = {
        "host": describe_host(),
        "uses_gpu": "cpu" not in devices,
        "cards": [{"device": device} | card for device, card in cards_in(runner.outcomes).items()],
        "checks": [
            {
                "check": check.title,
                "devices": check.devices,
                "status": outcome.status.value,
                "detail": outcome.detail,
            }
            for check, outcome in runner.outcomes.items()
        ],
        "seconds": time.monotonic() - start,
    }
    out.write_text(page(report), encoding="utf-8")
    lines = [
        f"FAILED: {check.title} ({check.place})"
        for check, outcome in runner.outcomes.items()
        if outcome.status is Status.FAILED
    ]
    if not report["uses_gpu"]:
        lines.append("No GPU was checked, only the CPU.")
    lines += [tally(report), f"Wrote {out}, which you can paste into an issue."]
    return "\n".join(lines), report
