"""The connector's options, and what the scheduler and the workers both read from vLLM's config."""

import difflib
import math
import re
from typing import Any

from .. import Error, Store
from ..engine import hiding_passwords
from ._gpu_tier import on_card
from ._kinds import RECURRENT, is_recurrent, kinds_of, specs_of
from ._lockstep import is_in_lockstep
from ._packing import is_packed_by_config
from ._support import check_engine, check_recurrent_layers

_KEYS = ("tiers", "codec", "profile", "chunk_tokens", "write_buffer", "timeout", "policy")


class Settings:
    @hiding_passwords
    def __init__(self, config: Any, cache: Any) -> None:
        self.config = config
        transfer = config.kv_transfer_config
        self._options = dict(transfer.kv_connector_extra_config or {})
        for key in self._options.keys() - set(_KEYS):
            nearest = difflib.get_close_matches(key, _KEYS, 1) or _KEYS
            raise Error(f"kv_connector_extra_config has no key {key!r}; try {', '.join(nearest)}")
        self.kinds = kinds_of(cache)
        if self.kinds[-1].name == RECURRENT:
            check_recurrent_layers(config)
        check_engine(config)

        groups = [specs_of(group) for group in cache.kv_cache_groups]
        #: Each layer's spec and the number of its group, by the layer's name.
        self.specs = {name: spec for specs in groups for name, spec in specs.items()}
        self.group_of = {name: number for number, specs in enumerate(groups) for name in specs}
        self.attention_specs = {n: spec for n, spec in self.specs.items() if not is_recurrent(spec)}
        sizes = (zip(kind.groups, kind.block_sizes, strict=True) for kind in self.kinds)
        #: The tokens in a block of each group.
        self.block_sizes = [size for _, size in sorted(each for some in sizes for each in some)]
        #: vLLM's own hits end at multiples of this. It is less than a block only if the user asks.
        self.hit_alignment: int = getattr(cache, "cache_hit_alignment_tokens", None) or math.lcm(
            *self.block_sizes
        )
        self.is_packed = is_packed_by_config(config, min(self.block_sizes))
        self.is_in_lockstep = is_in_lockstep(config.parallel_config)
        self.name = model_name_of(str(config.model_config.model))

        self._options.pop("tiers", None)
        self.tiers = tiers_of(transfer)
        self.has_pool = any("://" in tier for tier in self.tiers)
        self.policy = self._options.pop("policy", "auto")
        if self.policy not in ("auto", "fetch"):
            raise Error(f'policy is "auto" or "fetch", not {self.policy!r}')
        self.saves: bool = transfer.is_kv_producer

    def open_store(self, gpu: int | None = None, mirrors_memory_tiers: bool = False) -> Store:
        tiers = [on_card(tier, gpu or 0) for tier in self.tiers]
        return Store(tiers, **self._options, mirrors_memory_tiers=mirrors_memory_tiers)


def model_name_of(model: str) -> str:
    """The last part of a hub name or a path. Offline, vLLM turns a hub name into a cache path."""
    cached = re.search(r"/models--(?:[^/]+?--)?([^/]+)/snapshots/[^/]+/?$", model)
    return cached[1] if cached else model.rstrip("/").rpartition("/")[2]


def tiers_of(transfer: Any) -> list[str]:
    tiers = (transfer.kv_connector_extra_config or {}).get("tiers", [])
    if isinstance(tiers, str):
        return [tiers]
    if not isinstance(tiers, list) or not all(isinstance(tier, str) for tier in tiers):
        raise Error('tiers must be a list of strings, such as ["ram:8GiB", "disk:/var/kv"]')
    return tiers
