"""Runs the user's program: once to watch it, and with --apply twice more, to time it both ways."""

import dataclasses
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from .._arguments import parse_codec
from .._command_line import Options, Result, UsageError, check_output, printable, run, say
from .._native import Error
from .advice import Found, advise, output_change, sites_of
from .kinds import spec_for
from .page import page
from .report import Applied, Report

_TRIED = ("lossless", "fixed:8", "fixed:4")


def main(_: str, *arguments: str) -> int:
    return run(_pilot, arguments)


def _pilot(options: Options) -> Result:
    codec = parse_codec(options.get("codec") or "lossless", -1).spec
    typed = options.all.get("COMMAND") or ["--model", options.all["model"][0]]
    program = _Program(_command_of(options))
    out = Path(options.get("out") or "widelane-pilot.html")
    check_output(out, [Path(word) for word in typed if os.access(word, os.R_OK)])

    watched = program.run("watching the program", trials=list(dict.fromkeys([*_TRIED, codec])))
    sites, seconds = sites_of(watched), _seconds(watched)
    advice = advise(sites, seconds, max(process["weight_bytes"] for process in watched))
    report = Report(typed, len(watched), seconds, codec, sites, advice)
    if "apply" in options.all and (kinds := {advice.kind for advice in report.chosen()}):
        remedies = [
            {"kind": option.kind, "place": site.place, "codec": spec_for(option.kind, codec)}
            for site in sites
            for option in site.options
            if option.kind in kinds and option.codec == codec
        ]
        plain = program.run("timing it as it is")
        advised = program.run("timing it with the advice on", remedies=remedies)
        report.applied = Applied(
            sorted({kind for process in advised for kind in process["applied"]}),
            _seconds(plain),
            _seconds(advised),
            output_change(plain, advised),
            output_change(watched, plain),
        )
    out.write_text(printable(page(report)), encoding="utf-8")
    return f"{report.text()}\nWrote {out}", dataclasses.asdict(report) | {"page": str(out)}


def _command_of(options: Options) -> list[str]:
    if name := options.get("model"):
        script = str(Path(__file__).with_name("generate.py"))
        return [sys.executable, script, name, options.get("tokens") or "2048"]
    first, *rest = options.all["COMMAND"]
    if first.endswith(".py"):
        if not Path(first).is_file():
            raise Error(f"there is no script {first}")
        return [sys.executable, str(Path(first).absolute()), *rest]
    beside = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    if not (program := shutil.which(first, path=beside)):
        raise UsageError(f"{first} is neither a .py script nor a program")
    return [program, *rest]


def _seconds(processes: list[Found]) -> float:
    return float(max(process["seconds"] for process in processes))


class _Program:
    def __init__(self, command: list[str]) -> None:
        self._command, self._seed = command, secrets.randbits(31)

    def run(self, purpose: str, **orders: list[Any]) -> list[Found]:
        """Returns each process's findings, by rank. What the program prints goes to stderr."""
        say(purpose)
        path = [str(Path(__file__).with_name("boot")), os.environ.get("PYTHONPATH")]
        with tempfile.TemporaryDirectory(prefix="widelane-pilot-") as folder:
            whole = {"seed": self._seed, "trials": [], "remedies": []} | orders
            Path(folder, "orders.json").write_text(json.dumps(whole))
            settings = {"WIDELANE_PILOT": folder, "PYTHONPATH": os.pathsep.join(filter(None, path))}
            status = subprocess.call(self._command, env=os.environ | settings, stdout=sys.stderr)
            found = [json.loads(file.read_text()) for file in Path(folder).glob("*.found")]
        if status:
            raise Error(f"the program ended with status {status} while pilot was {purpose}")
        if not found:
            raise Error("the program called no torch module, and sent nothing between ranks")
        return sorted(found, key=lambda process: process["rank"])
