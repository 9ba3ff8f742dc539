"""What a check is, and what can come of it."""

import enum
from dataclasses import dataclass, field
from typing import Any


class Status(str, enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    SKIPPED = "skipped"

    @property
    def word(self) -> str:
        """As people read it, with a failure in capitals."""
        return "FAILED" if self is Status.FAILED else str(self.value)


@dataclass(frozen=True)
class Check:
    title: str
    #: One device or several, each "cpu" or "cuda:N".
    devices: tuple[str, ...]

    @property
    def place(self) -> str:
        return ", ".join(self.devices)


@dataclass(frozen=True)
class Outcome:
    """Everything in it is published, so it never holds the text of an error: see `redaction`."""

    status: Status
    #: The measurements, or the reason for a failure or a skip.
    detail: str
    #: What the check learnt about its card.
    card: dict[str, Any] = field(default_factory=dict)


class Verdict(Exception):
    """Ends a check early. Its message is published, so it holds only our own words and numbers."""

    status: Status

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.status, str(self))


class Skipped(Verdict):
    status = Status.SKIPPED


class Failed(Verdict):
    status = Status.FAILED


def require(holds: bool, fault: str) -> None:
    if not holds:
        raise Failed(fault)


def fixed_error_limit(codec: str) -> float:
    """A limit on the relative error of `fixed:BITS` on normally distributed values.

    The codec's own error is 1.4 to 1.7 times 2**-BITS.
    """
    return 2.2 * 0.5 ** int(codec.removeprefix("fixed:"))
