"""Wraps a model's decoder, so that its passes keep their cache on workers."""

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from transformers import Cache, cache_utils

from .._errors import wrong_type
from .._native import Error
from ._attended import AttendedLayer
from ._attention_overlap import can_overlap, run_halves
from ._attention_pass import Pass, PassConfig, note_update, rerouting, running
from ._model import CACHE_KEYWORDS, Model, name_of, new_cache
from ._offloaded import OffloadedCache
from ._undisturbed import is_checking

# These layers hold nothing but keys and values. A subclass may hold more.
_PLAIN_LAYERS = (
    cache_utils.DynamicLayer,
    cache_utils.DynamicSlidingWindowLayer,
    cache_utils.StaticLayer,
    cache_utils.StaticSlidingWindowLayer,
)


def decoder_of(model: Model) -> Any:
    """In some models `get_decoder` gives the output layer, which takes no cache."""
    for module in (model.get_decoder(), model.base_model):
        if hasattr(module, "config") and _keywords_of(module.forward):
            return module
    raise Error(f"{name_of(model)} takes no KV cache, so there is nothing to put on workers")


def _keywords_of(forward: Any) -> list[str]:
    return [name for name in CACHE_KEYWORDS if name in inspect.signature(forward).parameters]


class WrappedDecoder:
    def __init__(
        self,
        model: Model,
        pass_config: PassConfig,
        lossy: tuple[str, ...],
        local: int,
        overlap: bool,
    ) -> None:
        self._model, self._pass_config, self._lossy, self._local = model, pass_config, lossy, local
        self._decoder = decoder_of(model)
        self._forward = self._decoder.forward
        self._names = list(inspect.signature(self._forward).parameters)
        self._keyword = _keywords_of(self._forward)[0]
        self._overlaps = overlap and not _has_dynamic_rope(self._decoder)
        self._other_half = ThreadPoolExecutor(1)
        # A pass changes the attention implementation of the whole model, so passes run one at a
        # time.
        self._lock = threading.RLock()

    @contextlib.contextmanager
    def installed(self, spares_checks: bool = False) -> Iterator[None]:
        """Replaces the decoder's `forward` while the context is open.

        With `spares_checks`, the passes that verify a dump or a prefix use the model's own
        attention.
        """
        decoder, was_wrapped = self._decoder, "forward" in vars(self._decoder)

        # torch.compile cannot trace a pass that talks to workers, so it skips the decoder.
        run = torch.compiler.disable(self._run)

        @functools.wraps(self._forward)
        def forward(*args: Any, **kwargs: Any) -> Any:
            with self._lock:
                if spares_checks and is_checking():
                    with running(None):
                        return self._forward(*args, **kwargs)
                return run(kwargs | dict(zip(self._names, args, strict=False)))

        decoder.forward = forward
        try:
            with self._other_half:
                yield
        finally:
            if was_wrapped:
                decoder.forward = self._forward
            else:
                del decoder.forward

    def _run(self, arguments: dict[str, Any]) -> Any:
        config = self._decoder.config
        given = [arguments.pop(name, None) for name in CACHE_KEYWORDS]
        caches = [cache for cache in given if cache is not None]
        if len(caches) > 1:
            raise Error("the cache is given twice, under two names")
        uses_cache = arguments.get("use_cache")
        if uses_cache is None:
            uses_cache = getattr(config, "use_cache", False)
        if not caches and not uses_cache:
            with running(None):
                return self._forward(**arguments)
        if self._model.training and torch.is_grad_enabled():
            raise Error("gradients do not pass through workers: detach, or pass use_cache=False")
        mask = arguments.get("attention_mask")
        if mask is not None and (not isinstance(mask, torch.Tensor) or mask.dim() != 2):
            raise Error(
                "workers take attention_mask as [batch, tokens], and compute no other mask, such "
                "as the one in which a vision model lets a picture's tokens see each other"
            )
        cache = arguments[self._keyword] = caches[0] if caches else new_cache(self._model)
        before = self._take_over(cache)
        back_end = config._attn_implementation or "eager"
        passes = [Pass(self._pass_config, back_end, arguments)]
        try:
            with rerouting(config):
                if self._overlaps and can_overlap(arguments, cache):
                    passes.append(Pass(self._pass_config, back_end, arguments))
                    return run_halves(self._run_pass, passes, arguments, cache, self._other_half)
                return self._run_pass(passes[0], arguments)
        except BaseException:
            if any(each.has_attended for each in passes):
                # Some layers have the new tokens and others do not, so the cache is unusable. Free
                # its pages on the workers.
                cache.reset()
                cache.widelane_failed = True
            else:
                passes[0].undo_update()
                vars(cache).update(before)
            raise

    def _run_pass(self, current: Pass, arguments: dict[str, Any]) -> Any:
        with running(current):
            output = self._forward(**arguments)
        current.check_attended()
        return output

    def _take_over(self, cache: Any) -> dict[str, Any]:
        """Replaces the cache's layers by layers on the workers, and returns the old attributes."""
        if not isinstance(cache, Cache):
            raise wrong_type("the cache", "a transformers Cache", cache)
        if getattr(cache, "widelane_failed", False):
            raise Error("this cache was emptied by a failure")
        if isinstance(cache, OffloadedCache) or not hasattr(cache, "layers"):
            raise Error(f"workers cannot take over an {type(cache).__name__}: pass a DynamicCache")
        if cache.layers and all(isinstance(layer, AttendedLayer) for layer in cache.layers):
            return {}
        sources = list(cache.layers)
        if cache.layer_class_to_replicate is not None:
            # A cache made without a config gets each layer when that is first used.
            missing = len(new_cache(self._model).layers) - len(sources)
            sources += [cache.layer_class_to_replicate() for _ in range(missing)]
        layers = [self._layer_like(index, source) for index, source in enumerate(sources)]
        lossy = getattr(cache, "widelane_lossy", ())
        before = {"layers": cache.layers, "offloading": cache.offloading, "widelane_lossy": lossy}
        vars(cache).update(layers=layers, offloading=False, widelane_lossy=(*lossy, *self._lossy))
        return before

    def _layer_like(self, index: int, source: Any) -> AttendedLayer:
        if type(source) not in _PLAIN_LAYERS:
            raise Error(
                f"layer {index} of the cache is a {type(source).__name__}, and workers hold only "
                "the keys and values of full and sliding layers"
            )
        window = int(source.get_max_length()) if source.is_sliding else None
        layer = AttendedLayer(self._pass_config.pool, index, window, self._local)
        layer.record_past = getattr(source, "record_past", False)
        if seen := int(source.get_seq_length()):
            # A static layer has unused room after its tokens, which is cut off. Tokens that a
            # window has dropped are padded with zeros, which are never read.
            held = [t[:, :, :seen].to(source.device) for t in (source.keys, source.values)]
            dropped = (0, 0, seen - held[0].shape[2], 0)
            layer.update(*(torch.nn.functional.pad(tensor, dropped) for tensor in held))
        layer.on_update = note_update
        return layer


def _has_dynamic_rope(decoder: torch.nn.Module) -> bool:
    """Dynamic RoPE frequencies depend on the batch's longest row, so such a batch cannot be cut."""
    kinds = str([getattr(module, "rope_type", None) for module in decoder.modules()])
    return "dynamic" in kinds or "longrope" in kinds
