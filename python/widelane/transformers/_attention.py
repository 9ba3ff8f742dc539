"""Puts a model's attention on workers."""

import atexit
import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .._arguments import parse_codec, parse_integer, parse_seconds
from .._errors import raises_error, wrong_type
from .._native import Error
from .._torch import LOSSY_DTYPES
from ..attention._crew import Crew
from ..attention._worker import Answer
from ._attended import AttendedLayer
from ._dump import LOSSY_MARK
from ._layers import is_latent, take_apart
from ._model import Model, check_model, evaluating, name_of, new_cache, prefill, text_config
from ._offloaded import OffloadedCache

_NAME = "widelane"
_UNSUPPORTED = {
    "softcap": "soft caps",
    "s_aux": "sinks",
    "position_bias": "a position bias",
    "alibi": "ALiBi",
}


class _Pass(threading.local):
    """The forward pass on this thread."""

    attend: Callable[..., torch.Tensor] | None = None
    layer: Any = None


_pass = _Pass()


def _attention(
    module: Any, query: torch.Tensor, key: Any, value: Any, mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    if _pass.attend is None:
        # A module that shares the config, outside the model's own pass.
        return sdpa_attention_forward(module, query, key, value, mask, **options)
    return _pass.attend(query, key, value, options).transpose(1, 2), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, lambda *_, **__: None)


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
    if not (parsed.is_raw or parsed.spec.startswith("fixed")):
        raise Error(f"workers attend over raw or fixed:BITS, and not {parsed.spec}")
    if share not in (None, "heads", "requests"):
        raise Error(f'share is "heads" or "requests", not {share!r}')
    local = parse_integer("local_tokens", local_tokens, 0, 1 << 24)
    seconds = parse_seconds("timeout", timeout)
    heads, _ = examine(model, needs_strips=parsed.is_lossy)
    by_heads = share == "heads" or (share is None and heads >= len(names))
    crew = Crew(names, parsed, by_heads, capacity, seconds, group)
    return OffloadedAttention(model, crew, (parsed.spec,) * parsed.is_lossy, local, overlap)


class OffloadedAttention:
    """What `offload_attention` returns. A `with` block detaches it."""

    def __init__(
        self, model: Model, crew: Crew, lossy: tuple[str, ...], local: int, overlap: bool
    ) -> None:
        self._model, self._crew, self._lossy, self._local, self._overlap = (
            model,
            crew,
            lossy,
            local,
            overlap,
        )
        self._decoder, self._config = model.get_decoder(), text_config(model)
        self._forward = self._decoder.forward
        self._names = list(inspect.signature(self._forward).parameters)
        self._undo = contextlib.ExitStack()
        self._undo.callback(crew.close)
        self._other_half = self._undo.enter_context(ThreadPoolExecutor(1))
        if "forward" in vars(self._decoder):
            self._undo.callback(setattr, self._decoder, "forward", self._forward)
        else:
            self._undo.callback(delattr, self._decoder, "forward")
        self._decoder.forward = functools.wraps(self._forward)(lambda *a, **k: self._run(*a, **k))  # noqa: PLW0108
        self._decoder.widelane_attention = self
        self._undo.callback(delattr, self._decoder, "widelane_attention")
        atexit.register(self.detach)

    @property
    def link_bytes(self) -> int:
        """What has gone to the workers and come back so far."""
        return sum(line.bytes for line in self._crew.lines)

    @property
    def held_bytes(self) -> list[int]:
        """By worker."""
        self._crew.settle()
        return [line.worker.held_bytes for line in self._crew.lines]

    def detach(self) -> None:
        """Leaves the model as it was, and ends the workers. Their caches cannot be used again."""
        atexit.unregister(self.detach)
        self._undo.close()

    def __enter__(self) -> "OffloadedAttention":
        return self

    def __exit__(self, *_: object) -> None:
        self.detach()

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        kwargs |= dict(zip(self._names, args, strict=False))
        cache, uses_cache = kwargs.get("past_key_values"), kwargs.get("use_cache")
        if cache is None and not (self._config.use_cache if uses_cache is None else uses_cache):
            return self._forward(**kwargs)
        if self._model.training and torch.is_grad_enabled():
            raise Error("gradients do not pass through workers: detach, or pass use_cache=False")
        cache = kwargs["past_key_values"] = self._adopted(
            new_cache(self._model) if cache is None else cache
        )
        mask = kwargs.get("attention_mask")
        if mask is not None and (not isinstance(mask, torch.Tensor) or mask.dim() != 2):
            raise Error("with offloaded attention, attention_mask must be [batch, tokens]")
        mask = None if mask is None or bool(mask.all()) else mask.bool().cpu()
        rows = len(cache.layers[0].leases)
        try:
            with _attending(self._config):
                if self._overlap and rows > 1 and cache.layers[0].sent:
                    return self._run_halves(kwargs, mask, rows)
                return self._run_part(kwargs, mask, None)
        except BaseException:
            # Its layers disagree now, and its pages are better used by others.
            cache.reset()
            cache.widelane_failed = True
            raise

    def _adopted(self, cache: Any) -> Any:
        if getattr(cache, "widelane_failed", False):
            raise Error("this cache was emptied by a failure")
        if cache.layers and all(
            getattr(layer, "crew", None) is self._crew for layer in cache.layers
        ):
            return cache
        if isinstance(cache, OffloadedCache):
            raise Error("workers cannot take over an OffloadedCache: pass a DynamicCache")
        given = take_apart(cache)
        own = take_apart(new_cache(self._model))
        layers = [
            AttendedLayer(self._crew, i, layer.window, self._local) for i, layer in enumerate(own)
        ]
        for layer, old in zip(layers, given, strict=False):
            if old.seen > 0:
                # What a window has forgotten will never be looked at.
                gone = (0, 0, old.seen - old.tensors["keys"].shape[2], 0)
                layer.update(
                    *(torch.nn.functional.pad(old.tensors[n], gone) for n in ("keys", "values"))
                )
        for layer, old in zip(layers, cache.layers, strict=False):
            layer.record_past = getattr(old, "record_past", False)
        for layer in layers:
            layer.on_update = lambda updated: setattr(_pass, "layer", updated)
        cache.layers, cache.offloading = layers, False
        setattr(cache, LOSSY_MARK, (*getattr(cache, LOSSY_MARK, ()), *self._lossy))
        return cache

    def _run_part(self, kwargs: dict[str, Any], mask: torch.Tensor | None, wait: Any) -> Any:
        def attend(
            query: torch.Tensor, _key: Any, _value: Any, options: dict[str, Any]
        ) -> torch.Tensor:
            layer: AttendedLayer = _pass.layer
            return layer.attend(
                query, mask, options.get("scaling") or query.shape[-1] ** -0.5, wait
            )

        _pass.attend = attend
        try:
            return self._forward(**kwargs)
        finally:
            _pass.attend = _pass.layer = None

    def _run_halves(self, kwargs: dict[str, Any], mask: torch.Tensor | None, rows: int) -> Any:
        cache, turn = kwargs["past_key_values"], threading.Lock()
        halves = [list(range(rows // 2)), list(range(rows // 2, rows))]
        caches = [copy.copy(cache) for _ in halves]
        kind = self._model.device.type
        is_inference, cast = (
            torch.is_inference_mode_enabled(),
            (torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)),
        )
        stream = torch.cuda.current_stream(self._model.device) if kind == "cuda" else None

        def wait(waiting: Callable[[], Answer]) -> Answer:
            turn.release()
            try:
                return waiting()
            finally:
                turn.acquire()

        def run(half: list[int], own: Any) -> Any:
            with (
                turn,
                torch.inference_mode(is_inference),
                torch.no_grad(),
                torch.autocast(kind, *cast),
                stream or contextlib.nullcontext(),
            ):
                own.layers = [layer.rows(half) for layer in cache.layers]
                given = {
                    n: v[half] if torch.is_tensor(v) and v.dim() > 1 and len(v) == rows else v
                    for n, v in kwargs.items()
                }
                return self._run_part(
                    given | {"past_key_values": own}, None if mask is None else mask[half], wait
                )

        later = self._other_half.submit(run, halves[1], caches[1])
        try:
            output = run(halves[0], caches[0])
        finally:
            other = later.result()
        for layer, *parts in zip(cache.layers, *(own.layers for own in caches), strict=True):
            layer.join(parts)
        for name, value in output.items():
            output[name] = cache if value is caches[0] else _joined(value, other[name])
        return output


def _joined(first: Any, second: Any) -> Any:
    if isinstance(first, tuple):
        return tuple(map(_joined, first, second))
    return torch.cat([first, second]) if torch.is_tensor(first) else first


@contextlib.contextmanager
def _attending(config: Any) -> Any:
    before, config._attn_implementation_internal = config._attn_implementation_internal, _NAME
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def examine(model: Model, needs_strips: bool) -> tuple[int, int]:
    """Runs two tokens, to see what its attention asks for.

    Returns its least number of KV heads, and the queries that each of them has.
    """
    config, name, cache = text_config(model), name_of(model), new_cache(model)
    if hasattr(model.get_decoder(), "widelane_attention"):
        raise Error(f"{name}'s attention is offloaded already")
    if is_latent(config):
        raise Error(f"{name} has latent attention (MLA), which workers do not compute")
    kinds = set(getattr(config, "layer_types", None) or ()) | {
        layer.kind for layer in take_apart(cache)
    }
    if others := kinds - {"full", "sliding", "full_attention", "sliding_attention"}:
        raise Error(f"{name} has {min(others)} layers, which workers do not compute")
    if getattr(config, "use_bidirectional_attention", None) or hasattr(
        model.config, "vision_config"
    ):
        raise Error(f"{name} can attend to later tokens or to pictures, which workers do not")
    heads: list[tuple[int, int]] = []

    def attend(
        query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, options: dict[str, Any]
    ) -> torch.Tensor:
        for option, feature in _UNSUPPORTED.items():
            if options.get(option) is not None:
                raise Error(f"{name}'s attention has {feature}, which workers do not compute")
        layer = cache.layers[min(len(heads), len(cache.layers) - 1)]
        if (
            key.shape != value.shape
            or not torch.equal(key, layer.keys)
            or len(heads) == len(cache.layers)
        ):
            raise Error(
                f"{name}'s layers share or change their cached keys, or have values unlike them"
            )
        if (
            key.dtype not in LOSSY_DTYPES
            or key.shape[3] > 512
            or (needs_strips and key.shape[3] % 64)
        ):
            raise Error(
                "workers take 16- or 32-bit heads of up to 512, under fixed a multiple of 64, "
                f"not {key.shape[3]} of {key.dtype}"
            )
        heads.append((key.shape[1], query.shape[1] // key.shape[1]))
        return query

    _pass.attend = attend
    try:
        if model._supports_attention_backend or model._can_set_attn_implementation():
            with _attending(config), evaluating(model):
                prefill(model, torch.tensor([1, 2]), cache)
    finally:
        _pass.attend = None
    if len(heads) != len(cache.layers) or not heads:
        raise Error(f"{name} does not use transformers' attention interface in every layer")
    return min(heads)
