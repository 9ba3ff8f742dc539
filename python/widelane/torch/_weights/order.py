"""Learns the order in which streamed weights are used, by watching."""

from collections import Counter
from typing import NamedTuple

# A weight's later uses share this number, which bounds the table where no call's start is seen.
_MOST_REPEATS = 256


class Use(NamedTuple):
    """`earlier` counts the weight's uses in this call, as it may be tied or in a repeated block."""

    weight: int
    earlier: int


class _Guess(NamedTuple):
    use: Use
    is_trusted: bool


class Order:
    """Expects each use to be followed by what followed it last time.

    A guess that has just proved wrong is withheld until it repeats. So what depends on the input,
    such as a choice among experts, does not fill the link with weights that nobody needs.
    """

    def __init__(self) -> None:
        self._call = -1
        self._counts: Counter[int] = Counter()
        self._last: Use | None = None
        self._after_use: dict[Use, _Guess] = {}
        self._after_weight: dict[int, _Guess] = {}

    def observe(self, weight: int, call: int) -> Use:
        if call != self._call:
            self._call = call
            self._counts.clear()
        use = Use(weight, min(self._counts[weight], _MOST_REPEATS))
        self._counts[weight] += 1
        if (last := self._last) is not None:
            self._after_use[last] = _revised(self._after_use.get(last), use)
            self._after_weight[last.weight] = _revised(self._after_weight.get(last.weight), use)
        self._last = use
        return use

    def after(self, use: Use) -> Use | None:
        guess = self._after_use.get(use) or self._after_weight.get(use.weight)
        return guess.use if guess is not None and guess.is_trusted else None


def _revised(guess: _Guess | None, use: Use) -> _Guess:
    return _Guess(use, guess is None or guess.use.weight == use.weight)
