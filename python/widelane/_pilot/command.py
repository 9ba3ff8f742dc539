"""The command: it watches one run of the user's program, advises, and with --apply compares."""

import dataclasses
import os
import shutil
import sys
from pathlib import Path

from .._arguments import parse_codec
from .._command_line import Options, Result, UsageError, check_output, printable, run
from .._native import Error
from .advice import advise, sites_of
from .comparison import compare
from .gains import Setting
from .kinds import spec_for
from .location import Location
from .page import page
from .program import Program, Run
from .report import Report
from .traffic import traffic_of
from .unseen import refusals_in, unseen_in
from .weights_gain import OffloadedModel

_TRIED = ("lossless", "fixed:8", "fixed:4")
_RUNS = 2
_NEED_ALL_RANKS = ("backend", "ddp", "send")


def main(_: str, *arguments: str) -> int:
    return run(_pilot, arguments)


def _pilot(options: Options) -> Result:
    codec = parse_codec(options.get("codec") or "lossless", -1).spec
    typed = options.all.get("COMMAND") or ["--model", options.all["model"][0]]
    program = Program(_command_of(options))
    out = Path(options.get("out") or "widelane-pilot.html")
    check_output(out, [Path(word) for word in typed if os.access(word, os.R_OK)])

    codecs = list(dict.fromkeys([*_TRIED, codec]))
    watched = program.run("watching the program", trials=codecs)
    if watched.status:
        raise Error(f"the program ended with status {watched.status} while pilot was watching it")
    if not (watched.processes or watched.silent):
        raise Error(
            " ".join(watched.unwatched)
            or "the program called no torch module, and sent nothing between ranks, in any process "
            "that the pilot could watch"
        )
    report = report_on(watched, typed, codec, codecs)
    if "apply" in options.all:
        _apply(report, program, watched, int(options.get("runs") or _RUNS))
    out.write_text(printable(page(report)), encoding="utf-8")
    fields = dataclasses.asdict(report) | {"verdict": report.conclusion(), "page": str(out)}
    return f"{report.text()}\nWrote {out}", fields


def report_on(watched: Run, typed: list[str], codec: str, codecs: list[str]) -> Report:
    processes = watched.processes
    traffic, setting = traffic_of(processes), _setting_of(watched, codecs)
    sites = sites_of(traffic, setting)
    defaults = (group for each in processes for group in each["groups"] if group["is_default"])
    made_at = next((Location(*group["location"]) for group in defaults), Location())
    weight_bytes = max((process["weight_bytes"] for process in processes), default=0)
    # A short trial of a long job is mostly compilation, which would hide any gain.
    working = max((max(p["seconds"] - p["compile_seconds"], 0) for p in processes), default=0)
    return Report(
        command=typed,
        processes=len(processes),
        seconds=watched.seconds,
        codec=codec,
        sites=sites,
        advice=advise(sites, setting, working, weight_bytes, made_at),
        unseen=unseen_in(watched, traffic),
        refusals=refusals_in(traffic, setting, codec),
    )


def _setting_of(watched: Run, codecs: list[str]) -> Setting:
    # Every process that left a file runs on this host.
    local = {each["rank"] for each in (*watched.processes, *watched.silent)}
    may_share = all(process["may_share_memory"] for process in watched.processes)
    models: dict[str, OffloadedModel] = {}
    for facts in (facts for process in watched.processes for facts in process["models"]):
        model = OffloadedModel(**facts | {"location": Location(*facts["location"])})
        # Several processes may have the same model. The one that used it most speaks for all.
        if model.key not in models or model.used_bytes > models[model.key].used_bytes:
            models[model.key] = model
    return Setting(codecs, local if may_share else set(), models)


def _apply(report: Report, program: Program, watched: Run, runs: int) -> None:
    chosen = report.chosen()
    if watched.missing_ranks and any(advice.kind in _NEED_ALL_RANKS for advice in chosen):
        chosen = [advice for advice in chosen if advice.kind not in _NEED_ALL_RANKS]
        report.refusals.append(
            "--apply left the calls between ranks as they are. Some ranks did not report, and the "
            "program would hang unless all of them changed."
        )
    if chosen:
        remedies = [
            {"kind": a.kind, "codec": spec_for(a.kind, a.codec), "targets": a.targets}
            for a in chosen
        ]
        report.applied = compare(program, watched, remedies, runs)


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
