"""A cache that keeps its older tokens compressed in host memory."""

import copy
from typing import Any

import torch
from transformers import Cache
from transformers.cache_utils import DynamicLayer

from .. import _native
from .._arguments import parse_size
from .._errors import raises_error
from .._fetch import offload_codec
from .._native import Codec, Error
from ._blocks import Block, Blocks, Dock
from ._layers import is_latent, take_apart
from ._model import Model, check_model, new_cache, text_config

# So many of the newest tokens stay raw. Those before them are coded once there are enough for
# their statistics to be worth their bytes.
_NEWEST, _LEAST_BLOCK = 32, 256


class OffloadedLayer(DynamicLayer):
    """Its tokens are those of `blocks`, and then the raw ones of `tails`."""

    def __init__(self, window: int | None, docks: dict[torch.device, Dock]) -> None:
        self.is_sliding, self.sliding_window = window is not None, window
        self.record_past = False
        self._docks = docks
        self.reset()

    def reset(self) -> None:
        self.is_initialized = False
        self.cumulative_length = 0
        self.blocks = Blocks()
        self.tails: list[torch.Tensor] = []

    @property
    def keys(self) -> torch.Tensor | None:  # type: ignore[override]
        """All of them, fetched anew."""
        return self._whole(0) if self.is_initialized else None

    @property
    def values(self) -> torch.Tensor | None:  # type: ignore[override]
        return self._whole(1) if self.is_initialized else None

    @property
    def dock(self) -> Dock:
        if self.device not in self._docks:
            self._docks[self.device] = Dock(self.device)
        return self._docks[self.device]

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        self.dtype, self.device = key_states.dtype, key_states.device
        self.tails = [t[:, :, :0].clone() for t in (key_states, value_states)]
        self.is_initialized = True

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self._slide()
        news = key_states, value_states
        self.tails = [torch.cat(pair, 2) for pair in zip(self.tails, news, strict=True)]
        self.cumulative_length += key_states.shape[2]
        whole = self._whole(0), self._whole(1)
        self._slide()
        return whole

    def seal(self, codec: Codec, padding: list[int]) -> bool:
        """Codes the older raw tokens, if there are enough. `padding` is that before each row."""
        raw = self.tails[0].shape[2]
        if raw - _NEWEST < _LEAST_BLOCK:
            return False
        pads = [max(count - (self.cumulative_length - raw), 0) for count in padding]
        block = Block.of([t[:, :, :-_NEWEST] for t in self.tails], pads, codec)
        self.tails = [t[:, :, -_NEWEST:].clone() for t in self.tails]
        self.blocks = Blocks((*self.blocks.all, block))
        return True

    def get_seq_length(self) -> int:
        return self.cumulative_length

    def get_max_length(self) -> int:
        return self.sliding_window or -1

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        seen = self._visible()
        return seen + query_length, self.cumulative_length - seen

    def activate_past_recording(self) -> None:
        self.record_past = True

    def crop(self, tokens_to_remove: int) -> None:
        """As transformers has it, a positive number is the length to keep."""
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
        self.blocks = self.blocks.between(start, stop)

    def _whole(self, side: int) -> torch.Tensor:
        tail = self.tails[side]
        return self.dock.join(self.blocks, side, tail) if self.blocks.all else tail


class OffloadedCache(Cache):
    """Pass it as `past_key_values`. It fetches the next layer while this one is computed.

    The first layers stay raw on their GPU as long as they fit in `gpu_budget`: bytes, or a size
    such as "2GiB". With a lossy codec, give a left-padded batch's `attention_mask`.
    """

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
        layers = take_apart(new_cache(model))
        for index, layer in enumerate(layers):
            if layer.kind not in ("full", "sliding"):
                raise Error(f"layer {index} is {layer.kind}, which OffloadedCache does not support")
        docks: dict[torch.device, Dock] = {}
        super().__init__(layers=[OffloadedLayer(layer.window, docks) for layer in layers])
        #: The lossy codecs that it has been through.
        self.widelane_lossy: tuple[str, ...] = ()

    layers: list[OffloadedLayer]  # type: ignore[assignment]

    @property
    def host_bytes(self) -> int:
        """What the coded tokens take."""
        frames = (f for layer in self.layers for side in (0, 1) for f in layer.blocks.frames(side))
        distinct: set[_native.Frame] = set(frames)
        return sum(frame.nbytes for frame in distinct)

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *_: Any,
        **__: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        layer = self.layers[layer_idx]
        whole = layer.update(key_states, value_states)
        is_evicted = bool(layer.blocks.all) or not self._fits(layer_idx)
        if (
            is_evicted
            and layer.seal(self._codec, self._pads(len(key_states)))
            and self._codec.is_lossy
        ):
            self.widelane_lossy = (self._codec.spec,)
        # After the last layer comes the first, for the next token.
        for ahead in self.layers[layer_idx + 1 :] + self.layers[: layer_idx + 1]:
            if ahead.blocks.all:
                ahead.dock.prefetch(ahead.blocks)
            if ahead.blocks.all or not ahead.is_initialized:
                break
        return whole

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call]
        self.widelane_lossy = ()

    def __deepcopy__(self, memo: dict[int, Any]) -> "OffloadedCache":
        """Nothing that a layer holds is ever written again, so copies share it all."""
        twin = copy.copy(self)
        twin.layers = [copy.copy(layer) for layer in self.layers]
        return twin

    def _fits(self, index: int) -> bool:
        device = self.layers[index].device
        raw = (x for x in self.layers[: index + 1] if x.is_initialized and not x.blocks.all)
        return sum(t.nbytes for x in raw if x.device == device for t in x.tails) <= self._budget

    def _pads(self, rows: int) -> list[int]:
        """`generate` repeats each row for its beams."""
        if rows % len(self._padding):
            return [0] * rows
        return [count for count in self._padding for _ in range(rows // len(self._padding))]


def _leading_zeros(mask: Any) -> list[int]:
    if mask is None:
        return [0]
    given = torch.as_tensor(mask)
    if given.dim() != 2 or not len(given):
        raise Error(f"attention_mask must be [batch, tokens], not {list(given.shape)}")
    return (given.cumsum(1) == 0).sum(1).tolist()
