"""The connector's options, and what the scheduler and the workers both read from vLLM's config."""

import difflib
import json
from typing import Any

from .._arguments import parse_codec, parse_integer
from .._native import Error
from .._store import Store, hiding_passwords
from ._gpu_tier import on_card
from ._packing import is_packed_by_config
from ._support import check_engine, specs_of, window_of

_KEYS = ("tiers", "codec", "profile", "chunk_tokens", "write_buffer", "timeout", "policy")


class Settings:
    @hiding_passwords
    def __init__(self, config: Any, cache: Any) -> None:
        self.config = config
        transfer = config.kv_transfer_config
        _check_transfer(transfer)
        self.specs = specs_of(cache)
        check_engine(config)
        spec = next(iter(self.specs.values()))
        self.block_tokens: int = spec.block_size
        #: The window's size if all layers drop old tokens and vLLM frees their blocks, or else
        #: None.
        self.window = window_of(cache.kv_cache_groups[0], spec)
        self.is_packed = is_packed_by_config(config, self.block_tokens)
        self.name = str(config.model_config.model).rstrip("/").rpartition("/")[2]

        self._options = dict(transfer.kv_connector_extra_config or {})
        self._options.pop("tiers", None)
        self.tiers = tiers_of(transfer)
        self.has_pool = any("://" in tier for tier in self.tiers)
        self.policy = self._options.pop("policy", "auto")
        if self.policy not in ("auto", "fetch"):
            raise Error(f'policy is "auto" or "fetch", not {self.policy!r}')
        self.chunk_tokens = self._options["chunk_tokens"] = self._chunk_tokens()
        self.codec = parse_codec(self._options.get("codec", "lossless"), -1)
        self.saves: bool = transfer.is_kv_producer

    def open_store(self, kind: type[Store], gpu: int | None = None) -> Store:
        return kind([on_card(tier, gpu or 0) for tier in self.tiers], **self._options)

    def _chunk_tokens(self) -> int:
        block = self.block_tokens
        asked = self._options.get("chunk_tokens", 256 + -256 % block)
        size = parse_integer("chunk_tokens", asked, 16, 65536)
        if size % block:
            raise Error(f"chunk_tokens must be a multiple of the block size, {block}")
        if self.window is None:
            return size
        # A chunk can be saved only if its first block is still there when its last is computed.
        return min(size, max(self.window - self.window % block, 16 + -16 % block))


def tiers_of(transfer: Any) -> list[str]:
    tiers = (transfer.kv_connector_extra_config or {}).get("tiers", [])
    if isinstance(tiers, str):
        return [tiers]
    if not isinstance(tiers, list) or not all(isinstance(tier, str) for tier in tiers):
        raise Error('tiers must be a list of strings, such as ["ram:8GiB", "disk:/var/kv"]')
    return tiers


def _check_transfer(transfer: Any) -> None:
    extra = transfer.kv_connector_extra_config or {}
    for key in extra.keys() - set(_KEYS):
        nearest = difflib.get_close_matches(key, _KEYS, 1) or _KEYS
        raise Error(f"kv_connector_extra_config has no key {key!r}; try {', '.join(nearest)}")
    if transfer.kv_load_failure_policy != "recompute":
        flag = {
            "kv_connector": "WidelaneConnector",
            "kv_connector_module_path": "widelane.vllm",
            "kv_role": transfer.kv_role,
            "kv_load_failure_policy": "recompute",
        }
        rest = " and your kv_connector_extra_config" if extra else ""
        raise Error(
            f"kv_load_failure_policy is {transfer.kv_load_failure_policy!r}, so an evicted chunk "
            f"would fail its request. Use --kv-transfer-config '{json.dumps(flag)}'{rest}"
        )
