"""Turns the JSON of `widelane bench` into outcomes.

That command verifies every result that it times, and fails on a wrong one.
"""

from typing import Any

from .._native import format_bytes
from .redaction import lacks_software_video
from .results import Failed, Outcome, Skipped, Status, fixed_error_limit, require

Report = dict[str, Any]

# A sum in bfloat16 is rounded to 8 significant bits.
_ROUNDING_ERROR = 2**-8


def kernels(report: Report) -> Outcome:
    speeds = (
        f"{row['codec']} {row['encode_gb_per_s']:.1f} and {row['decode_gb_per_s']:.1f}"
        for row in report["codecs"][1:]
    )
    return Outcome(Status.PASSED, f"GB/s to encode and decode: {', '.join(speeds)}")


def host_transfers(report: Report) -> Outcome:
    to_host, from_host = _speeds_on(report, 0), _speeds_on(report, 1)
    detail = f"GB/s to the host: {to_host}. From the host: {from_host}"
    return Outcome(Status.PASSED, detail, {"pcie": report["slot"]} if report["slot"] else {})


def moves(report: Report) -> Outcome:
    parts = []
    for number, route in enumerate(report["routes"]):
        if route["peer"]:
            path = "over the peer path" if route["peer"] == "used" else "staged through the host"
            speeds = _speeds_on(report, number)
            parts.append(f"GB/s from {route['source']} to {route['target']}, {path}: {speeds}")
    return Outcome(Status.PASSED, ". ".join(parts))


def _speeds_on(report: Report, route: int) -> str:
    (_, plain), *coded = ((r["codec"], r["transfer_gb_per_s"][route]) for r in report["codecs"])
    gains = (f"{codec} {speed:.1f} ({speed / plain:.2f}x)" for codec, speed in coded)
    return f"plain copy {plain:.1f}, {', '.join(gains)}"


def peer_path(report: Report) -> Outcome:
    states = {route["peer"] for route in report["routes"]}
    require(
        "corrupts" not in states,
        "peer-to-peer copies corrupt data on this machine. Widelane detects that and goes through "
        "the host, but other programs may not",
    )
    if "used" in states:
        return Outcome(Status.PASSED, "test patterns arrive intact, and moves use this path")
    if "slower" in states:
        return Outcome(Status.PASSED, "test patterns arrive intact, but the host's path is faster")
    raise Skipped("the driver offers no peer-to-peer path between these cards")


def collectives(report: Report) -> Outcome:
    require(report["sends_are_exact"], "a tensor that one rank sent to another arrived changed")
    parts = []
    for codec in report["codecs"]:
        name, error = codec["codec"], codec["sum_error"]
        if codec["differences"]:
            raise Failed(f"results differ from NCCL's in {'; '.join(codec['differences'][:3])}")
        # Among three ranks or more, a lossy codec codes the terms and then their sum.
        limit = _ROUNDING_ERROR if name == "lossless" else 2**0.5 * fixed_error_limit(name)
        require(error <= limit, f"a sum under {name} has an error of {error:.2%}")
        parts.append(f"{name} (a sum's error {error:.2%}): {_gains_over_nccl(codec['times'])}")
    if report["shares_a_card"]:
        return Outcome(Status.PASSED, "same results as NCCL; not timed, as the ranks share a card")
    return Outcome(Status.PASSED, f"Speed relative to NCCL. {'. '.join(parts)}")


def _gains_over_nccl(times: list[dict[str, Any]]) -> str:
    """Our best way beside NCCL, at each operation's smallest, middle and largest size."""
    parts = []
    for operation in dict.fromkeys(row["operation"] for row in times):
        rows = [row for row in times if row["operation"] == operation]
        gains = []
        for row in (rows[0], rows[len(rows) // 2], rows[-1]):
            nccl = row["seconds"]["nccl"]
            ours = min(seconds for way, seconds in row["seconds"].items() if way != "nccl")
            size = format_bytes(row["bytes"])
            gains.append(f"{nccl / ours:.2f}x at {size} (NCCL {1e6 * nccl:.0f} us)")
        parts.append(f"{operation} {', '.join(gains)}")
    return "; ".join(parts)


def collectives_excuse(error: str) -> str | None:
    if "has no NCCL, or does not see" in error:
        return "this torch has no NCCL, or does not see the cards"
    if "cannot share pinned memory on this system" in error:
        return "processes cannot share pinned memory here, as under WSL2"
    return None


def nvenc_in_software(report: Report) -> Outcome:
    """`encoder` is read from the frame, so it names what really ran."""
    row = report["codecs"][1]
    require(row["encoder"] == "NVENC", "NVENC passed its self-test, but software took over")
    require(row["error"] < 0.2, f"the error is {row['error']:.1%}")
    return Outcome(
        Status.PASSED,
        f"encoded by NVENC at {row['encode_gb_per_s']:.2f} GB/s, ratio {row['ratio']:.2f}, error "
        f"{row['error']:.1%}; FFmpeg decodes the frames on the CPU",
    )


def nvenc_in_software_excuse(error: str) -> str | None:
    return "the FFmpeg module is not installed" if lacks_software_video(error) else None
