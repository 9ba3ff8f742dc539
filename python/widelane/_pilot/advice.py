"""Turns the measurements from the program's processes into advice on what to turn on."""

import math
from dataclasses import dataclass
from typing import Any

from .kinds import CACHES, KINDS, spec_for

# A change is advised only if it saves this fraction of the run's time, or frees memory equal to
# this fraction of the weights.
_LEAST_TIME, _LEAST_MEMORY = 0.02, 0.25
Found = dict[str, Any]


@dataclass
class Option:
    codec: str
    ratio: float
    #: The codec's relative RMS error.
    error: float
    #: Modelled, not measured. It is negative if the option would cost time.
    seconds_saved: float
    memory_saved: int
    #: The remedy: the site's own kind, or "attention".
    kind: str


@dataclass
class Site:
    kind: str
    place: str
    calls: int
    bytes: int
    seconds: float
    options: list[Option]


@dataclass
class Advice:
    kind: str
    codec: str
    line: str
    seconds_saved: float
    memory_saved: int
    helps: bool
    reason: str


def sites_of(processes: list[Found]) -> list[Site]:
    """Merges the ranks' measurements of each site, and returns the sites, slowest first."""
    views: dict[tuple[str, str], list[Found]] = {}
    for process in processes:
        for site in process["sites"]:
            views.setdefault((site["kind"], site["place"]), []).append(site)
    sites = []
    for (kind, place), seen in views.items():
        site = (min if KINDS[kind].is_collective else max)(seen, key=lambda s: s["seconds"])
        trials = max(seen, key=lambda s: s["samples"])["trials"]
        # Unless both ends were seen, the receiver may use irecv, which has no compressed
        # equivalent.
        if kind == "send" and [s["calls"] for s in seen] != [site["calls"]] * 2:
            trials = {}
        options = [_option(site, codec, trial) for codec, trial in trials.items() if trial]
        options += [
            _attending(site, option, seconds)
            for option in options
            if (seconds := site["attention"].get(option.codec)) is not None
        ]
        size = site["held_bytes"] or site["bytes"]
        sites.append(Site(kind, place, site["calls"], size, site["seconds"], options))
    return sorted(sites, key=lambda site: (site.seconds, site.bytes), reverse=True)


def _option(site: Found, codec: str, trial: Found) -> Option:
    kind, ratio = KINDS[site["kind"]], trial["ratio"]
    coding = kind.encodes * trial["encode_seconds"] + kind.decodes * trial["decode_seconds"]
    # The estimate assumes that coding and copying do not overlap.
    after = site["large_seconds"] * kind.crossings / ratio + site["large_bytes"] * coding
    saved = site["large_seconds"] - after
    return Option(codec, ratio, trial["error"], saved, _freed(site, ratio), site["kind"])


def _attending(site: Found, rival: Option, seconds: float) -> Option:
    ratio = 1 if spec_for("attention", rival.codec) == "raw" else rival.ratio
    saved = site["seconds"] - seconds
    return Option(rival.codec, ratio, rival.error, saved, _freed(site, ratio), "attention")


def _freed(site: Found, ratio: float) -> int:
    stays = 1 / ratio if site["place"].endswith("cpu") else 0
    return int(site["held_bytes"] * (1 - stays))


def advise(sites: list[Site], seconds: float, weight_bytes: int) -> list[Advice]:
    """Returns advice for each kind of traffic and each codec, best first."""
    options: dict[tuple[str, str], list[Option]] = {}
    for site in sites:
        for option in site.options:
            options.setdefault((option.kind, option.codec), []).append(option)
    advice, is_resident = [], any(site.kind == "cache" for site in sites)
    for (kind, codec), each in options.items():
        saved = sum(option.seconds_saved for option in each)
        memory = sum(option.memory_saved for option in each)
        if kind == "cache" or (kind == "attention" and is_resident):
            helps = memory >= _LEAST_MEMORY * weight_bytes
            reason = "frees memory, and costs time" if helps else "it is small beside the weights"
        else:
            helps = saved >= _LEAST_TIME * seconds
            reason = "the link is slower than the codec" if helps else "it takes little of the time"
            reason = "coding would take longer than it saves" if saved < 0 else reason
        line = KINDS[kind].line.format(spec_for(kind, codec))
        advice.append(Advice(kind, codec, line, saved, memory, helps, reason))
    advice.sort(key=lambda a: (a.helps, a.seconds_saved), reverse=True)
    rivals: dict[str, Advice] = {}
    for own in advice:
        if own.helps and own.kind in {*CACHES, "attention"}:
            best = rivals.setdefault(own.codec, own)
            if (best.kind == "attention") != (own.kind == "attention"):
                own.helps, own.reason = False, "the other way to move the cache is faster"
    return sorted(advice, key=lambda a: a.helps, reverse=True)


def output_change(before: list[Found], after: list[Found]) -> float | None:
    """The largest relative difference between two runs' output samples.

    It is None if the samples differ in number or length, or have stopped being finite.
    """
    first, second = (
        [sample for process in run for sample in process["outputs"]] for run in (before, after)
    )
    if not first or list(map(len, first)) != list(map(len, second)):
        return None
    worst = 0.0
    for xs, ys in zip(first, second, strict=True):
        pairs = [(x, y) for x, y in zip(xs, ys, strict=True) if math.isfinite(x)]
        change = math.hypot(*(x - y for x, y in pairs)) / (math.hypot(*(x for x, _ in pairs)) or 1)
        if not math.isfinite(change):
            return None
        worst = max(worst, change)
    return worst
