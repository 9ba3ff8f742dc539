"""Puts a model's attention on workers."""

import atexit
import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from .._arguments import parse_codec, parse_integer, parse_seconds
from .._errors import raises_error, wrong_type
from .._native import Error
from ..attention._pool import WorkerPool
from ._attention_check import examine
from ._attention_decoder import WrappedDecoder
from ._attention_pass import PassConfig
from ._model import Model, check_model, name_of

__all__ = ["OffloadedAttention", "examine", "offload_attention"]


@raises_error
def offload_attention(
    model: Model,
    workers: Sequence[str] = ("cpu",),
    codec: str = "raw",
    *,
    local_tokens: int = 0,
    share: str | None = None,
    overlap: bool = False,
    capacity: int | str | None = None,
    timeout: float | str = 60,
    group: Any = None,
) -> "OffloadedAttention":
    """Keeps the model's KV caches on `workers`, which answer its queries.

    A worker is "cpu" or "cuda:N", with up to `capacity` of that memory, or "rank:N", which runs
    `widelane.attention.serve()`. They `share` the "heads" or the "requests". The newest
    `local_tokens` stay with the model. With `overlap`, the halves of a batch take turns, so that
    the model computes one while the workers attend to the other. `generate` works as before.
    """
    check_model(model)
    names = [workers] if isinstance(workers, str) else list(workers)
    if not names or not all(isinstance(name, (str, torch.device)) for name in names):
        raise wrong_type("workers", 'a list such as ["cpu", "rank:1"]', workers)
    names = [str(name).strip().lower() for name in names]
    if any(name != "cpu" and names.count(name) > 1 for name in names):
        raise Error("a worker is named twice")
    parsed = parse_codec(codec, -1)
    if not parsed.knows_size:
        raise Error(f"workers attend over raw or fixed:BITS, and not {parsed.spec}")
    if share not in (None, "heads", "requests"):
        raise Error(f'share is "heads" or "requests", not {share!r}')
    local = parse_integer("local_tokens", local_tokens, 0, 1 << 24)
    seconds = parse_seconds("timeout", timeout)
    heads, _ = examine(model, needs_strips=parsed.is_lossy)
    by_heads = share == "heads" or (share is None and heads >= len(names))
    pool = WorkerPool(names, parsed, by_heads, capacity, seconds, group)
    return OffloadedAttention(model, pool, (parsed.spec,) * parsed.is_lossy, local, overlap)


class OffloadedAttention:
    """What `offload_attention` returns. A `with` block detaches it."""

    def __init__(
        self, model: Model, pool: WorkerPool, lossy: tuple[str, ...], local: int, overlap: bool
    ) -> None:
        self._pool, self._undo = pool, contextlib.ExitStack()
        self._undo.callback(pool.close)
        pass_config = PassConfig(name_of(model), pool, bool(lossy))
        decoder = WrappedDecoder(model, pass_config, lossy, local, overlap)
        self._undo.enter_context(decoder.installed(spares_checks=True))
        model.get_decoder().widelane_attention = self
        self._undo.callback(delattr, model.get_decoder(), "widelane_attention")
        atexit.register(self.detach)

    @property
    def link_bytes(self) -> int:
        """The bytes sent to the workers and received from them so far."""
        return sum(queue.bytes for queue in self._pool.queues)

    @property
    def held_bytes(self) -> list[int]:
        """The bytes of KV that each worker holds."""
        self._pool.drain()
        return [queue.worker.held_bytes for queue in self._pool.queues]

    def detach(self) -> None:
        """Leaves the model as it was, and ends the workers. Their caches cannot be used again."""
        atexit.unregister(self.detach)
        self._undo.close()

    def __enter__(self) -> "OffloadedAttention":
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()
