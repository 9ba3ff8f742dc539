"""vLLM's pages as the library's pools: [blocks, heads, tokens in a block, channels]."""

import itertools
import re
from collections.abc import Collection
from typing import Any

import torch

from .. import _native, _torch
from .._native import Error
from ._packing import PLAIN_BACKENDS, backend_of, is_packed_by_spec
from ._settings import Settings


class Pages:
    def __init__(self, settings: Settings, caches: dict[str, torch.Tensor], rank: int) -> None:
        layers, seen, sizes = [], set(), set()
        #: The layers that stay lossless under any codec, grouped by the reason.
        self.exact: dict[str, list[int]] = {}
        for name, number in _numbered(settings, settings.specs.keys() & caches.keys()):
            cache, spec = caches[name], settings.specs[name]
            if (
                not isinstance(cache, torch.Tensor)
                or cache.dim() != 4
                or settings.block_tokens % cache.shape[2]
            ):
                shape = list(getattr(cache, "shape", ()))
                raise Error(
                    f"the pages of {name} are {shape}, not [blocks, heads, tokens, channels]"
                )
            # Some layers read another's cache.
            if cache.data_ptr() in seen:
                continue
            seen.add(cache.data_ptr())
            sizes.add(cache.shape[2])
            backend = backend_of(settings.config, name)
            obstacle = _obstacle(settings, spec, cache, backend)
            if obstacle:
                self.exact.setdefault(obstacle, []).append(number)
                keys, values = _torch.view_in_place(cache), None
            else:
                keys, values = map(_torch.view_in_place, _halves(cache, spec, backend))
            layers.append((number, keys, values, _first_head(settings, spec, rank), bool(obstacle)))
            self.device = cache.device
        for name in sorted(caches.keys() - settings.specs.keys()):
            if not isinstance(cache := caches[name], torch.Tensor) or cache.data_ptr() not in seen:
                raise Error(f"{name} keeps a state that is not part of the KV cache's blocks")
        if len(sizes) != 1:
            raise Error(
                f"the layers' kernels take blocks of {sorted(sizes)} tokens, not of one size"
            )
        self.pools = _native.Pools(layers)
        self.layers = [layer[0] for layer in layers]
        self._split = settings.block_tokens // sizes.pop()

    def blocks_of(self, blocks: list[int]) -> list[int]:
        """Converts the scheduler's block ids to the kernel's, whose blocks may be smaller."""
        return [block * self._split + i for block in blocks for i in range(self._split)]


def number_in(name: str) -> int:
    found = re.search(r"\.(\d+)(?:\.|$)", name)
    if not found:
        raise Error(f"the layer {name} has no number in its name")
    return int(found[1])


def _numbered(settings: Settings, names: Collection[str]) -> list[tuple[str, int]]:
    """The layers in an order that every process agrees on, each with a unique number.

    A draft model's layers count from 0 again. They get numbers past the main model's, so that no
    profile mistakes them for the main model's layers.
    """
    ordered = sorted(names, key=lambda name: ("draft" in name, number_in(name), name))
    count = settings.config.model_config.hf_text_config.num_hidden_layers
    spare = itertools.count(max([count, *(number_in(name) + 1 for name in names)]))
    numbered: dict[int, str] = {}
    for name in ordered:
        if "draft" in name or (number := number_in(name)) in numbered:
            number = next(spare)
        numbered[number] = name
    return [(name, number) for number, name in sorted(numbered.items())]


def _obstacle(
    settings: Settings, spec: Any, cache: torch.Tensor, backend: str | None
) -> str | None:
    if cache.dtype not in _torch.LOSSY_DTYPES or spec.kv_quant_mode:
        return "their pages are quantised already"
    if type(spec).__name__ == "MLAAttentionSpec":
        return "they have latent attention (MLA)"
    width = spec.head_size + spec.head_size_v
    has_plain_shape = (cache.shape[1], cache.shape[3]) == (spec.num_kv_heads, width)
    if settings.is_packed or is_packed_by_spec(spec) or not has_plain_shape:
        return "their kernel packs its pages"
    if backend is not None and backend not in PLAIN_BACKENDS:
        return f"the form of {backend}'s pages is not known"
    return None


def _halves(cache: torch.Tensor, spec: Any, backend: str | None) -> tuple[torch.Tensor, ...]:
    if backend != "CPU_ATTN":
        return cache[..., : spec.head_size], cache[..., spec.head_size :]
    # In CPU_ATTN, a head's page is its keys, transposed, followed by its values.
    blocks, heads, tokens, _ = cache.shape
    keys, values = cache.view(blocks, heads, 2, -1).unbind(2)
    return keys.unflatten(2, (-1, tokens)).mT, values.unflatten(2, (tokens, -1))


def _first_head(settings: Settings, spec: Any, rank: int) -> int:
    ranks = settings.config.parallel_config.tensor_parallel_size
    heads = min(settings.config.model_config.get_total_num_kv_heads(), ranks * spec.num_kv_heads)
    return int(rank * heads // ranks)
