"""From what the processes found to what is worth turning on."""

import math
from dataclasses import dataclass
from typing import Any

from .kinds import KINDS

# Shares of the run's time, and of the weights' memory, below which a gain is not worth a change.
_LEAST_TIME, _LEAST_MEMORY = 0.02, 0.25
Found = dict[str, Any]


@dataclass
class Option:
    codec: str
    ratio: float
    #: Relative, root mean square.
    error: float
    #: Modelled. Negative if it would cost time.
    seconds_saved: float
    memory_saved: int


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
    """The slowest first, with each rank's view of one site merged."""
    views: dict[tuple[str, str], list[Found]] = {}
    for process in processes:
        for site in process["sites"]:
            views.setdefault((site["kind"], site["place"]), []).append(site)
    sites = []
    for (kind, place), seen in views.items():
        site = (min if KINDS[kind].is_collective else max)(seen, key=lambda s: s["seconds"])
        trials = max(seen, key=lambda s: s["samples"])["trials"]
        # The other end of a send may be an irecv, which has no coded twin.
        if kind == "send" and [s["calls"] for s in seen] != [site["calls"]] * 2:
            trials = {}
        options = [_option(site, codec, trial) for codec, trial in trials.items() if trial]
        size = site["held_bytes"] or site["bytes"]
        sites.append(Site(kind, place, site["calls"], size, site["seconds"], options))
    return sorted(sites, key=lambda site: (site.seconds, site.bytes), reverse=True)


def _option(site: Found, codec: str, trial: Found) -> Option:
    kind, ratio = KINDS[site["kind"]], trial["ratio"]
    coding = kind.encodes * trial["encode_seconds"] + kind.decodes * trial["decode_seconds"]
    # No overlap of coding and copying is counted on.
    after = site["large_seconds"] * kind.crossings / ratio + site["large_bytes"] * coding
    stays = 1 / ratio if site["place"].endswith("cpu") else 0
    memory = round(site["held_bytes"] * (1 - stays))
    return Option(codec, ratio, trial["error"], site["large_seconds"] - after, memory)


def advise(sites: list[Site], seconds: float, weight_bytes: int) -> list[Advice]:
    """For each kind of traffic and codec, the best first."""
    options: dict[tuple[str, str], list[Option]] = {}
    for site in sites:
        for option in site.options:
            options.setdefault((site.kind, option.codec), []).append(option)
    advice = []
    for (kind, codec), each in options.items():
        saved = sum(option.seconds_saved for option in each)
        memory = sum(option.memory_saved for option in each)
        if kind == "cache":
            helps = memory >= _LEAST_MEMORY * weight_bytes
            reason = "frees memory, and costs time" if helps else "it is small beside the weights"
        else:
            helps = saved >= _LEAST_TIME * seconds
            reason = "the link is slower than the codec" if helps else "it takes little of the time"
            reason = "coding would take longer than it saves" if saved < 0 else reason
        advice.append(
            Advice(kind, codec, KINDS[kind].line.format(codec), saved, memory, helps, reason)
        )
    return sorted(advice, key=lambda a: (a.helps, a.seconds_saved), reverse=True)


def output_change(before: list[Found], after: list[Found]) -> float | None:
    """The worst relative difference between samples of two runs' outputs, if they pair up."""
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
