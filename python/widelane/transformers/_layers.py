"""Takes transformers' cache layers apart into named tensors, and puts them together again."""

from dataclasses import dataclass, field
from typing import Any

import torch
from transformers import Cache, DynamicCache, cache_utils

from .._errors import wrong_type
from .._native import Error, FormatError

KV = ("keys", "values")
# A dump's name for each kind of layer, and the classes that are of it. It comes back as the first.
_KINDS = {
    "full": ("DynamicLayer", "StaticLayer"),
    "sliding": ("DynamicSlidingWindowLayer", "StaticSlidingWindowLayer"),
    "indexed": ("DynamicIndexedLayer",),
    "recurrent": ("LinearAttentionLayer",),
    "hybrid": ("LinearAttentionAndFullAttentionLayer",),
    "hybrid_sliding": ("LinearAttentionAndSlidingWindowAttentionLayer",),
}
_KIND_OF_CLASS = {name: kind for kind, names in _KINDS.items() for name in names}
_MOST_STATES = 64


@dataclass
class Layer:
    kind: str
    #: Tokens that have passed through it. Its keys and values are those of the last ones.
    seen: int = 0
    window: int | None = None
    #: For each recurrent state: whether it has been written, and its convolution's width.
    states: list[tuple[bool, int | None]] = field(default_factory=list)
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)

    def fields(self) -> dict[str, Any]:
        """All that is needed beside the tensors, as JSON."""
        return {name: value for name, value in vars(self).items() if value and name != "tensors"}


def is_latent(config: Any) -> bool:
    """Multi-head latent attention, whose cache is a compressed form already."""
    return bool(getattr(config, "kv_lora_rank", None))


def take_apart(cache: Any) -> list[Layer]:
    if not isinstance(cache, Cache):
        raise wrong_type("cache", "a transformers Cache, such as output.past_key_values", cache)
    own_state = any(isinstance(value, (torch.Tensor, Cache)) for value in vars(cache).values())
    if own_state or not hasattr(cache, "layers"):
        raise Error(
            f"{type(cache).__name__} keeps state outside its layers, which is not supported"
        )
    return [_read(layer, index) for index, layer in enumerate(cache.layers)]


def put_together(layers: list[Layer]) -> Any:
    cache = DynamicCache()
    if layers:
        cache.layer_class_to_replicate = None
        cache.layers = [_build(layer) for layer in layers]
    return cache


def _read(source: Any, index: int) -> Layer:
    name = type(source).__name__
    if type(source).__module__ == f"{__package__}._offloaded":
        name = _KINDS["sliding" if source.is_sliding else "full"][0]
    elif name not in _KIND_OF_CLASS or type(source).__module__ != cache_utils.__name__:
        raise Error(f"layer {index} of the cache is a {name}, which is not supported")
    layer = Layer(_KIND_OF_CLASS[name])
    if getattr(source, "is_sliding", False):
        layer.window = int(source.get_max_length())
    if (keys := getattr(source, "keys", None)) is not None and keys.dim() == 4:
        layer.seen = int(source.get_seq_length())
        layer.tensors = {"keys": keys, "values": source.values}
        if name.startswith("Static"):
            held = min(layer.seen, keys.shape[2])
            first = max(0, held + 1 - layer.window) if layer.window else 0
            layer.tensors = {name: t[:, :, first:held] for name, t in layer.tensors.items()}
    if getattr(source, "is_indexer_initialized", False):
        layer.tensors["indexer_keys"] = source.indexer_keys
    for i in range(getattr(source, "number_of_states", 0)):
        layer.states.append((bool(source.has_previous_state[i]), source.conv_kernel_size[i]))
        for part in ("conv_states", "recurrent_states"):
            if getattr(source, part)[i] is not None:
                layer.tensors[f"{part}.{i}"] = getattr(source, part)[i]
    return layer


def _build(layer: Layer) -> Any:
    if layer.kind not in _KINDS or len(layer.states) > _MOST_STATES:
        raise FormatError(f"the dump has a layer of an unknown kind, {layer.kind!r}")
    arguments: dict[str, int] = {}
    if layer.window:
        arguments["sliding_window"] = layer.window
    if layer.states:
        arguments["number_of_states"] = len(layer.states)
    built = getattr(cache_utils, _KINDS[layer.kind][0])(**arguments)
    tensors = layer.tensors
    if "keys" in tensors:
        built.lazy_initialization(tensors["keys"], tensors["values"])
        built.keys, built.values = tensors["keys"], tensors["values"]
        if layer.window:
            built.cumulative_length = layer.seen
    if "indexer_keys" in tensors:
        built.update_indexer(tensors["indexer_keys"])
    for i, (written, width) in enumerate(layer.states):
        built.has_previous_state[i] = written
        if (state := tensors.get(f"conv_states.{i}")) is not None:
            built.lazy_initialization(conv_states=state, state_idx=i, conv_kernel_size=width)
            built.conv_states[i] = state
        if (state := tensors.get(f"recurrent_states.{i}")) is not None:
            built.lazy_initialization(recurrent_states=state, state_idx=i)
            built.recurrent_states[i] = state
    return built
