"""vLLM's pages, as the store takes them."""

import itertools
import math
import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import torch

from .. import Error
from ..engine import PagedCache, PagedLayer, PagedPrefix
from ._kinds import is_recurrent
from ._messages import RELEASED, Part
from ._packing import PLAIN_BACKENDS, backend_of, float8_of, is_packed_by_spec
from ._sequence import Place
from ._settings import Settings
from ._storage import round_up

_LOSSY_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Pages:
    def __init__(self, settings: Settings, caches: dict[str, torch.Tensor], place: Place) -> None:
        self._settings, self._place = settings, place
        #: The attention layers that stay lossless under any codec, grouped by the reason.
        self.exact: dict[str, list[int]] = {}
        #: By group: how many of the kernel's blocks make one of the scheduler's.
        self._splits: dict[int, int] = {}
        own = _own_caches(settings, caches)
        self.device = next(iter(own.values())).device
        recurrent = {name for name in own if is_recurrent(settings.specs[name])}
        #: Each recurrent state as (group, [blocks, ...]).
        self._states = [
            (settings.group_of[name], state)
            for name in sorted(recurrent)
            for state in _states_of(name, own[name], settings.specs[name])
        ]
        #: Each layer's `group` is vLLM's.
        self.layers = [
            self._layer_of(name, number, own[name])
            for name, number in _numbered(settings, own.keys() - recurrent)
        ]
        held = {layer.group for layer in self.layers} | {group for group, _ in self._states}
        #: The numbers of the kinds that this worker has layers of.
        self.kinds = {i for i, kind in enumerate(settings.kinds) if held & set(kind.groups)}
        self._caches = {RELEASED: cache_of([_as_released(layer) for layer in self.layers])}
        for number, kind in enumerate(settings.kinds):
            self._caches[number] = cache_of(
                [
                    replace(layer, group=kind.groups.index(layer.group))
                    for layer in self.layers
                    if layer.group in kind.groups
                ]
            )

    def has(self, part: Part) -> bool:
        return part.kind in self.kinds or part.kind == RELEASED

    def paged(self, part: Part, is_counted: bool = True) -> PagedPrefix:
        """The part with this worker's key, and its own pages."""
        groups = self._groups_of(part)
        paged = PagedPrefix(
            part.sequence.prefix(self._place),
            first=part.first,
            last=part.last,
            is_counted=is_counted,
        )
        if part.sequence.has_state:
            block_of = dict(zip(groups, part.blocks, strict=True))
            return replace(paged, state=[pool[block_of[group][0]] for group, pool in self._states])
        tables = [self._in_kernel_blocks(*each) for each in zip(groups, part.blocks, strict=True)]
        return replace(paged, cache=self._caches[part.kind], blocks=tables)

    def _groups_of(self, part: Part) -> list[int]:
        if part.kind == RELEASED:
            return list(range(len(part.blocks)))
        return self._settings.kinds[part.kind].groups

    def _in_kernel_blocks(self, group: int, blocks: list[int]) -> list[int]:
        if (split := self._splits.get(group, 1)) == 1:
            return blocks
        return [block and block * split + i for block in blocks for i in range(split)]

    def _layer_of(self, name: str, number: int, cache: torch.Tensor) -> PagedLayer:
        settings = self._settings
        spec, group = settings.specs[name], settings.group_of[name]
        split, rest = divmod(settings.block_sizes[group], cache.shape[2])
        if rest or self._splits.setdefault(group, split) != split:
            raise Error(
                f"the kernel of {name} takes blocks of {cache.shape[2]} tokens, which do not fit "
                "those of its group"
            )
        backend = backend_of(settings.config, name)
        if float8 := float8_of(settings.config, spec):
            cache = cache.view(float8)
        if obstacle := _obstacle(settings, spec, cache, backend):
            self.exact.setdefault(obstacle, []).append(number)
            return PagedLayer(number, cache, group=group, is_exact=True)
        keys, values = _halves(cache, spec, backend)
        first_head = _first_head(settings, spec, self._place[1])
        return PagedLayer(number, keys, values, group=group, first_head=first_head)


def cache_of(layers: list[PagedLayer]) -> PagedCache:
    """vLLM's null block is its first."""
    return PagedCache(layers, null_block=0, widens_float8=True)


def is_float8(layer: PagedLayer) -> bool:
    return layer.keys.dtype in (torch.float8_e4m3fn, torch.float8_e5m2)


def number_in(name: str) -> int:
    found = re.search(r"\.(\d+)(?:\.|$)", name)
    if not found:
        raise Error(f"the layer {name} has no number in its name")
    return int(found[1])


def _own_caches(settings: Settings, caches: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """The caches, without those of the layers that read another layer's."""
    owners: dict[tuple[int, int], str] = {}
    for name in sorted(settings.specs.keys() & caches.keys(), key=_order_of):
        if not isinstance(cache := caches[name], torch.Tensor) or cache.dim() != 4:
            shape = list(getattr(cache, "shape", ()))
            raise Error(f"the pages of {name} are {shape}, not [blocks, heads, tokens, channels]")
        # Layers of different groups lie in the same memory, but use different blocks of it.
        owners.setdefault((settings.group_of[name], cache.data_ptr()), name)
    addresses = {address for _, address in owners}
    for name in sorted(caches.keys() - settings.specs.keys()):
        if not isinstance(cache := caches[name], torch.Tensor) or cache.data_ptr() not in addresses:
            raise Error(f"{name} keeps a state that is not part of the KV cache's blocks")
    if not owners:
        raise Error("a worker has no layer with a KV cache")
    return {name: caches[name] for name in owners.values()}


def _states_of(name: str, pages: torch.Tensor, spec: Any) -> list[torch.Tensor]:
    """A recurrent layer's states, which lie one after another in each page's bytes."""
    if pages.shape[1:3] != (1, 1) or pages.itemsize != 1:
        raise Error(f"the pages of {name} are {list(pages.shape)}, not [blocks, 1, 1, bytes]")
    states, start, alignment = [], 0, getattr(spec, "state_alignment", 1)
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        size = math.prod(shape) * dtype.itemsize
        states.append(pages[:, 0, 0, start : start + size].view(dtype).unflatten(1, shape))
        start += round_up(size, alignment)
    if start != spec.state_content_size_bytes:
        raise Error(f"the pages of {name} hold more than the states that its spec lists")
    return states


def _is_draft(name: str) -> bool:
    return "draft" in name or "mtp." in name


def _order_of(name: str) -> tuple[bool, int, str]:
    return _is_draft(name), number_in(name), name


def _numbered(settings: Settings, names: Collection[str]) -> list[tuple[str, int]]:
    """The layers in an order that every process agrees on, each with a unique number.

    A draft model's layers count from 0 again. They get numbers past the main model's, so that no
    profile mistakes them for the main model's layers.
    """
    count = settings.config.model_config.hf_text_config.num_hidden_layers
    spare = itertools.count(max([count, *(number_in(name) + 1 for name in names)]))
    numbered: dict[int, str] = {}
    for name in sorted(names, key=_order_of):
        if _is_draft(name) or (number := number_in(name)) in numbered:
            number = next(spare)
        numbered[number] = name
    return [(name, number) for number, name in sorted(numbered.items())]


def _as_released(layer: PagedLayer) -> PagedLayer:
    """The first release stored an fp8 page as bytes, with its keys and values together."""
    if not is_float8(layer):
        return layer
    pages = layer.keys.view(torch.uint8)
    if layer.values is not None:
        width = pages.shape[3] + layer.values.shape[3]
        pages = pages.as_strided((*pages.shape[:3], width), pages.stride())
    return PagedLayer(layer.number, pages, group=layer.group, is_exact=True)


def _obstacle(
    settings: Settings, spec: Any, cache: torch.Tensor, backend: str | None
) -> str | None:
    is_quantised = cache.dtype not in _LOSSY_DTYPES or spec.kv_quant_mode
    if is_quantised and float8_of(settings.config, spec) is None:
        return "their pages are quantised already"
    if type(spec).__name__ == "MLAAttentionSpec":
        return "they have latent attention (MLA)"
    width = spec.head_size + spec.head_size_v
    has_plain_shape = (cache.shape[1], cache.shape[3]) == (spec.num_kv_heads, width)
    if settings.is_packed or is_packed_by_spec(settings.config, spec) or not has_plain_shape:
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
    """With more ranks than heads, neighbouring ranks hold the same head."""
    ranks = settings.config.parallel_config.tensor_parallel_size
    heads = ranks * spec.num_kv_heads
    if spec.num_kv_heads == 1:
        total = settings.config.model_config.get_total_num_kv_heads()
        heads = min(getattr(spec, "max_tp_shards", None) or total, ranks)
    return int(rank * heads // ranks)
