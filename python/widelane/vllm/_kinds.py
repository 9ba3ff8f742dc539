"""Sorts vLLM's KV cache groups into kinds of layer, and refuses the kinds that it does not know."""

import math
from dataclasses import dataclass, field
from typing import Any

from .. import Error
from ._options import options_of

FULL, SLIDING, RECURRENT = "full", "sliding", "recurrent"

#: vLLM's build for CPUs, which the tests use, still tells kinds of layer apart by their specs.
_SPECS = ("AttentionSpec", "MLAAttentionSpec", "FullAttentionSpec", "SlidingWindowSpec")
#: The block managers that we know, each with its parameters.
_MANAGERS = {
    "FullAttentionManager": "",
    "SinkFullAttentionManager": "sink_len",
    "SlidingWindowManager": "sliding_window extra_retained_tokens same_step_hits",
    "ChunkedLocalAttentionManager": "attention_chunk_size",
    "MambaManager": """
        enable_prefix_caching num_speculative_blocks num_prefill_checkpoint_blocks
        prefill_checkpoint_alignment prefill_chunk_alignment
    """,
}


@dataclass
class Kind:
    """The layers that keep the same tokens. They are stored together, whatever their groups."""

    name: str
    #: For sliding layers, how far back they attend, and else 0.
    window: int = 0
    #: The numbers of their groups, and the tokens in each one's blocks.
    groups: list[int] = field(default_factory=list)
    block_sizes: list[int] = field(default_factory=list)

    @property
    def block_tokens(self) -> int:
        """The fewest tokens that fill whole blocks in every group."""
        return math.lcm(*self.block_sizes)


def specs_of(group: Any) -> dict[str, Any]:
    """The spec of each layer in a group, by the layer's name."""
    shared = getattr(group, "kv_cache_spec", None)
    own = getattr(shared or group, "kv_cache_specs", None)
    return {
        name: own[name] if own else shared for name in group.layer_names if not own or name in own
    }


def is_recurrent(spec: Any) -> bool:
    return type(spec).__name__ == "MambaSpec"


def kinds_of(cache: Any) -> list[Kind]:
    """The full layers first, then the sliding ones, and the recurrent ones last."""
    kinds: dict[Any, Kind] = {}
    for number, group in enumerate(cache.kv_cache_groups):
        for name, spec in specs_of(group).items():
            _check_spec(name, spec)
        name, window, manager = _classify(group)
        kind = kinds.setdefault((name, window, manager), Kind(name, window))
        kind.groups.append(number)
        kind.block_sizes.append(getattr(group, "kv_cache_spec", group).block_size)
    if not kinds:
        raise Error("the model has no KV cache. Start it without the connector")
    return sorted(kinds.values(), key=lambda kind: (FULL, SLIDING, RECURRENT).index(kind.name))


def _check_spec(name: str, spec: Any) -> None:
    if is_recurrent(spec):
        return
    kind = type(spec).__name__
    if kind not in _SPECS or spec.tokens_per_state != 1 or getattr(spec, "non_causal", False):
        raise Error(
            f"{name} has a {kind}, which is neither causal KV kept by token nor a recurrent state"
        )


def _classify(group: Any) -> tuple[str, int, Any]:
    """A group's kind and window, and whatever else decides which blocks it frees."""
    if group.host_resident or not group.enable_kv_transfer:
        raise Error("vLLM keeps this model's KV where a connector may not move it")
    if not hasattr(group, "manager_config"):
        spec = next(iter(specs_of(group).values()), group.kv_cache_spec)
        if type(spec).__name__ == "SlidingWindowSpec":
            return SLIDING, spec.sliding_window, None
        return RECURRENT if is_recurrent(spec) else FULL, 0, None
    name, parameters = group.manager_cls.__name__, options_of(group.manager_config.params)
    if name not in _MANAGERS:
        raise Error(f"the model's blocks are kept by a {name}, which is not supported")
    if unknown := sorted(parameters.keys() - set(_MANAGERS[name].split())):
        raise Error(f"a {name} with {', '.join(unknown)} is not supported")
    for layer, spec in specs_of(group).items():
        if is_recurrent(spec) != (name == "MambaManager"):
            raise Error(f"{layer} has a {type(spec).__name__} in a {name}, which is not supported")
    if name == "MambaManager":
        return RECURRENT, 0, None
    window = parameters.get("sliding_window") or parameters.get("attention_chunk_size")
    return (SLIDING, window, group.manager_config) if window else (FULL, 0, None)
