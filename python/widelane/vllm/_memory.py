"""What a worker on a GPU allocates at start-up, so that no request has to wait for it."""

import os
import time
from dataclasses import replace
from typing import Any

import torch
from vllm.logger import init_logger

from .. import OutOfMemoryError, Store, pinned_memory, reserve_pinned, set_staging_limit
from ..engine import PagedCache, PagedPrefix, Prefix, parse_size, stage_outside_torch
from ._pages import Pages
from ._settings import Settings

_log = init_logger("vllm.widelane")
#: vLLM fills the card, and leaves 512 MiB for all allocations outside torch. Ours take half.
_STAGING_BYTES = 256 << 20
#: What the store opens if no tier is named.
_DEFAULT_RAM_BYTES = 2 << 30
#: A full tier leaves gaps between its chunks.
_GAP_SHARE = 1 / 16
_WARM_UP_TOKENS = 64


def prepare(settings: Settings, store: Store, pages: Pages) -> None:
    """Runs before vLLM measures the card's free memory, which then allows for what this loads."""
    stage_outside_torch()
    if "WIDELANE_STAGING_LIMIT" not in os.environ:
        set_staging_limit(_STAGING_BYTES)
    _pin_ram_tiers(settings, pages.device)
    _load_kernels(store, pages)


def bytes_to_pin(tiers: list[str], most: int) -> int:
    """Room for the ram tiers, and for the chunks that are on their way."""
    named = (tier.partition(":") for tier in tiers)
    sizes = [
        parse_size("a ram tier", size) for kind, _, size in named if kind.strip().lower() == "ram"
    ]
    held = sum(sizes) if tiers else _DEFAULT_RAM_BYTES
    return min(int(held * (1 + _GAP_SHARE)) + _STAGING_BYTES, most)


def _pin_ram_tiers(settings: Settings, device: torch.device) -> None:
    """Pinning holds up the launches of every thread, so during service it would stall the model."""
    from vllm.utils.cpu_resource_utils import get_available_memory

    started, pool = time.perf_counter(), pinned_memory()
    available = int(0.8 * get_available_memory() / _ranks_here(settings.config.parallel_config))
    size = bytes_to_pin(settings.tiers, min(available, pool.limit - pool.in_use))
    try:
        reserve_pinned(size, device)
    except OutOfMemoryError as error:
        _log.warning("Widelane pins memory as it goes, which slows new prompts down: %s", error)
    else:
        _log.info("Widelane pinned %.1f GiB in %.1f s", size / 2**30, time.perf_counter() - started)


def _ranks_here(parallel: Any) -> int:
    return int(parallel.local_world_size * max(parallel.data_parallel_size_local, 1))


def _load_kernels(store: Store, pages: Pages) -> None:
    """Saves and loads a few blank tokens, which puts the kernels and the profile on the card."""
    layers = [
        replace(layer, keys=_blank(layer.keys), values=_blank(layer.values), group=0)
        for layer in pages.layers
    ]
    prefix = Prefix("warm-up", [0] * _WARM_UP_TOKENS)
    parts = [PagedPrefix(prefix, PagedCache(layers, widens_float8=True), [[0]])] if layers else []
    with Store("ram:1GiB", store.codec, profile=store.profile, chunk_tokens=_WARM_UP_TOKENS) as own:
        own.save_async(parts).result()
        own.load_async(parts).result()


def _blank(pool: torch.Tensor | None) -> torch.Tensor | None:
    return (
        None if pool is None else pool.new_zeros(1, pool.shape[1], _WARM_UP_TOKENS, pool.shape[3])
    )
