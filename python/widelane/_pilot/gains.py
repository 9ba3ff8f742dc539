"""For each site, the remedies that could carry it, and what each would gain with each codec."""

import statistics
from collections import defaultdict
from dataclasses import dataclass

from .._native import MAX_RANKS
from . import backend_gain, weights_gain
from .kinds import COLLECTIVES, LEAST_CODED_BYTES, REMEDIES, spec_for
from .messages import Message
from .traffic import Traffic
from .weights_gain import OffloadedModel


@dataclass
class Option:
    codec: str
    #: The ratio and the relative RMS error of what would carry the site: see `carried_by`.
    ratio: float
    error: float
    #: Modelled, not measured. It is negative if the option would cost time.
    seconds_saved: float
    memory_saved: int
    #: The remedy: the site's own kind, "attention" or "backend".
    kind: str
    #: The codec that the remedy would really use here. The back end may use "lossless" or "raw"
    #: instead of `codec`, or leave the calls "unchanged".
    carried_by: str = ""


@dataclass
class Setting:
    """What the gains depend on, besides a site's own measurements."""

    codecs: list[str]
    #: The ranks that could share memory with one another.
    local_ranks: set[int]
    models: dict[str, OffloadedModel]

    def budget(self, model: OffloadedModel) -> int | None:
        return weights_gain.budget_for(model, list(self.models.values()))


def options_for(site: Traffic, sites: list[Traffic], setting: Setting) -> list[Option]:
    options = []
    if site.kind == "weights":
        options += _offloading(site, sites, setting)
    elif site.kind in REMEDIES and (site.kind != "send" or _is_replaceable(site.place, sites)):
        options += [_coding(site, codec) for codec in site.trials]
        attention = site.details.get("attention", {})
        options += [
            _attending(site, o, attention[o.codec]) for o in options if o.codec in attention
        ]
    if site.kind in (*COLLECTIVES, "ddp", "send"):
        options += [_carrying(site, codec, setting) for codec in setting.codecs]
    return options


def _option(site: Traffic, kind: str, codec: str, way: str, saved: float) -> Option:
    if (trial := site.trials.get(way)) is None:
        return Option(codec, 1, 0, saved, 0, kind, way)
    return Option(codec, trial["ratio"], trial["error"], saved, 0, kind, way)


def typical_times(site: Traffic) -> dict[Message, tuple[int, float]]:
    """How often each message was sent, and its median time, which a stalled rank does not move."""
    counts: dict[Message, int] = defaultdict(int)
    times: dict[Message, list[float]] = defaultdict(list)
    for message, seconds, is_warm in site.calls:
        counts[message] += 1
        if seconds is not None and is_warm:
            times[message].append(seconds)
    return {message: (counts[message], statistics.median(each)) for message, each in times.items()}


def _is_replaceable(pair: str, sites: list[Traffic]) -> bool:
    """Both ends of every large transfer must be blocking calls: irecv has no coded equivalent."""
    return all(
        call.message.is_replaceable or call.message.nbytes < LEAST_CODED_BYTES
        for site in sites
        if site.place == pair
        for call in site.calls
    )


def _coding(site: Traffic, codec: str) -> Option:
    remedy, trial = REMEDIES[site.kind], site.trials[codec]
    if site.ranks:
        each = [(n * m.nbytes, n * t, m) for m, (n, t) in typical_times(site).items()]
    else:
        each = [(m.nbytes, seconds or 0, m) for m, seconds, _ in site.calls]
    large = [(size, seconds) for size, seconds, m in each if m.nbytes >= LEAST_CODED_BYTES]
    size, before = sum(size for size, _ in large), sum(seconds for _, seconds in large)
    coding = remedy.encodes * trial["encode_seconds"] + remedy.decodes * trial["decode_seconds"]
    # The estimate assumes that coding and copying do not overlap.
    after = before * remedy.crossings / trial["ratio"] + size * coding
    option = _option(site, site.kind, codec, codec, before - after)
    option.memory_saved = _freed(site, option.ratio)
    return option


def _attending(site: Traffic, rival: Option, seconds: float) -> Option:
    way = spec_for("attention", rival.codec)
    option = _option(site, "attention", rival.codec, way, site.seconds - seconds)
    option.memory_saved = _freed(site, option.ratio)
    return option


def _freed(site: Traffic, ratio: float) -> int:
    stays = 1 / ratio if site.place.endswith("cpu") else 0
    return int(site.details.get("held_bytes", 0) * (1 - stays))


def _carrying(site: Traffic, codec: str, setting: Setting) -> Option:
    ranks = len(site.ranks)
    shares = ranks <= MAX_RANKS and setting.local_ranks.issuperset(site.ranks)
    saved = 0.0
    for message, (count, seconds) in typical_times(site).items():
        way = backend_gain.way_for(message, codec, ranks, shares)
        after = backend_gain.seconds_after(message, seconds, way, site.trials, ranks, shares)
        saved += count * (seconds - after)
    largest = max((call.message for call in site.calls), key=lambda message: message.nbytes)
    way = backend_gain.way_for(largest, codec, ranks, shares)
    return _option(site, "backend", codec, way or "unchanged", saved)


def _offloading(site: Traffic, sites: list[Traffic], setting: Setting) -> list[Option]:
    """A model's gain is divided among its sites by their time."""
    key = site.details["model"]
    model = setting.models[key]
    seconds = sum(other.seconds for other in sites if other.details.get("model") == key)
    budget, options = setting.budget(model), []
    for codec, trial in site.trials.items():
        if codec in model.codecs and not weights_gain.obstacle(model, budget, trial["ratio"]):
            saved = seconds - weights_gain.seconds_after(model, budget, trial, seconds)
            share = site.seconds / seconds if seconds else 0
            options.append(_option(site, "weights", codec, codec, saved * share))
    return options
