"""Runs the halves of a batch in turns: the model computes one while workers attend to the other."""

import contextlib
import copy
import threading
from collections.abc import Callable
from concurrent.futures import Executor
from typing import Any

import torch
from transformers import DynamicCache

from ..attention._worker import Answer
from ._attention_pass import Pass
from ._checkpoints import CheckpointedCache

# The batch's dimension in each argument that can be cut. Vision models have three or four sets of
# positions, stacked in front.
_BATCH_DIMENSIONS = {
    "input_ids": -2,
    "inputs_embeds": -3,
    "attention_mask": -2,
    "position_ids": -2,
    "token_type_ids": -2,
    "mm_token_type_ids": -2,
}


def can_overlap(arguments: dict[str, Any], cache: Any) -> bool:
    """Whether the batch can be halved: the arguments and cache must have known batch axes."""
    first = cache.layers[0]
    if len(first.leases) < 2 or torch.is_grad_enabled():
        return False
    # A layer that leaves the cache unused may keep its state on the model.
    if not all(layer.sent for layer in cache.layers):
        return False
    for name, value in arguments.items():
        if isinstance(value, torch.Tensor):
            dimension = _BATCH_DIMENSIONS.get(name)
            if dimension is None or value.dim() < -dimension:
                return False
            if value.shape[dimension] not in (1, len(first.leases)):
                return False
        elif value is not cache and not isinstance(value, (int, float, str, type(None))):
            return False
    return type(cache).update in (DynamicCache.update, CheckpointedCache.update) and not any(
        isinstance(value, torch.Tensor) for value in vars(cache).values()
    )


def run_halves(
    run_pass: Callable[[Pass, dict[str, Any]], Any],
    passes: list[Pass],
    arguments: dict[str, Any],
    cache: Any,
    other_thread: Executor,
) -> Any:
    rows, device = len(cache.layers[0].leases), cache.layers[0].tail.device
    halves = [list(range(rows // 2)), list(range(rows // 2, rows))]
    caches, turn = [copy.copy(cache) for _ in halves], threading.Lock()
    # These settings are thread-local, so they are passed on to the other thread.
    is_inference = torch.is_inference_mode_enabled()
    cast = torch.get_autocast_dtype(device.type), torch.is_autocast_enabled(device.type)
    stream = torch.cuda.current_stream(device) if device.type == "cuda" else None

    def wait(waiting: Callable[[], Answer]) -> Answer:
        turn.release()
        try:
            return waiting()
        finally:
            turn.acquire()

    def run(side: int) -> Any:
        with (
            turn,
            torch.inference_mode(is_inference),
            torch.no_grad(),
            torch.autocast(device.type, *cast),
            stream or contextlib.nullcontext(),
        ):
            caches[side].layers = [layer.rows(halves[side]) for layer in cache.layers]
            own = {
                name: caches[side] if value is cache else _half(name, value, side)
                for name, value in arguments.items()
            }
            passes[side].wait = wait
            return run_pass(passes[side], own)

    def joined(first: Any, second: Any) -> Any:
        if first is caches[0]:
            return cache
        if isinstance(first, dict):
            return type(first)(**{name: joined(first[name], second[name]) for name in first})
        if isinstance(first, (tuple, list)):
            return type(first)(map(joined, first, second))
        if isinstance(first, torch.Tensor):
            return torch.cat([first, second])
        return first

    later = other_thread.submit(run, 1)
    try:
        output = run(0)
    finally:
        other = later.result()
    for layer, *parts in zip(cache.layers, *(own.layers for own in caches), strict=True):
        layer.join(parts)
    return joined(output, other)


def _half(name: str, value: Any, side: int) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    dimension = _BATCH_DIMENSIONS[name]
    rows = value.shape[dimension]
    if rows == 1:
        return value
    return value.tensor_split([rows // 2], dimension)[side]
