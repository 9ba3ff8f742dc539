"""Keeps a decoded weight alive while code that asked for its address may still use it.

Triton kernels and serialisers take `data_ptr()`, and say nothing when they have finished.
"""

import sys
import threading
import weakref
from collections.abc import Callable
from types import FrameType

import torch


class Loan:
    """A whole weight, for addresses that were asked for outside any pass.

    The tensors that asked hold it. They share it, since equal addresses are how ties are found.
    """

    def __init__(self, data: torch.Tensor) -> None:
        self.data: torch.Tensor | None = data
        self.address = data.data_ptr()


class _Thread(threading.local):
    def __init__(self) -> None:
        self.in_passes: list[tuple[FrameType, torch.Tensor]] = []


_outside_passes: "weakref.WeakValueDictionary[int, Loan]" = weakref.WeakValueDictionary()
_thread = _Thread()


def lend_within_pass(decode: Callable[[], torch.Tensor]) -> torch.Tensor | None:
    """Keeps the result until the innermost `forward` or `backward` has returned, if any runs."""
    passes = []
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if frame.f_code.co_name in ("forward", "backward"):
            passes.append(frame)
        frame = frame.f_back
    _thread.in_passes = [loan for loan in _thread.in_passes if loan[0] in passes]
    if not passes:
        return None
    _thread.in_passes.append((passes[0], decode()))
    return _thread.in_passes[-1][1]


def lend(weight: int, decode: Callable[[], torch.Tensor]) -> Loan:
    loan = _outside_passes.get(weight)
    if loan is None:
        loan = _outside_passes[weight] = Loan(decode())
    return loan


def recall() -> None:
    """Ends all loans. It is for the end of an outermost call, and for a write to a weight."""
    _thread.in_passes.clear()
    for loan in list(_outside_passes.values()):
        loan.data = None
    _outside_passes.clear()
