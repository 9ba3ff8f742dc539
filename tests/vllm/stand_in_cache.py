"""One rank's KV cache in the stand-in, and what the stand-in's model reads and writes in it."""

import math
import zlib
from typing import NamedTuple

import torch
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

JUNK = 99


class Group(NamedTuple):
    names: list[str]
    spec: object
    manager: object


class Cache:
    def __init__(self, groups, blocks, layout, split, float8):
        """As in vLLM, the groups lie in the same memory. `float8` is what byte pages hold."""
        self._groups, self._float8, self.pools = groups, float8, []
        layers = max(len(group.names) for group in groups)
        page = max(group.spec.page_size_bytes for group in groups)
        self.memory = torch.full((layers, blocks, page), JUNK, dtype=torch.uint8)
        for names, spec, _ in groups:
            own = self.memory[: len(names), :, : spec.page_size_bytes]
            if isinstance(spec, MambaSpec):
                self.pools.append(own.view(torch.int8)[:, :, None, None])
                continue
            width = spec.state_content_size_bytes // spec.dtype.itemsize
            sizes = len(names), blocks * split, spec.num_heads, spec.block_size // split, width
            if len(groups) > 1:
                self.pools.append(own.view(spec.dtype).view(sizes))
                continue
            order = KVCacheLayout[layout].stride_order
            strides = torch.empty_permuted(sizes, order, device="meta").stride()
            self.pools.append(self.memory.view(spec.dtype).as_strided(sizes, strides))

    def by_name(self):
        return {
            name: layer
            for group, pool in zip(self._groups, self.pools, strict=True)
            for name, layer in zip(group.names, pool, strict=True)
        }

    def prepare(self, step):
        """What vLLM does to new blocks before a step."""
        self.memory[:, step.new_block_ids_to_zero or []] = 0
        for copy in step.kv_cache_block_copies or ():
            self.memory[:, copy.dst_block_id] = self.memory[:, copy.src_block_id]

    def compute(self, history, first, tables, managers, tolerance):
        """Writes the tokens from `first` on, and checks all that they depend on.

        `history` has a number for each token, which stands for it and for all before it.
        """
        for number, (group, table) in enumerate(zip(self._groups, tables, strict=True)):
            pool, size = self.pools[number], group.spec.block_size
            if isinstance(group.spec, MambaSpec):
                if first:
                    found = pool[:, table[(first - 1) // size], 0, 0]
                    assert torch.equal(found, _state(group, history[first - 1]))
                pool[:, table[(len(history) - 1) // size], 0, 0] = _state(group, history[-1])
                continue
            cells = _cells(group, pool.shape[2] * pool.shape[4]).unflatten(1, (pool.shape[2], -1))
            phases = (history % 10007)[:, None, None, None] + 0.37 * cells
            dtype = self._float8 or pool.dtype
            wanted = (phases.sin() * 50 + 50).to(dtype)
            positions, rows = torch.arange(len(history)), pool.shape[3]
            slots = torch.tensor(table)[positions // size] * size + positions % size
            pool[:, slots[first:] // rows, :, slots[first:] % rows] = wanted[first:].view(
                pool.dtype
            )
            start = managers[number].get_num_skipped_tokens(first)
            found = pool[:, slots[start:] // rows, :, slots[start:] % rows].view(dtype)
            assert (found.float() - wanted[start:].float()).abs().max() <= tolerance
            # Kernels read whole blocks, where another group's bytes could be NaN.
            if any(isinstance(each.spec, MambaSpec) for each in self._groups):
                assert (pool[:, slots[-1] // rows].abs() < 200).all()


def _cells(group, count):
    """A number for each of a layer's values, whichever group the layer is in."""
    return torch.tensor(
        [[zlib.crc32(name.encode()) % 1000] for name in group.names]
    ) + torch.arange(count)


def _state(group, history):
    """Each layer's states after a token, as bytes."""
    parts = []
    for shape, dtype in zip(group.spec.shapes, group.spec.dtypes, strict=True):
        cells = _cells(group, math.prod(shape))
        parts.append((history % 10007 + 0.37 * cells).sin().to(dtype).view(torch.int8))
    return torch.cat(parts, 1)
