"""Runs inside each process of the program that imports torch, and writes a report at exit."""

import atexit
import contextlib
import json
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from ..torch._nested import leaves_of
from . import calls
from .observer import Observer, synchronize_gpus
from .patches import around
from .remedies import Remedies

_KEPT_OUTPUTS, _SAMPLE_VALUES = 16, 2048


def start() -> None:
    folder = Path(os.environ["WIDELANE_PILOT"])
    orders = json.loads((folder / "orders.json").read_text())
    # Seed every run alike, so that their outputs can be compared. If the program sets its own seed,
    # that comes later and overrides this one.
    torch.manual_seed(orders["seed"] + int(os.environ.get("RANK", "0")))
    atexit.register(_Agent(orders["trials"], orders["remedies"]).report, folder)


class _Depth(threading.local):
    value = 0

    @contextlib.contextmanager
    def deeper(self) -> Iterator[None]:
        """Counts one more level of nested calls. Only outermost calls give program outputs."""
        self.value += 1
        try:
            yield
        finally:
            self.value -= 1


class _Agent:
    def __init__(self, trials: list[str], remedies: list[dict[str, str]]) -> None:
        self._depth = _Depth()
        self._actor = Observer(trials) if trials else Remedies(remedies, self._depth.deeper)
        self._began: float | None = None
        self._rank = 0
        self._first: list[torch.Tensor] = []
        self._last: deque[torch.Tensor] = deque(maxlen=_KEPT_OUTPUTS)
        around(torch.nn.Module, "__call__", self._call)
        calls.intercept(self._communicate)

    def report(self, folder: Path) -> None:
        if self._began is None:
            return
        synchronize_gpus()
        found = {
            "rank": self._rank,
            "seconds": time.perf_counter() - self._began,
            "outputs": [sample.double().tolist() for sample in (*self._first, *self._last)],
        } | self._actor.findings()
        (folder / f"{os.getpid()}.found").write_text(json.dumps(found))

    def _begin(self) -> None:
        if self._began is None:
            self._began = time.perf_counter()
        if torch.distributed.is_initialized():
            self._rank = torch.distributed.get_rank()

    def _call(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        is_outermost = not self._depth.value
        if is_outermost:
            self._begin()
        with self._depth.deeper(), self._actor.calling(args[0], is_outermost):
            output = original(*args, **kwargs)
        if is_outermost:
            self._keep(output)
        return output

    def _communicate(self, call: calls.Call) -> None:
        self._begin()
        self._actor.communicate(call)
        self._keep(call.result)

    def _keep(self, output: Any) -> None:
        """Samples the first floating-point tensor of an output, which is the loss or the logits."""
        for leaf in leaves_of(output):
            if type(leaf) is torch.Tensor and leaf.is_floating_point() and not leaf.is_meta:
                if leaf.layout is torch.strided and not leaf.is_nested:
                    stride = leaf.numel() // _SAMPLE_VALUES | 1
                    sample = leaf.detach().reshape(-1)[::stride].clone()
                    (self._first if len(self._first) < _KEPT_OUTPUTS else self._last).append(sample)
                return
