"""A store's counters in vLLM's log, and on its /metrics page."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from .. import Store

_SERIES = re.compile(r"^widelane_store_(\S+) (\d+)$", re.MULTILINE)


@dataclass
class Statistics(KVConnectorStats):
    """`data` holds each counter's increase, under names such as 'hit_tokens_total{tier="ram"}'."""

    def reset(self) -> None:
        self.data: dict[str, int] = {}

    def aggregate(self, other: "Statistics") -> "Statistics":
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, int]:
        return {series.replace("_total", ""): gain for series, gain in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


class Meter:
    def __init__(self, store: Store, left_out: tuple[str, ...]) -> None:
        """Series that start with any of `left_out` are counted elsewhere."""
        self._store, self._left_out = store, left_out
        self._text, self._counts = "", Counter[str]()

    def take(self, asked_tokens: int = 0) -> Statistics | None:
        """Returns the counters' increases since the last call, or None if there are none.

        The scheduler supplies `asked_tokens`, because the store would count each of a request's
        lookups.
        """
        if (text := self._store.metrics()) == self._text:
            return None
        counts = Counter(
            {s: int(n) for s, n in _SERIES.findall(text) if not s.startswith(self._left_out)}
        )
        counts["asked_tokens_total"] = asked_tokens
        gains, self._text, self._counts = counts - self._counts, text, counts
        return Statistics(dict(gains)) if gains else None


class Exporter(KVConnectorPromMetrics):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._counters: dict[str, Any] = {}

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for series, gain in transfer_stats_data.items():
            name = series.partition("_total")[0]
            labels = dict(re.findall(r'(\w+)="([^"]*)"', series))
            if name not in self._counters:
                names = [*self._labelnames, *labels]
                self._counters[name] = self._counter_cls(
                    f"widelane_store_{name}", "Of Widelane's store.", names
                )
            self._counters[name].labels(
                *self.per_engine_labelvalues[engine_idx], *labels.values()
            ).inc(gain)
