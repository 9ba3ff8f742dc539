"""Takes transformers' cache layers apart into named tensors, and puts them together again.

Every attribute of a cache or a layer must be one that is saved, or one that can be derived from
those. Any other is refused, so that state that a later transformers adds is never dropped silently.
"""

import copy
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.utils._pytree import tree_map_only
from transformers import Cache, cache_utils

from .._errors import wrong_type
from .._native import Error, FormatError
from ._model import Model, field_of, new_cache

KV = ("keys", "values")
# Each kind of layer, by its name in a dump, with its classes. It is restored as the first class.
_KINDS = {
    "full": ("DynamicLayer", "StaticLayer"),
    "sliding": ("DynamicSlidingWindowLayer", "StaticSlidingWindowLayer"),
    "indexed": ("DynamicIndexedLayer",),
    "compressed": ("DynamicCompressedLayer",),
    "compressed_sliding": ("DynamicSlidingWindowCompressedLayer",),
    "recurrent": ("LinearAttentionLayer",),
    "hybrid": ("LinearAttentionAndFullAttentionLayer",),
    "hybrid_sliding": ("LinearAttentionAndSlidingWindowAttentionLayer",),
    "dummy": ("DummyLayer",),
}
_KIND_OF_CLASS = {name: kind for kind, names in _KINDS.items() for name in names}
_MOST_STATES = 64
_TABLES = ("conv_states", "recurrent_states", "compressed_states", "compression_tails")
#: The attributes that assisted generation sets on a layer, to roll back rejected tokens.
RECORDING = ("record_past", "recurrent_states_to_keep", "recurrent_states_history")
_WRITTEN_IN_PLACE = (
    *_TABLES, "has_previous_state", "conv_kernel_size", "cumulative_length_linear",
    "is_conv_states_initialized", "is_recurrent_states_initialized", "recurrent_states_history",
)  # fmt: skip
_KNOWN_OF_A_LAYER = {
    # Saved.
    *KV, *_TABLES, "indexer_keys", "sliding_window", "number_of_states", "has_previous_state",
    "conv_kernel_size", "cumulative_length", "cumulative_length_int", "cumulative_length_linear",
    # Derived from what is saved.
    "dtype", "device", "indexer_dtype", "indexer_device", "_sliding_window_tensor",
    "is_initialized", "is_indexer_initialized", "is_conv_states_initialized",
    "is_recurrent_states_initialized",
    # A static layer's capacity, and state that is only needed for rolling back.
    "max_cache_len", "batch_size", "num_heads", "k_head_dim", "v_head_dim", "_is_croppable",
    *RECORDING, "compression_history",
}  # fmt: skip
_KNOWN_OF_A_CACHE = {
    "layers", "layer_class_to_replicate", "offloading", "only_non_sliding", "prefetch_stream",
    "_is_user_defined", "widelane_lossy", "widelane_origin", "widelane_recorder",
}  # fmt: skip
_OF_AN_OFFLOADED_CACHE = {"_codec", "_budget", "_padding"}


@dataclass
class Layer:
    kind: str
    #: How many tokens the layer has processed. It holds the keys and values of the last `held`.
    seen: int = 0
    window: int | None = None
    #: For each recurrent state: whether it has been written, and its convolution's width.
    states: list[tuple[bool, int | None]] = field(default_factory=list)
    #: A recurrent layer's own count of tokens, where transformers keeps one.
    counted: int = 0
    tensors: dict[str, torch.Tensor] = field(default_factory=dict)

    @property
    def held(self) -> int:
        """The number of tokens whose keys and values the layer holds."""
        return self.tensors["keys"].shape[2] if "keys" in self.tensors else 0

    def is_by_token(self, name: str) -> bool:
        """Whether a tensor has one entry per token.

        That is true of keys, values, and sparse attention's index, which is [batch, tokens,
        channels].
        """
        is_index = name in ("indexer_keys", "compressed_states.indexer")
        return name in KV or (is_index and self.tensors[name].shape[1] == self.seen)

    def first_tokens(self, count: int) -> "Layer":
        """The first `count` tokens of a layer that has dropped none. Other states are unchanged."""
        cut = {
            name: tensor.narrow(token_axis(name), 0, count) if self.is_by_token(name) else tensor
            for name, tensor in self.tensors.items()
        }
        return replace(self, seen=count if self.seen else 0, tensors=cut)

    def fields(self) -> dict[str, Any]:
        """The layer's fields other than its tensors, as JSON values."""
        return {name: value for name, value in vars(self).items() if value and name != "tensors"}


def token_axis(name: str) -> int:
    return 2 if name in KV else 1


def is_latent(config: Any) -> bool:
    """Whether the model has multi-head latent attention, whose cache is already compressed."""
    return bool(field_of(config, "kv_lora_rank"))


def tokens_in(layers: list[Layer]) -> int:
    """The cache's length in tokens. It is 0 if all layers are recurrent and do not count tokens."""
    seen = max((layer.seen for layer in layers), default=0)
    return seen or max((layer.counted for layer in layers), default=0)


def batch_of(layers: list[Layer]) -> int:
    return max((len(tensor) for layer in layers for tensor in layer.tensors.values()), default=0)


def take_apart(cache: Any) -> list[Layer]:
    if not isinstance(cache, Cache):
        raise wrong_type("cache", "a transformers Cache, such as output.past_key_values", cache)
    known = _KNOWN_OF_A_CACHE | (_OF_AN_OFFLOADED_CACHE if _is_offloaded(cache) else set())
    own = sorted(vars(cache).keys() - known) + [
        name
        for name in ("get_seq_length", "get_mask_sizes", "get_query_offset")
        if getattr(type(cache), name, None) is not getattr(Cache, name, None)
    ]
    if own:
        raise Error(
            f"{type(cache).__name__} keeps state outside its layers, which is not supported: "
            f"{', '.join(own)}"
        )
    return [_read(layer, index) for index, layer in enumerate(cache.layers)]


def put_together(layers: list[Layer], model: Model, tokens: int = 0) -> Any:
    """Builds a DynamicCache for the installed transformers, from layers saved under any release.

    `tokens` is the token count for recurrent layers that were saved without one.
    """
    cache = new_cache(model)
    blanks, tokens = list(cache.layers), tokens or tokens_in(layers)
    for index, layer in enumerate(layers):
        if layer.kind not in _KINDS or len(layer.states) > _MOST_STATES:
            raise FormatError(f"the dump has a layer of an unknown kind, {layer.kind!r}")
        blank = blanks[index] if index < len(blanks) else None
        if blank is None and layer.kind == "dummy":
            continue
        if blank is None or layer.tensors:
            window = _window_of(layer, getattr(blank, "sliding_window", None))
            cache.layers[index : index + 1] = [_build(layer, window, tokens)]
    return cache


def states_in(source: Any) -> dict[str, torch.Tensor]:
    """The convolution states and recurrent states of one of transformers' layers."""
    states = {}
    for i in range(getattr(source, "number_of_states", 0)):
        if (state := source.conv_states[i]) is not None:
            # While a layer records its past, its state may be wider or narrower than the kernel.
            if (missing := source.conv_kernel_size[i] - state.shape[-1]) != 0:
                state = torch.nn.functional.pad(state, (missing, 0))
            states[f"conv_states.{i}"] = state
        if (state := source.recurrent_states[i]) is not None:
            states[f"recurrent_states.{i}"] = state
    return states


def with_own_states(source: Any) -> Any:
    """Copies a layer. The copy shares the keys and values, but has recurrent states of its own."""
    twin = copy.copy(source)
    own = {name: value for name, value in vars(source).items() if name in _WRITTEN_IN_PLACE}
    vars(twin).update(tree_map_only(torch.Tensor, torch.clone, own))
    return twin


def _is_offloaded(part: Any) -> bool:
    return any(kind.__module__ == f"{__package__}._offloaded" for kind in type(part).__mro__)


def _read(source: Any, index: int) -> Layer:
    name = type(source).__name__
    if _is_offloaded(source):
        is_hybrid = isinstance(source, cache_utils.LinearAttentionLayer)
        plain, sliding = ("hybrid", "hybrid_sliding") if is_hybrid else ("full", "sliding")
        name = _KINDS[sliding if source.is_sliding else plain][0]
    elif name not in _KIND_OF_CLASS or type(source).__module__ != cache_utils.__name__:
        raise Error(f"layer {index} of the cache is a {name}, which is not supported")
    elif unknown := sorted(vars(source).keys() - _KNOWN_OF_A_LAYER):
        raise Error(f"layer {index} of the cache has state that is not supported: {unknown[0]}")
    layer = Layer(_KIND_OF_CLASS[name], counted=int(getattr(source, "cumulative_length_linear", 0)))
    if getattr(source, "is_sliding", False):
        layer.window = int(getattr(source, "sliding_window", None) or source.get_max_length())
    if (keys := getattr(source, "keys", None)) is not None and keys.dim() == 4:
        layer.seen = int(source.get_seq_length())
        if layer.seen:
            held = slice(min(layer.seen, keys.shape[2]))
            layer.tensors = {"keys": keys[:, :, held], "values": source.values[:, :, held]}
    if getattr(source, "is_indexer_initialized", False):
        layer.tensors["indexer_keys"] = source.indexer_keys
    for i in range(getattr(source, "number_of_states", 0)):
        layer.states.append((bool(source.has_previous_state[i]), source.conv_kernel_size[i]))
    layer.tensors |= states_in(source)
    for table in ("compressed_states", "compression_tails"):
        layer.tensors |= {f"{table}.{k}": t for k, t in getattr(source, table, {}).items()}
    return layer


def _window_of(layer: Layer, models: int | None) -> int | None:
    """The layer's window, or the model's own (`models`) where the saved one is known to be wrong.

    A static layer reports its capacity as its window, and dumps of version 1 have -1 for a hybrid
    layer's.
    """
    if layer.window and models and (layer.window < 0 or layer.seen <= layer.window < models):
        return models
    return layer.window


def _build(layer: Layer, window: int | None, tokens: int) -> Any:
    name, tensors = _KINDS[layer.kind][0], dict(layer.tensors)
    if layer.kind == "indexed" and not hasattr(cache_utils, name):
        name = _KINDS["compressed"][0]
        tensors["compressed_states.indexer"] = tensors.pop("indexer_keys")
    if not hasattr(cache_utils, name):
        raise Error(f"the cache has a {name}, which needs a later release of transformers")
    arguments: dict[str, int] = {}
    if window:
        arguments["sliding_window"] = window
    if layer.states:
        arguments["number_of_states"] = len(layer.states)
    built = getattr(cache_utils, name)(**arguments)
    if "keys" in tensors:
        keys, values = tensors.pop("keys"), tensors.pop("values")
        built.lazy_initialization(keys, values)
        built.keys, built.values = keys, values
        if window:
            kept = slice(max(layer.held - window + 1, 0), None)
            built.keys, built.values = keys[:, :, kept], values[:, :, kept]
            built.cumulative_length = layer.seen
    if "indexer_keys" in tensors:
        built.update_indexer(tensors.pop("indexer_keys"))
    for i, (written, width) in enumerate(layer.states):
        built.has_previous_state[i] = written
        if (state := tensors.pop(f"conv_states.{i}", None)) is not None:
            built.lazy_initialization(conv_states=state, state_idx=i, conv_kernel_size=width)
            built.conv_states[i] = state
        if (state := tensors.pop(f"recurrent_states.{i}", None)) is not None:
            built.lazy_initialization(recurrent_states=state, state_idx=i)
            built.recurrent_states[i] = state
    if hasattr(built, "cumulative_length_linear") and layer.states and layer.states[0][0]:
        built.cumulative_length_linear += layer.counted or tokens
    for full_name, tensor in tensors.items():
        table, _, key = full_name.partition(".")
        if table not in _TABLES or not hasattr(built, table):
            raise FormatError(f"the dump has a tensor of an unknown kind, {full_name!r}")
        getattr(built, table)[key] = tensor
    return built
