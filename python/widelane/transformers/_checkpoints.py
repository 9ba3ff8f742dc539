"""A cache that records the state of its sliding and recurrent layers at checkpoints.

Such layers drop old tokens, so a model can resume only where their state was kept. A sliding
layer's window is copied as the cache is updated. A recurrent state is copied by `_mixers.py`. A
checkpoint that lacks any layer's part is never saved, so what cannot be recorded only costs a hit.
"""

import copy
import dataclasses
from typing import Any

import torch
from transformers import DynamicCache, cache_utils

from ._layers import KV, Layer, states_in
from ._model import Model, counted_tokens
from ._spacing import Cuts, default_checkpoints, resumable

#: A layer's index, and the name of one of its tensors.
Part = tuple[int, str]
#: A cache keeps only its last so many checkpoints.
MOST_CHECKPOINTS = 16
# Copying to the host stalls the prefill, so checkpoints stay on a GPU until they have taken this
# share of the memory that was free at the first one.
_GPU_SHARE = 1 / 8


class Recorder:
    """The checkpoints of one cache. It refers to neither the cache nor the model."""

    def __init__(
        self, chunk_tokens: int, window: int, cuts: Cuts, chosen: list[int] | None
    ) -> None:
        """`chosen` replaces the default checkpoints, which the other arguments decide."""
        self._chunk_tokens, self._window, self._chosen = chunk_tokens, window, chosen
        self.cuts = cuts
        self._wanted: list[int] = []
        self.restart(0)

    def restart(self, tokens: int) -> None:
        """Starts afresh on a cache that holds `tokens` tokens."""
        self._start = tokens
        self._recorded: dict[int, dict[Part, torch.Tensor]] = {}
        self._gpu_room: dict[torch.device, float] = {}
        #: How many tokens each group of recurrent states has read, since not every release of
        #: transformers counts them. It is None after a pass or a crop that could not be followed.
        self.counts: dict[tuple[Part, ...], int] | None = {}
        #: How many leading tokens are known to be the same in every row, as those of beams are.
        self.common_tokens = 0

    def plan(self, model: Model, ids: torch.Tensor) -> None:
        """Adds the checkpoints of a prompt that the cache is about to read."""
        points = self._chosen
        if points is None:
            points = [*default_checkpoints(model, ids, self._chunk_tokens, self._window, self.cuts)]
        self._wanted = resumable(model, ids, self._wanted + points)[-MOST_CHECKPOINTS:]
        self._recorded = {p: parts for p, parts in self._recorded.items() if p in self._wanted}

    def wanted(self, rows: int) -> list[int]:
        """The checkpoints that may be recorded from the first row of a batch of `rows`."""
        return [
            point
            for point in self._wanted
            if point > self._start and (rows == 1 or point <= self.common_tokens)
        ]

    def advance(
        self, groups: list[tuple[Part, ...]], tokens: int
    ) -> tuple[tuple[Part, ...], int] | None:
        """Counts a module's call. Returns the states that it writes, and the tokens before it.

        A model that loops over its layers calls a module for each of its `groups` in turn.
        """
        if (counts := self.counts) is None:
            return None
        group = min(groups, key=lambda each: counts.get(each, self._start))
        before = counts.get(group, self._start)
        counts[group] = before + tokens
        return group, before

    def record(self, point: int, part: Part, tensor: torch.Tensor) -> None:
        row, device = tensor.detach()[:1], tensor.device
        if device.type == "cuda":
            if device not in self._gpu_room:
                self._gpu_room[device] = _GPU_SHARE * torch.cuda.mem_get_info(device)[0]
            self._gpu_room[device] -= row.nbytes
            if self._gpu_room[device] < 0:
                device = torch.device("cpu")
        kept = row.to(device, copy=True, memory_format=torch.contiguous_format)
        self._recorded.setdefault(point, {})[part] = kept

    def forget_after(self, tokens: int) -> None:
        self._recorded = {p: parts for p, parts in self._recorded.items() if p <= tokens}
        self.common_tokens, self.counts = min(self.common_tokens, tokens), None

    def points(self, layers: list[Layer], tokens: int) -> list[int]:
        """The complete checkpoints among the first `tokens` tokens of the cache's `layers`."""
        return [
            point
            for point in self.wanted(1)
            if point <= tokens
            and all(
                self._tensor(point, index, layer, name) is not None
                for index, layer in enumerate(layers)
                for name in layer.tensors
            )
        ]

    def layers_at(self, point: int, layers: list[Layer]) -> list[Layer]:
        """What the cache's `layers` were at one of `points`."""
        earlier = []
        for index, layer in enumerate(layers):
            tensors = {}
            for name, present in layer.tensors.items():
                tensor = self._tensor(point, index, layer, name)
                assert tensor is not None
                tensors[name] = tensor.to(present.device)
            seen = point if layer.seen else 0
            earlier.append(dataclasses.replace(layer, seen=seen, counted=point, tensors=tensors))
        return earlier

    def _tensor(self, point: int, index: int, layer: Layer, name: str) -> torch.Tensor | None:
        if (recorded := self._recorded.get(point, {}).get((index, name))) is not None:
            return recorded
        if layer.is_by_token(name) and layer.held == layer.seen >= point:
            tensor = layer.first_tokens(point).tensors[name]
        elif name in KV and layer.seen == point:
            tensor = layer.tensors[name]
        else:
            return None
        return tensor[:, :, 1 - layer.window :] if name in KV and layer.window else tensor

    def __deepcopy__(self, memo: dict[int, Any]) -> "Recorder":
        """Recorded tensors are never written again, so copies share them."""
        memo |= {id(t): t for parts in self._recorded.values() for t in parts.values()}
        twin = copy.copy(self)
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class CheckpointedCache(DynamicCache):
    """What `load_prefix` returns for a model with sliding or recurrent layers."""

    # `generate` never compiles the model for a DynamicCache, but it might for a subclass.
    is_compileable = False

    def __init__(self, model: Model, layers: list[Any], recorder: Recorder) -> None:
        super().__init__(config=model.config)
        self.layers, self.widelane_recorder = layers, recorder

    def update(
        self,
        key_states: torch.Tensor,
        value_states: torch.Tensor,
        layer_idx: int,
        *args: Any,
        **kwargs: Any,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        visible = super().update(key_states, value_states, layer_idx, *args, **kwargs)
        layer: Any = self.layers[layer_idx]
        is_stock = type(layer).__module__ == cache_utils.__name__
        if torch.compiler.is_compiling() or not (is_stock and getattr(layer, "is_sliding", False)):
            return visible
        kept, stop = layer.sliding_window - 1, layer.get_seq_length()
        start, dropped = stop - key_states.shape[2], stop - visible[0].shape[2]
        for point in self.widelane_recorder.wanted(len(key_states)):
            # A window is copied only by the update that drops its first token.
            if start <= max(point, kept) < stop:
                window = slice(max(point - kept, 0) - dropped, point - dropped)
                for name, tensor in zip(KV, visible, strict=True):
                    self.widelane_recorder.record(point, (layer_idx, name), tensor[:, :, window])
        return visible

    def record_states(self, point: int, parts: tuple[Part, ...]) -> None:
        for index, name in parts:
            self.widelane_recorder.record(point, (index, name), states_in(self.layers[index])[name])

    def crop(self, tokens_to_remove: int) -> None:
        super().crop(tokens_to_remove)
        if tokens_to_remove:
            self.widelane_recorder.forget_after(counted_tokens(self) or 0)

    def reset(self) -> None:
        super().reset()  # type: ignore[no-untyped-call]
        self.widelane_recorder.restart(0)


def recorder_of(cache: Any) -> Recorder | None:
    return cache.widelane_recorder if isinstance(cache, CheckpointedCache) else None
