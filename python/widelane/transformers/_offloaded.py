"""A cache that keeps its older tokens compressed in host memory."""

import contextvars
import copy
import inspect
from typing import Any

import torch
from transformers import Cache, GenerationMixin, cache_utils
from transformers.cache_utils import (
    DynamicLayer,
    DynamicSlidingWindowLayer,
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
    LinearAttentionLayer,
)

from .. import _native
from .._arguments import parse_size
from .._errors import raises_error
from .._fetch import offload_codec
from .._native import Codec, Error
from ._blocks import Block, Blocks, Prefetcher
from ._layers import is_latent, with_own_states
from ._model import Model, check_model, input_device, name_of, new_cache, takes, text_config
from ._undisturbed import undisturbed

# So many of the newest tokens stay raw. Those before them are coded once there are enough for
# their statistics to be worth their bytes.
_NEWEST, _LEAST_BLOCK = 32, 256
# These layers do not grow with the context, so they stay as transformers makes them.
_KEPT_LAYERS = (LinearAttentionLayer, getattr(cache_utils, "DummyLayer", None))
_HYBRID_LAYERS = (
    LinearAttentionAndFullAttentionLayer,
    LinearAttentionAndSlidingWindowAttentionLayer,
)
# A wrapper of `generate` may make an OffloadedCache for each call, that of a trial included.
_is_trying = contextvars.ContextVar("is_trying", default=False)


class OffloadedLayer(DynamicLayer):
    """Its tokens are those of `blocks`, and then the raw ones of `tails`."""

    def __init__(self, window: int | None, prefetchers: dict[torch.device, Prefetcher]) -> None:
        self.is_sliding, self.sliding_window = window is not None, window
        self.record_past = False
        self._prefetchers = prefetchers
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self.cumulative_length = 0
        self.blocks = Blocks()
        self.tails: list[torch.Tensor] = []
        #: The coded keys and values as part of autograd's graph, while they have gradients.
        self._traced: list[torch.Tensor] = []

    @property
    def keys(self) -> torch.Tensor | None:  # type: ignore[override]
        """All of them, fetched anew."""
        return self._whole(0) if self.is_initialized else None

    @property
    def values(self) -> torch.Tensor | None:  # type: ignore[override]
        return self._whole(1) if self.is_initialized else None

    @property
    def prefetcher(self) -> Prefetcher:
        if self.device not in self._prefetchers:
            self._prefetchers[self.device] = Prefetcher(self.device)
        return self._prefetchers[self.device]

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        self.tails = [t[:, :, :0].clone() for t in (key_states, value_states)]
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if key_states.dim() != 4 or key_states.shape[:3:2] != value_states.shape[:3:2]:
            raise Error(
                "OffloadedCache takes keys and values of [batch, heads, tokens, channels], not "
                f"{list(key_states.shape)} and {list(value_states.shape)}"
            )
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self._slide()
        if not torch.is_grad_enabled():
            self._traced = []
        pairs = list(zip(self.tails, (key_states, value_states), strict=True))
        if any(torch.promote_types(old.dtype, new.dtype) != old.dtype for old, new in pairs):
            # All blocks have one dtype. It widens when a program leaves autocast, for example.
            pairs = [(self._whole(side), new) for side, (_, new) in enumerate(pairs)]
            self.blocks, self._traced = Blocks(), []
        # A layer that records its past holds more than the mask covers.
        first = self.blocks.tokens + pairs[0][0].shape[2] - self._visible()
        self.tails = [torch.cat(pair, 2) for pair in pairs]
        self.cumulative_length += key_states.shape[2]
        whole = self._whole(0)[:, :, first:], self._whole(1)[:, :, first:]
        self._slide()
        return whole

    def seal(self, codec: Codec, padding: list[int]) -> bool:
        """Codes the older raw tokens, if there are enough. `padding` is that before each row."""
        raw = self.tails[0].shape[2]
        if raw - _NEWEST < _LEAST_BLOCK:
            return False
        pads = [max(count - (self.cumulative_length - raw), 0) for count in padding]
        block = Block.of([t[:, :, :-_NEWEST] for t in self.tails], pads, codec)
        has_gradients = torch.is_grad_enabled() and any(t.requires_grad for t in self.tails)
        exact = [self._whole(side) for side in (0, 1) if has_gradients]
        self.tails = [t[:, :, -_NEWEST:].clone() for t in self.tails]
        self.blocks, self._traced = Blocks((*self.blocks.all, block)), []
        # The values are the decoded ones, and their gradients pass straight through the codec.
        self._traced = [
            (self._whole(side).detach() + (whole - whole.detach()))[:, :, :-_NEWEST]
            for side, whole in enumerate(exact)
        ]
        return True

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        seen = self._visible()
        return seen + query_length, self.cumulative_length - seen

    def activate_past_recording(self, **_: Any) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """As transformers has it, a positive number is the length to keep."""
        if not self.is_initialized:
            return
        length, count = self.cumulative_length, int(tokens_to_remove)
        kept = min(count, length) if count > 0 else max(length + count, 0)
        left = self._held() - (length - kept)
        if left < min(kept, self.sliding_window - 1 if self.sliding_window else kept):
            raise Error(
                "a sliding layer cannot be cropped unless activate_past_recording() came first"
            )
        self.cumulative_length = kept
        self._keep(left - self._visible(), left)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(len(self.tails[0])).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        if not self.is_initialized:
            return
        chosen = torch.as_tensor(indices)
        if self.blocks.all:
            rows = torch.arange(len(self.tails[0]), device="cpu")[chosen.cpu()]
            self.blocks = self.blocks.with_rows(rows.tolist())
        self.tails = [t[chosen.to(t.device)] for t in self.tails]
        self._traced = [t[chosen.to(t.device)] for t in self._traced]

    def __deepcopy__(self, memo: dict[int, Any]) -> "OffloadedLayer":
        """Nothing that a layer holds is ever written again, so copies share it all."""
        return copy.copy(self)

    def _held(self) -> int:
        return self.blocks.tokens + self.tails[0].shape[2] if self.is_initialized else 0

    def _visible(self) -> int:
        """The tokens that the next one attends to."""
        length = self.cumulative_length
        return min(length, self.sliding_window - 1) if self.sliding_window else length

    def _slide(self) -> None:
        if self.is_sliding and not self.record_past:
            self._keep(self._held() - self._visible(), self._held())

    def _keep(self, start: int, stop: int) -> None:
        coded = self.blocks.tokens
        self.tails = [t[:, :, max(start - coded, 0) : max(stop - coded, 0)] for t in self.tails]
        self._traced = [t[:, :, max(start, 0) : stop] for t in self._traced]
        self.blocks = self.blocks.between(start, stop)

    def _whole(self, side: int) -> torch.Tensor:
        tail = self.tails[side]
        if not self.blocks.all:
            return tail
        if self._traced:
            return torch.cat([self._traced[side], tail], 2)
        return self.prefetcher.join(self.blocks, side, tail)


class OffloadedHybridLayer(LinearAttentionLayer, OffloadedLayer):  # type: ignore[misc, override]
    """A layer with both attention and recurrent states. The states stay on the device, raw."""

    is_compileable = False
    get_seq_length = OffloadedLayer.get_seq_length
    get_max_length = OffloadedLayer.get_max_length

    def __init__(
        self, window: int | None, prefetchers: dict[torch.device, Prefetcher], states: int
    ) -> None:
        LinearAttentionLayer.__init__(self, number_of_states=states)
        OffloadedLayer.__init__(self, window, prefetchers)

    def lazy_initialization(self, *keys_and_values: Any, **states: Any) -> None:
        if states:
            LinearAttentionLayer.lazy_initialization(self, **states)
        else:
            OffloadedLayer.lazy_initialization(self, *keys_and_values)

    def reset(self) -> None:
        LinearAttentionLayer.reset(self)
        OffloadedLayer.reset(self)

    def crop(self, tokens_to_remove: int) -> None:
        LinearAttentionLayer.crop(self, tokens_to_remove)
        OffloadedLayer.crop(self, tokens_to_remove)

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Any) -> None:
        chosen = torch.as_tensor(indices)
        for states in (self.conv_states, self.recurrent_states):
            states.update({i: t[chosen.to(t.device)] for i, t in states.items() if t is not None})
        OffloadedLayer.batch_select_indices(self, indices)

    def __deepcopy__(self, memo: dict[int, Any]) -> "OffloadedHybridLayer":
        twin: OffloadedHybridLayer = with_own_states(self)
        return twin


class OffloadedCache(Cache):
    """Pass it as `past_key_values`. It fetches the next layer while this one is computed.

    The first layers stay raw on their GPU as long as they fit in `gpu_budget`: bytes, or a size
    such as "2GiB". With a lossy codec, give a left-padded batch's `attention_mask`. Recurrent
    states do not grow, so they stay on their GPU, exact.
    """

    # `generate` would otherwise compile a model that has only recurrent layers.
    is_compileable = False

    @raises_error
    def __init__(
        self,
        model: Model,
        codec: str = "lossless",
        *,
        gpu_budget: int | str = 0,
        attention_mask: Any = None,
    ) -> None:
        check_model(model)
        self._codec = offload_codec(codec)
        self._budget = parse_size("gpu_budget", gpu_budget)
        self._padding = _leading_zeros(attention_mask)
        if self._codec.is_lossy and is_latent(text_config(model)):
            raise Error(f"{self._codec.spec} would damage a latent (MLA) cache; use lossless")
        super().__init__(layers=_layers_for(model))
        #: The lossy codecs that it has been through.
        self.widelane_lossy: tuple[str, ...] = ()
        _check_accepted(model, self)

    @property
    def host_bytes(self) -> int:
        """What the coded tokens take."""
        layers = _offloaded_among(self.layers)
        frames = (f for layer in layers for side in (0, 1) for f in layer.blocks.frames(side))
        distinct: set[_native.Frame] = set(frames)
        return sum(frame.nbytes for frame in distinct)

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if layer_idx >= len(self.layers):
            raise Error(f"the model has more than the {len(self.layers)} layers of this cache")
        layer = self.layers[layer_idx]
        if not isinstance(layer, OffloadedLayer):
            return super().update(key_states, value_states, layer_idx, *args, **kwargs)
        upcoming = self._next_coded(layer_idx)
        if upcoming is not None and upcoming is not layer:
            upcoming.prefetcher.upcoming = upcoming.blocks
        try:
            whole = layer.update(key_states, value_states)
        finally:
            if upcoming is not None:
                upcoming.prefetcher.upcoming = None
        is_evicted = bool(layer.blocks.all) or not self._fits(layer_idx)
        if (
            is_evicted
            and layer.seal(self._codec, self._pads(len(key_states)))
            and self._codec.is_lossy
        ):
            self.widelane_lossy = (self._codec.spec,)
        if (upcoming := self._next_coded(layer_idx)) is not None:
            upcoming.prefetcher.prefetch(upcoming.blocks)
        return whole

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call]
        self.widelane_lossy = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "OffloadedCache":
        """It copies all but the codec, since a model may keep state of its own on the cache."""
        twin = memo[id(self)] = copy.copy(self)
        memo[id(self._codec)] = self._codec
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin

    def _next_coded(self, index: int) -> OffloadedLayer | None:
        """The next layer with coded tokens. After the last comes the next token's first."""
        for layer in _offloaded_among(self.layers[index + 1 :] + self.layers[: index + 1]):
            if layer.blocks.all:
                return layer
            if not layer.is_initialized:
                break
        return None

    def _fits(self, index: int) -> bool:
        layers = _offloaded_among(self.layers[: index + 1])
        device = layers[-1].device
        raw = (x for x in layers if x.is_initialized and not x.blocks.all)
        return sum(t.nbytes for x in raw if x.device == device for t in x.tails) <= self._budget

    def _pads(self, rows: int) -> list[int]:
        """`generate` repeats each row for its beams."""
        if rows % len(self._padding):
            return [0] * rows
        return [count for count in self._padding for _ in range(rows // len(self._padding))]


def _layers_for(model: Model) -> list[Any]:
    name = name_of(model)
    prefetchers: dict[torch.device, Prefetcher] = {}
    layers: list[Any] = []
    for index, layer in enumerate(new_cache(model).layers):
        window = getattr(layer, "sliding_window", None)
        # A subclass may hold other state, so the class must be exactly one of these.
        if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer):
            layers.append(OffloadedLayer(window, prefetchers))
        elif type(layer) in _HYBRID_LAYERS:
            layers.append(OffloadedHybridLayer(window, prefetchers, layer.number_of_states))
        elif type(layer) in _KEPT_LAYERS:
            layers.append(layer)
        else:
            raise Error(
                f"layer {index} of {name}'s cache is a {type(layer).__name__}, which has state "
                "beside its keys and values that OffloadedCache does not support"
            )
    return layers


def _check_accepted(model: Model, cache: OffloadedCache) -> None:
    """A model that shows no sign of taking transformers' usual cache is tried with this one."""
    supports_dynamic_cache = getattr(model, "_supports_default_dynamic_cache", None)
    if supports_dynamic_cache is None or _is_trying.get():
        return
    # Before transformers renamed the argument, XLM had another one that it called `cache`.
    usual = inspect.signature(GenerationMixin.prepare_inputs_for_generation).parameters
    is_usual = takes(model, "past_key_values") or ("cache" in usual and takes(model, "cache"))
    if is_usual and supports_dynamic_cache():
        return
    keyword = "cache_params" if takes(model, "cache_params") else "past_key_values"
    if not _generates(model, **{keyword: copy.deepcopy(cache)}) and _generates(model):
        raise Error(
            f"{name_of(model)} takes no KV cache or needs one of its own kind, which "
            "OffloadedCache cannot replace"
        )


def _generates(model: Model, **arguments: Any) -> bool:
    ids = torch.full((1, 2), 3, device=input_device(model))
    token = _is_trying.set(True)
    try:
        with undisturbed(model):
            model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=2, **arguments)
    except Exception:  # Each such model fails in its own way.
        return False
    finally:
        _is_trying.reset(token)
    return True


def _offloaded_among(layers: list[Any]) -> list[OffloadedLayer]:
    return [layer for layer in layers if isinstance(layer, OffloadedLayer)]


def _leading_zeros(mask: Any) -> list[int]:
    if mask is None:
        return [0]
    given = torch.as_tensor(mask)
    if given.dim() != 2 or not len(given):
        raise Error(f"attention_mask must be [batch, tokens], not {list(given.shape)}")
    return (given.cumsum(1) == 0).sum(1).tolist()
