"""Knows when the workers must check their weights, and which version they last found."""

from collections.abc import Collection
from typing import Any

from ._checkpoint import hash_of
from ._messages import Greeting, Progress


class WeightsWatch:
    def __init__(self) -> None:
        #: Empty while the weights in memory are the checkpoint's.
        self.version = ""
        #: Sequence numbers of the checks: the last one needed, the last sent and the last answered.
        self._due = self._sent = self._done = 0
        self._is_wanted = self._can_check = self._had_cached_blocks = False

    @property
    def is_known(self) -> bool:
        return self._done == self._due

    def ask(self) -> bool:
        """Whether the version is known. If it is not, the next step checks it.

        Call it only on behalf of a request, because the workers are then awake and have their
        weights.
        """
        self._is_wanted = self._sent < self._due
        return self.is_known

    def take_order(self) -> int:
        """The number of the check that this step must make, or 0."""
        if not self._is_wanted:
            return 0
        self._is_wanted, self._sent = False, self._due
        return self._sent

    def doubt(self) -> None:
        self._due += 1
        self._is_wanted = False

    def take_handshakes(self, greetings: list[Greeting]) -> None:
        """Workers repeat the handshake when they wake, and weights often change during a sleep."""
        if self._can_check:
            self.doubt()
        self._can_check = all(each.can_check_weights for each in greetings)

    def watch_prefix_cache(self, pool: Any) -> None:
        """Whoever changes the weights empties vLLM's cache, but by default no connector is told."""
        has_blocks = len(pool.cached_block_hash_to_block) > 0
        if self._had_cached_blocks and not has_blocks and self._can_check:
            self.doubt()
        self._had_cached_blocks = has_blocks

    def learn(self, workers: Collection[Progress]) -> None:
        checks = {each.check for each in workers}
        if len(checks) == 1 and (check := checks.pop()) > self._done:
            versions = sorted({each.version for each in workers})
            self._done, self.version = check, hash_of(versions) if any(versions) else ""
