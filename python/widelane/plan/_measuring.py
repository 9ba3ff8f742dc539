"""Measures a model through transformers, for the families that the C++ reader does not know.

The result is the `measured` object that src/plan/measured.cpp reads.
"""

import collections
import contextlib
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from torch.utils._pytree import tree_leaves

from .._native import FormatError
from . import _kimi_k3
from ._building import builds, config_of
from ._cache_growth import CacheTensor, cache_tensors
from ._dry_run import Attending, DryRun

# The longest run. It must hold two of a compressed cache's groups, which have up to 128 tokens.
_LONGEST = 300
_EXPERT = re.compile(r"(?<=experts\.)(expert_)?\d+(?=\.)")
_FEED_FORWARD = re.compile(r"mlp|ffn|feed_?forward|moe|expert|\.fc\d|intermediate|\d\.output|\.ff")
_ROUTER = re.compile(r"router|(mlp|moe|ffn|feed_forward)\.(gate|gate\.wg|shared_expert_gate)$")


def measure(
    fields: dict[str, Any], dtype: str, config: Any = None, kind: type | None = None
) -> dict[str, Any]:
    """Measures the model of a config.json's `fields`, or else of a config object and its class."""
    with _quiet():
        omission = ""
        if config is None:
            config, omission = config_of(fields)
        failure: Exception | None = None
        for build, left_out in builds(config, kind):
            try:
                model = build(getattr(torch, dtype))
                found = _describe(model, config, getattr(torch, dtype))
            except FormatError:
                raise
            except Exception as error:  # transformers raises all kinds for a bad config.
                failure = failure or error
            else:
                notes = filter(None, (omission, left_out, found["omission"]))
                found["omission"] = "; ".join(notes)
                if omission and config.model_type == "kimi_linear":
                    _kimi_k3.amend(found, config.to_dict())
                return found
    cause = " ".join(f"{type(failure).__name__}: {failure}".split())[:300]
    raise FormatError(f"transformers {transformers.__version__} cannot run it ({cause})")


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Hides transformers' advice about kernels and training, which does not apply to a dry run."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)


def _describe(model: Any, whole: Any, dtype: torch.dtype) -> dict[str, Any]:
    config = model.config.get_text_config(decoder=True)
    fields = config.to_dict()
    positions = _first(config, "max_position_embeddings", "max_target_positions", "max_seq_len")
    longest = min(_LONGEST, positions - 2) if positions and positions > 4 else _LONGEST
    run = DryRun(model)
    sizes = {size for size in tree_leaves(fields) if isinstance(size, int)}
    tensors = cache_tensors(model, run, longest, sizes)
    generates = any(
        re.search("CausalLM|LMHead", name) for name in whole.architectures or ["LMHead"]
    )
    if not tensors and not generates:
        raise FormatError(f"{whole.architectures[0]} is an encoder, which generates no text")

    matrices = _matrices(model, config, run, longest)
    counted = sum(each["experts"] * each["inputs"] * each["outputs"] for each in matrices)
    tables = {
        id(module.weight): module.weight.numel()
        for module in model.modules()
        if isinstance(module, torch.nn.Embedding)
    }
    tied = tables.pop(id(getattr(model.get_output_embeddings(), "weight", None)), None)
    layers = _first(config, "num_hidden_layers", "num_layers", "num_blocks")
    if not layers:
        raise FormatError("num_hidden_layers is missing")
    attention = _attention(config, tensors, run.attending, dtype.itemsize)
    omission = "" if tensors else "it keeps no cache"
    were_expanded = [_fold_latent(config, entry) for entry in attention]
    if any(were_expanded):
        omission = "the cache is the latent, which this release of transformers stores expanded"
    states = [tensor for tensor in tensors if tensor.law.kind == "fixed"]
    prefix = sum(t.entry_bytes * t.law.size for t in tensors if t.law.kind == "every")
    return {
        "type": config.model_type,
        "layers": layers,
        "hidden": _first(config, "hidden_size") or matrices[-1]["inputs"],
        "matrices": matrices,
        "other_parameters": sum(weight.numel() for weight in model.parameters()) - counted,
        "embedding_parameters": sum(tables.values()),
        "norms": sum("Norm" in type(module).__name__ for module in model.modules()),
        "ties_embeddings": tied is not None,
        "attention": attention,
        "unfinished_groups": _unfinished_groups(tensors, dtype.itemsize),
        "state_bytes": sum(tensor.entry_bytes for tensor in states) + prefix,
        "state_values": sum(tensor.shape.numel() for tensor in states),
        "omission": omission,
    }


def _first(config: Any, *names: str) -> int | None:
    """The first of these fields that holds a whole number above zero."""
    for name in names:
        # A field that differs between layers raises an error when it is read from the whole.
        with contextlib.suppress(Exception):
            if isinstance(value := getattr(config, name), int) and value > 0:
                return value
    return None


def _matrices(model: Any, config: Any, run: DryRun, tokens: int) -> list[dict[str, Any]]:
    """Lists the weights that the last call multiplied by. A layer's experts make one entry."""
    head = getattr(model.get_output_embeddings(), "weight", None)
    groups = collections.defaultdict(list)
    for name, weight in model.named_parameters():
        if weight.ndim >= 2:
            groups[_EXPERT.sub("0", name)].append((name, weight))
    matrices = []
    for path, copies in groups.items():
        weight, name = copies[0][1], path.removesuffix(".weight")
        used = [each for each, _ in copies if run.multiply_adds[each]]
        if not used:
            continue
        is_stacked = weight.ndim == 3 and bool(re.search("expert|moe", name))
        experts = len(weight) if is_stacked else len(copies)
        size = weight.numel() * len(copies) // experts
        inputs = run.inputs[used[0]]
        if weight.ndim == 2 and "expert" in name and experts == 1:
            # Some families stack their experts' matrices on top of each other.
            multiply_adds = run.multiply_adds[used[0]]
            if multiply_adds < size * tokens:
                experts = _first(config, "num_local_experts", "num_experts") or 1
                size //= experts
        passes = sum(run.multiply_adds[each] for each in used) / (size * tokens)
        active = 1.0
        if experts > 1:
            # The config knows best: a few families compute every expert, and mask the results.
            active = min(_first(config, "num_experts_per_tok", "moe_topk") or passes, experts)
            passes = 1
            name = re.sub(r"experts\.(?!0\.)", "experts.0.", name)
        if weight is head:
            name, part, passes = "lm_head", "head", 1
        elif _ROUTER.search(name):
            part = "router"
        else:
            part = "feed forward" if _FEED_FORWARD.search(name) else "attention"
        matrices.append(
            {
                "name": name,
                "part": part,
                "inputs": inputs,
                "outputs": size / inputs,
                "experts": experts,
                "active": active,
                "uses": max(round(passes), 1),
            }
        )
    return sorted(matrices, key=lambda matrix: matrix["part"] == "head")


def _attention(
    config: Any, tensors: list[CacheTensor], calls: list[Attending], value_bytes: int
) -> list[dict[str, Any]]:
    """Has an entry for each layer's keys and values, and others for its indexer or compressor."""
    groups = collections.defaultdict(list)
    for tensor in tensors:
        if tensor.law.kind not in ("fixed", "unfinished"):
            is_index = "index" in str(tensor.path)
            groups[tensor.layer, tensor.law, is_index].append(tensor)
    by_layer = {getattr(call.module, "layer_idx", None): call for call in calls}
    usual_heads = _first(config, "num_attention_heads") or 1
    entries = []
    for (layer, law, is_index), held in groups.items():
        values = sum(tensor.entry_bytes for tensor in held) / value_bytes
        kv_heads = held[0].shape[1] if len(held[0].shape) == 4 else 1
        entry: dict[str, Any] = {
            "layer": layer,
            "heads": usual_heads,
            "kv_heads": kv_heads,
            "cached_values": values,
        }
        call = by_layer.get(layer, calls[0] if calls else None)
        if is_index:
            heads = _first(config, "index_n_heads", "indexer_n_heads", "index_num_heads")
            entry |= {"heads": heads or kv_heads, "head_values": values / kv_heads}
        elif call:
            entry |= {"heads": call.heads, "head_values": call.key_size + call.value_size}
        else:
            entry["head_values"] = values / kv_heads
        if law.kind == "window":
            entry["window"] = law.size
        elif law.kind != "every":
            entry |= {"stride": law.size, "cached_values": values / law.size}
        if law.kind != "window" and not is_index and (layer, law, True) in groups:
            entry["selected"] = _first(config, "index_topk")
        entries.append(entry)
    cached = {layer for layer, _, _ in groups}
    if len(calls) > len(cached):
        for call in calls:
            if not cached or getattr(call.module, "layer_idx", None) not in {*cached, None}:
                entries.append(_without_cache(call, entries))
    return entries


def _fold_latent(config: Any, entry: dict[str, Any]) -> bool:
    """Gives a layer of latent attention its sizes in decoding, which attends to the latent itself.

    Returns whether transformers cached each head's keys and values, where an engine has the latent.
    """
    with contextlib.suppress(Exception):  # Few configs have fields for each layer.
        config = config.per_layer_config[entry["layer"]]
    if (rank := _first(config, "kv_lora_rank")) is None:
        return False
    latent = rank + (_first(config, "qk_rope_head_dim") or 0)
    expanded = entry["heads"] * entry["head_values"]
    was_expanded = bool(entry["kv_heads"] > 1 and entry["cached_values"] == expanded)
    if was_expanded:
        entry |= {"kv_heads": 1, "cached_values": latent}
    if entry["cached_values"] == latent:
        entry["decoding_head_values"] = latent + rank
    return was_expanded


def _without_cache(call: Attending, entries: list[dict[str, Any]]) -> dict[str, Any]:
    """The entry of a layer that attends to an earlier layer's cache, or to none."""
    window = getattr(call.module, "sliding_window", None)
    for lender in reversed(entries):
        if lender["cached_values"] and lender.get("window") == window:
            return {**lender, "cached_values": 0, "borrowed_values": lender["cached_values"]}
    size = call.key_size + call.value_size
    return {"heads": call.heads, "kv_heads": call.heads, "cached_values": 0, "head_values": size}


def _unfinished_groups(tensors: list[CacheTensor], value_bytes: int) -> list[dict[str, Any]]:
    """What a compressed cache holds beyond its average for a token, while a group is unfinished."""
    groups = []
    for tensor in tensors:
        values, (kind, size) = tensor.entry_bytes / value_bytes, tensor.law
        if kind == "unfinished":
            groups.append({"tokens": size, "buffered_values": values})
        elif kind in ("finished", "started"):
            groups.append({"tokens": size, "entry_values": values, "has_entry": kind == "started"})
    return groups
