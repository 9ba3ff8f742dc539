"""Room for a gpu tier, on a card that vLLM would fill with its own KV cache."""

import math
import re
from typing import Any

import torch
from vllm.logger import init_logger
from vllm.platforms import current_platform

from .. import Error
from ..engine import parse_size

_log = init_logger("vllm.widelane")
_GPU_TIER = re.compile(r"\s*gpu:(?:(\d+):)?(.*)", re.IGNORECASE)
#: For the CUDA context and the store's buffers, which vLLM does not count.
_UNCOUNTED_BYTES = 2 << 30
#: The most that Widelane sets. It is vLLM's own default where it cannot measure its needs.
_MOST_UTILIZATION = 0.92


def on_card(tier: str, card: int) -> str:
    """Adds the worker's own card to a gpu tier that names none."""
    if (found := _GPU_TIER.fullmatch(tier)) and not found[1]:
        return f"gpu:{card}:{found[2]}"
    return tier


def leave_room(cache_config: Any, tiers: list[str]) -> None:
    """Lowers vLLM's share of each card by the tier's size, unless the user has set that share."""
    chosen = ("gpu_memory_utilization", "kv_cache_memory_bytes", "num_gpu_blocks_override")
    size = _bytes_on(None, tiers)
    if not size or any(getattr(cache_config, name) is not None for name in chosen):
        return
    share = min(_share_beside(size, current_platform.get_device_total_memory()), _MOST_UTILIZATION)
    cache_config.gpu_memory_utilization = share
    _log.info("Widelane sets gpu_memory_utilization to %.2f, to leave room for its gpu tier", share)


def check_room(device: torch.device, tiers: list[str], activation_bytes: int) -> None:
    """Raises if the gpu tier does not fit.

    A tier fills gradually, so without this check the model would run out of memory much later.
    """
    if not (size := _bytes_on(device.index, tiers)):
        return
    free, total = torch.cuda.mem_get_info(device)
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    if size > (room := max(free - max(activation_bytes - cached, 0), 0)):
        raise Error(
            f"the gpu tier needs {size / 2**30:.1f} GiB, and vLLM has left {room / 2**30:.1f} GiB "
            f"of {device} free. Make the tier or vLLM's KV cache smaller: on a card of its own, "
            f"use --gpu-memory-utilization {_share_beside(size, total):.2f}"
        )


def _bytes_on(card: int | None, tiers: list[str]) -> int:
    found = filter(None, map(_GPU_TIER.fullmatch, tiers))
    return sum(parse_size("a gpu tier", each[2]) for each in found if each[1] in (None, str(card)))


def _share_beside(size: int, total: int) -> float:
    share = math.floor(100 * (1 - (size + _UNCOUNTED_BYTES) / total)) / 100
    if share <= 0:
        raise Error(f"a gpu tier of {size / 2**30:.1f} GiB leaves no room on the card for a model")
    return share
