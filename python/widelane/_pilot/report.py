"""pilot's findings, as sentences and tables that the terminal and the page both show."""

from dataclasses import dataclass

from .._native import format_bytes
from .advice import Advice, Site
from .kinds import KINDS

Table = list[list[str]]


@dataclass
class Applied:
    kinds: list[str]
    seconds_before: float
    seconds_after: float
    #: The relative change of the outputs. It is None if they differ in number or shape, or have
    #: stopped being finite.
    output_change: float | None
    #: The same measure between two runs without Widelane.
    output_noise: float | None


@dataclass
class Report:
    command: list[str]
    processes: int
    seconds: float
    codec: str
    sites: list[Site]
    advice: list[Advice]
    applied: Applied | None = None

    def chosen(self) -> list[Advice]:
        return [advice for advice in self.advice if advice.helps and advice.codec == self.codec]

    def verdict(self) -> list[str]:
        if chosen := self.chosen():
            return [f"{KINDS[a.kind].title}: {_gain(a)}, with\n    {a.line}" for a in chosen]
        if other := next((advice for advice in self.advice if advice.helps), None):
            return [
                f"{self.codec} would not help. {other.codec} would, if you accept its error "
                f"(--codec {other.codec}): {_gain(other)}, with\n    {other.line}"
            ]
        return ["Compression would not help this program."]

    def outcome(self) -> list[str]:
        if (applied := self.applied) is None:
            return []
        if not applied.kinds:
            return ["The advice could not be turned on from outside: paste its line."]
        before, after = applied.seconds_before, applied.seconds_after
        lines = [
            f"Measured with the advice on: {after:.3g} s against {before:.3g} s, "
            f"{before / after:.2f} times the speed.",
            f"The sampled outputs {_change(applied.output_change)}.",
        ]
        if applied.output_noise != 0:
            lines.append(
                f"Between two runs without Widelane, they {_change(applied.output_noise)}."
            )
        return lines

    def traffic(self) -> Table:
        rows = [["Traffic", "Where", "Tensors", "Bytes", "Seconds"]]
        for site in self.sites:
            seconds = "" if site.kind == "cache" else f"{site.seconds:.3g}"
            title = KINDS[site.kind].title
            rows.append([title, site.place, str(site.calls), format_bytes(site.bytes), seconds])
        return rows

    def trials(self) -> Table:
        return [["Traffic", "Where", "Codec", "Ratio", "Error"]] + [
            [KINDS[site.kind].title, site.place, o.codec, f"{o.ratio:.2f}", f"{o.error:.2%}"]
            for site in self.sites
            for o in site.options
            if o.kind == site.kind
        ]

    def ranking(self) -> Table:
        return [["Traffic", "Codec", "Expected (modelled)", "Worth it"]] + [
            [KINDS[a.kind].title, a.codec, _gain(a), f"{'yes' if a.helps else 'no'}: {a.reason}"]
            for a in self.advice
        ]

    def text(self) -> str:
        tables = [_aligned(t) for t in (self.traffic(), self.trials(), self.ranking()) if t[1:]]
        opening = f"The program worked for {self.seconds:.3g} s while it was watched."
        return "\n\n".join([opening, *tables, "\n".join(self.verdict() + self.outcome())])


def _gain(advice: Advice) -> str:
    time = f"{'saves' if advice.seconds_saved > 0 else 'costs'} {abs(advice.seconds_saved):.2g} s"
    return f"frees {format_bytes(advice.memory_saved)}, {time}" if advice.memory_saved > 0 else time


def _change(change: float | None) -> str:
    if change is None:
        return "cannot be compared: there are none, or they differ in shape or are not finite"
    return f"differ by up to {change:.2g} of their size" if change else "are identical"


def _aligned(table: Table) -> str:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table)
