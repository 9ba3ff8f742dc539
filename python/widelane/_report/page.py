"""The report as Markdown, to paste into an issue."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from .results import Status

# cli/outputs.cpp knows an earlier report by this heading, and overwrites no other file.
_HEADING = "## Widelane hardware report"
_UNKNOWN = "unknown"


def tally(report: dict[str, Any]) -> str:
    counts = Counter(check["status"] for check in report["checks"])
    words = ", ".join(f"{counts[status.value]} {status.word}" for status in Status)
    return f"{words if counts['failed'] else words.lower()}, in {report['seconds']:.0f} s."


def page(report: dict[str, Any]) -> str:
    parts = [_HEADING, tally(report)]
    if not report["uses_gpu"]:
        parts.append("**No GPU was checked.** The results below are the CPU's.")
    parts.append(_table(("Machine", ""), _host_rows(report["host"], report["cards"])))
    if report["cards"]:
        heading = (
            "Card",
            "Model",
            "Compute capability",
            "Memory (GiB)",
            "PCIe",
            "Card's best PCIe",
        )
        parts.append(_table(heading, map(_card_row, report["cards"])))
    for devices in dict.fromkeys(tuple(check["devices"]) for check in report["checks"]):
        rows = (
            (_text(check["check"]), _status(check["status"]), _text(check["detail"]))
            for check in report["checks"]
            if tuple(check["devices"]) == devices
        )
        parts += [f"### {', '.join(devices)}", _table(("Check", "Result", "Details"), rows)]
    parts.append("Speeds count uncompressed bytes, and are measured on synthetic data.")
    return "\n\n".join(parts) + "\n"


def _host_rows(host: dict[str, Any], cards: list[dict[str, Any]]) -> list[tuple[str, str]]:
    rows = [("Widelane", host["widelane"])]
    for card in cards[:1]:
        rows.append(("NVIDIA driver", f"{card['driver'] or _UNKNOWN}, CUDA {card['driver_cuda']}"))
    return [
        *rows,
        ("torch", host["torch"] or "not installed"),
        ("Python", host["python"]),
        ("Linux", (host["kernel"] or _UNKNOWN) + (" under WSL" if host["is_wsl"] else "")),
        ("CPU", _code(host["cpu"])),
        ("CPU threads", str(host["cpu_threads"])),
        ("RAM (GiB)", f"{host['memory_bytes'] / 2**30:.0f}"),
    ]


def _card_row(card: dict[str, Any]) -> tuple[str, ...]:
    pcie = card.get("pcie")
    return (
        card["device"],
        _code(card["model"]),
        card["compute_capability"],
        f"{card['memory_bytes'] / 2**30:.0f}",
        f"Gen {pcie['generation']} x{pcie['width']}" if pcie else _UNKNOWN,
        f"Gen {pcie['best_generation']} x{pcie['best_width']}" if pcie else _UNKNOWN,
    )


def _status(value: str) -> str:
    status = Status(value)
    return f"**{status.word}**" if status is Status.FAILED else status.word


def _table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [heading, ["---"] * len(heading), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _text(text: str) -> str:
    """Escapes whatever Markdown would read as markup. An underscore inside a word is not."""
    line = re.sub(r"[^ -~]", "?", text)
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![a-z])_|_(?![a-z])", r"\\\g<0>", line)


def _code(name: str) -> str:
    """A name from a device, as a code span, in which GitHub makes no links and no mentions."""
    return "`" + (re.sub(r"[^ -~]|[`|\\]", "?", name).strip() or _UNKNOWN) + "`"
