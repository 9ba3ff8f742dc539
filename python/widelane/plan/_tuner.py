import math
from typing import Any

from .. import _native
from .._arguments import parse_integer, parse_seconds
from .._errors import raises_error
from ._questions import batch

_LARGEST = 1 << 16


class BatchTuner:
    """Proposes batch sizes inside a running loop, and tries at most 12 before it settles.

    It searches again when the times change. `latency` is the most that a step may take, in
    seconds or as a text such as "50ms".
    """

    @raises_error
    def __init__(
        self, start: int = 1, *, largest: int = _LARGEST, latency: float | str | None = None
    ) -> None:
        self._tuner = _native.BatchTuner(
            parse_integer("start", start, 1, 1 << 40),
            parse_integer("largest", largest, 1, 1 << 40),
            math.inf if latency is None else parse_seconds("latency", latency),
        )

    @classmethod
    def from_roofline(
        cls, model: Any, example: Any = None, *, largest: int = _LARGEST, **options: Any
    ) -> "BatchTuner":
        """Makes a tuner that starts near `plan.batch`'s best batch, with its latency limit."""
        best = batch(model, example, **options)["best_batch"]
        # Kernels work in tiles, so round down to three significant bits, like the tuner's later
        # sizes.
        start = best - best % (1 << max(best.bit_length() - 3, 0))
        return cls(start, largest=largest, latency=options.get("latency"))

    @property
    def batch(self) -> int:
        """The size for the next step."""
        return self._tuner.batch

    @property
    def is_settled(self) -> bool:
        return self._tuner.is_settled

    @raises_error
    def observe(self, batch: int, seconds: float) -> None:
        """Records a step's time.

        A step whose size is not the proposed one, such as the last of an epoch, is ignored.
        """
        self._tuner.observe(batch, seconds)

    @raises_error
    def out_of_memory(self, batch: int) -> None:
        """Backs off. Raises if even a batch of one did not fit."""
        self._tuner.out_of_memory(batch)
