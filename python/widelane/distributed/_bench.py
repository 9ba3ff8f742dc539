"""`widelane bench --collectives`: the contest with NCCL, with one process for each card."""

import datetime
import json
import os
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import FileStore
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException, spawn

from .. import _native
from .._command_line import Options, Result, UsageError, run
from .._native import Error
from .._wire import VARIABLE as WIRE_VARIABLE
from .._wire import Wire
from ._communicator import Communicator, Route
from ._connect import share_memory
from ._contest import Results, contest, rivals_in
from ._meeting import Meeting
from ._table import NCCL, VARIABLE, route_for

_TIMEOUT_SECONDS = 120
# 8 MiB of bfloat16, with enough rows for a lossy codec to apply among eight ranks.
_HIDDEN_STATE = (1024, 4096)


def main(_: str, *arguments: str) -> int:
    return run(_bench, arguments)


def _bench(options: Options) -> Result:
    try:
        wires = [Wire.of(spec) for spec in (options.get("codec") or "lossless,fixed:6").split(",")]
    except Error as error:
        raise UsageError(error) from None
    cards = list(map(int, options.all["devices"][0].split(",")))
    if not dist.is_nccl_available() or torch.cuda.device_count() <= max(cards):
        raise Error(f"torch {torch.__version__} has no NCCL, or does not see cuda:{max(cards)}")
    with tempfile.TemporaryDirectory() as folder:
        try:
            spawn(_rank, (cards, wires, Path(folder)), len(cards))
        except ProcessRaisedException as cause:
            raise Error(f"a rank has failed: {str(cause).strip().splitlines()[-1]}") from cause
        except ProcessExitedException as cause:
            raise Error(f"a rank has died: {cause}") from cause
        fields = json.loads((Path(folder) / "results").read_text())
    return f"{describe(fields)}\n\n{_describe_checks(fields)}", fields


def _rank(rank: int, cards: list[int], wires: list[Wire], folder: Path) -> None:
    shares_a_card = len(set(cards)) < len(cards)
    if shares_a_card:
        # NCCL takes two ranks on one card only if they pass for two hosts.
        os.environ |= {"NCCL_HOSTID": f"rank{rank}", "NCCL_IB_DISABLE": "1"}
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    device = torch.device("cuda", cards[rank])
    torch.cuda.set_device(device)
    store = FileStore(str(folder / "store"), len(cards))
    store.set_timeout(datetime.timedelta(seconds=_TIMEOUT_SECONDS))
    meeting = Meeting(store, "bench", rank, len(cards), _TIMEOUT_SECONDS)
    names = meeting.exchange(torch.cuda.get_device_name(device))
    communicator = share_memory(meeting, device)
    if communicator is None:
        raise Error("the ranks cannot share pinned memory on this system")
    nccl = meeting.new_nccl()
    rivals = rivals_in(nccl)
    results = []
    for wire in wires:
        # A lossy codec would change nothing in the other operations.
        own = {
            name: r for name, r in rivals.items() if wire.may_lose(name) or not wire.codec.is_lossy
        }
        results.append((wire, contest(meeting, communicator, wire, own, device)))
    nccl.shutdown()
    fields: dict[str, Any] = {"cards": names, "shares_a_card": shares_a_card}
    fields |= fields_of(results)
    for wire, codec in zip(wires, fields["codecs"], strict=True):
        codec["sum_error"] = sum_error(meeting, communicator, wire, device)
    fields["sends_are_exact"] = sends_are_exact(meeting, communicator, device)
    if rank == 0:
        (folder / "results").write_text(json.dumps(fields))


def _hidden_state_of(rank: int) -> torch.Tensor:
    """Random values that every rank can compute, so that no reference has to cross the link."""
    return torch.randn(_HIDDEN_STATE, generator=torch.Generator().manual_seed(rank)).bfloat16()


def sum_error(
    meeting: Meeting, communicator: Communicator, wire: Wire, device: torch.device
) -> float:
    """The relative error of a large all_reduce against the CPU's sum, on the worst rank."""
    own = _hidden_state_of(meeting.rank).to(device)
    out = torch.empty_like(own)
    communicator.all_reduce(own, out, route_for("coded", wire, "all_reduce", own.nbytes))
    found = out.cpu().float()
    communicator.check()
    wanted = torch.stack([_hidden_state_of(rank) for rank in range(meeting.ranks)]).float().sum(0)
    error = ((found - wanted).norm() / wanted.norm()).nan_to_num(1, 1)
    return max(map(float, meeting.exchange(str(error.item()))))


def sends_are_exact(meeting: Meeting, communicator: Communicator, device: torch.device) -> bool:
    """Whether a tensor arrives unchanged from the first rank at the last, and the other way."""
    is_exact, last = True, meeting.ranks - 1
    for source, target in ((0, last), (last, 0)):
        sent = _hidden_state_of(source)
        if meeting.rank == source:
            communicator.send(sent.to(device), target, Route(blocking=True))
        elif meeting.rank == target:
            received = torch.zeros_like(sent, device=device)
            communicator.receive(received, source, Route(blocking=True))
            is_exact = is_exact and torch.equal(received.cpu(), sent)
    return all(meeting.vote(is_exact))


def fields_of(results: list[tuple[Wire, Results]]) -> dict[str, Any]:
    return {
        "codecs": [
            {
                "codec": wire.spec,
                "differences": found.differences,
                "table": str(found.table()),
                "times": [
                    {"operation": operation, "bytes": size, "seconds": seconds}
                    for operation, sizes in found.seconds.items()
                    for size, seconds in sizes.items()
                ],
            }
            for wire, found in results
        ]
    }


def describe(fields: dict[str, Any]) -> str:
    lines = [f"{len(fields['cards'])} ranks on {', '.join(fields['cards'])}"]
    if fields["shares_a_card"]:
        lines.append(
            "They take turns on one card, so the results are checked but the times mean nothing."
        )
    ways = (NCCL, "direct", "raw", "coded")
    for codec in fields["codecs"]:
        heading = "".join(f"{way:>10}" for way in ("NCCL", "direct", "raw", codec["codec"]))
        lines += ["", f"{'Microseconds':25}{heading}  Our best against NCCL"]
        for row in codec["times"]:
            seconds = row["seconds"]
            cells = "".join(f"{1e6 * seconds[w]:10.1f}" if w in seconds else " " * 10 for w in ways)
            gain = seconds[NCCL] / min(time for way, time in seconds.items() if way != NCCL)
            size = _native.format_bytes(row["bytes"])
            lines.append(f"{row['operation']:15}{size:>10}{cells}  {gain:.2f}x")
        lines += [f"DIFFERENT RESULTS from NCCL's in {call}" for call in codec["differences"]]
        if not codec["differences"]:
            lines.append("Every exact way gave NCCL's results.")
        lines.append(f"To pin this: {WIRE_VARIABLE}={codec['codec']} {VARIABLE}={codec['table']}")
    return "\n".join(lines)


def _describe_checks(fields: dict[str, Any]) -> str:
    errors = ", ".join(f"{c['sum_error']:.2%} under {c['codec']}" for c in fields["codecs"])
    sends = "arrived unchanged" if fields["sends_are_exact"] else "ARRIVED CHANGED"
    return f"A sum of 8 MiB differs from the CPU's by {errors}.\nSent tensors {sends}."
