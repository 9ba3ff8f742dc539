"""A report as one HTML page that loads nothing and runs nothing."""

import shlex
from html import escape

from .._native import format_bytes
from .kinds import KINDS
from .report import Report, Table

_MOST_BARS = 12
_HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><title>Widelane pilot</title>
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; font: 16px/1.5 system-ui, sans-serif }
body { max-width: 60rem; margin: 2rem auto; padding: 0 1rem }
pre { white-space: pre-wrap; overflow-wrap: anywhere; background: #8882; padding: .6rem }
.table { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { text-align: left; padding: .25rem .6rem; border-bottom: 1px solid #8884 }
figure { margin: 1rem 0 } figcaption { font-weight: 600 }
svg { width: 100% } text { fill: currentColor; font-size: 13px }
rect { fill: #2b7bba } rect.loss { fill: #c8553d }
</style>
<h1>Widelane pilot</h1>"""


def page(report: Report) -> str:
    parts = [_HEAD, f"<pre>{escape(shlex.join(report.command))}</pre>", "<h2>What to turn on</h2>"]
    for verdict in report.verdict():
        sentence, _, line = verdict.partition("\n")
        parts += [_sentence(sentence), f"<pre>{escape(line.strip())}</pre>" if line else ""]
    parts += map(_sentence, report.outcome())
    if report.applied and report.applied.kinds:
        times = {"As it is": report.applied.seconds_before, "Advised": report.applied.seconds_after}
        parts.append(_bars("Measured time", [(k, t, f"{t:.3g} s") for k, t in times.items()]))
    gains = [
        (f"{KINDS[a.kind].title}, {a.codec}", a.seconds_saved, f"{a.seconds_saved:+.2g} s")
        for a in report.advice
    ]
    sites = [(f"{KINDS[site.kind].title}, {site.place}", site) for site in report.sites]
    return "\n".join(
        [
            *parts,
            _bars("Time saved (modelled)", gains),
            _table(report.ranking()),
            "<h2>Where the bytes go</h2>",
            _sentence(f"The program worked for {report.seconds:.3g} s while it was watched."),
            _bars("Bytes", [(name, s.bytes, format_bytes(s.bytes)) for name, s in sites]),
            _bars("Time", [(n, s.seconds, f"{s.seconds:.3g} s") for n, s in sites if s.seconds]),
            _table(report.traffic()),
            "<h2>The codecs, on samples</h2>" if report.trials()[1:] else "",
            _table(report.trials()),
            "</html>\n",
        ]
    )


def _sentence(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _table(table: Table) -> str:
    rows = (
        "".join(f"<{tag}>{escape(cell)}</{tag}>" for cell in row)
        for row, tag in zip(table, ["th"] + ["td"] * len(table), strict=False)
    )
    return f'<div class="table"><table><tr>{"<tr>".join(rows)}</table></div>' if table[1:] else ""


def _bars(title: str, bars: list[tuple[str, float, str]]) -> str:
    """Draws a bar chart as inline SVG. Each bar is a name, a value and the value's label."""
    if not (bars := bars[:_MOST_BARS]):
        return ""
    longest = max(abs(value) for _, value, _ in bars) or 1
    shapes = "".join(
        f'<text y="{36 * i + 14}">{escape(name)}: {escape(label)}</text>'
        f'<rect y="{36 * i + 19}" height="12" width="{max(100 * abs(value) / longest, 0.2):.1f}%"'
        f' class="{"loss" if value < 0 else "gain"}"/>'
        for i, (name, value, label) in enumerate(bars)
    )
    picture = f'<svg role="img" aria-label="{title}" height="{36 * len(bars)}">{shapes}</svg>'
    return f"<figure><figcaption>{title}</figcaption>{picture}</figure>"
