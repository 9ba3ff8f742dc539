"""vLLM's pages as the library's pools: [blocks, heads, tokens in a block, channels]."""

import re
from typing import Any

import torch

from .. import _native, _torch
from .._native import Error
from ._settings import Settings


class Pages:
    def __init__(self, settings: Settings, caches: dict[str, torch.Tensor], rank: int) -> None:
        layers, seen, sizes = [], set(), set()
        #: The layers that stay lossless under any codec, by the reason.
        self.exact: dict[str, list[int]] = {}
        for name in sorted(settings.specs.keys() & caches.keys(), key=_number_in):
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
            number = _number_in(name)
            obstacle = _obstacle(settings, spec, cache)
            if obstacle:
                self.exact.setdefault(obstacle, []).append(number)
                keys, values = _torch.view_in_place(cache), None
            else:
                keys, values = map(
                    _torch.view_in_place, _halves(cache, spec, _backend_of(settings, name))
                )
            layers.append((number, keys, values, _first_head(settings, spec, rank), bool(obstacle)))
            self.device = cache.device
        if len(sizes) != 1:
            raise Error(
                f"the layers' kernels take blocks of {sorted(sizes)} tokens, not of one size"
            )
        self.pools = _native.Pools(layers)
        self.layers = [layer[0] for layer in layers]
        self._split = settings.block_tokens // sizes.pop()

    def blocks_of(self, blocks: list[int]) -> list[int]:
        """A kernel may see each of the scheduler's blocks as several."""
        return [block * self._split + i for block in blocks for i in range(self._split)]


def _number_in(name: str) -> int:
    found = re.search(r"\.(\d+)(?:\.|$)", name)
    if not found:
        raise Error(f"the layer {name} has no number in its name")
    return int(found[1])


def _obstacle(settings: Settings, spec: Any, cache: torch.Tensor) -> str | None:
    if cache.dtype not in _torch.LOSSY_DTYPES or spec.kv_quant_mode:
        return "their pages are quantised already"
    if type(spec).__name__ == "MLAAttentionSpec":
        return "they have latent attention (MLA)"
    width = spec.head_size + spec.head_size_v
    if settings.is_opaque or (cache.shape[1], cache.shape[3]) != (spec.num_kv_heads, width):
        return "their kernel packs its pages"
    return None


def _backend_of(settings: Settings, name: str) -> str:
    layer = settings.config.compilation_config.static_forward_context.get(name)
    return str(layer.get_attn_backend().get_name()) if layer is not None else ""


def _halves(cache: torch.Tensor, spec: Any, backend: str) -> tuple[torch.Tensor, ...]:
    if backend != "CPU_ATTN":
        return cache[..., : spec.head_size], cache[..., spec.head_size :]
    # A head's page there is its keys, transposed, and then its values.
    blocks, heads, tokens, _ = cache.shape
    keys, values = cache.view(blocks, heads, 2, -1).unbind(2)
    return keys.unflatten(2, (-1, tokens)).mT, values.unflatten(2, (tokens, -1))


def _first_head(settings: Settings, spec: Any, rank: int) -> int:
    ranks = settings.config.parallel_config.tensor_parallel_size
    heads = min(settings.config.model_config.get_total_num_kv_heads(), ranks * spec.num_kv_heads)
    return int(rank * heads // ranks)
