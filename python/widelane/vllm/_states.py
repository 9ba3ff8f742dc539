"""Finds the blocks in which vLLM keeps recurrent states for its own prefix cache."""

from collections import defaultdict
from typing import Any

from vllm.v1.core.kv_cache_utils import get_block_hash

from ._kinds import Kind
from ._storage import round_down


def offered_states(pool: Any, kind: Kind, request: Any, offers: list[Any]) -> dict[int, list[int]]:
    """For each position at which a step leaves every group's state, the blocks that hold them.

    `offers` are vLLM's, as (group, block, position). One whose block has been reallocated since is
    dropped.
    """
    found: dict[int, dict[int, int]] = defaultdict(dict)
    for group, block, position in offers:
        held = pool.blocks[block].block_hash
        if held is not None and get_block_hash(held) == _hash_at(pool, request, position):
            found[position][group] = block
    return {
        position: [blocks[group] for group in kind.groups]
        for position, blocks in found.items()
        if blocks.keys() == set(kind.groups)
    }


def final_states(pool: Any, kind: Kind, request: Any, computed: int) -> dict[int, list[int]]:
    """The same for the last block boundary of an answer, which vLLM keeps but does not offer."""
    position = round_down(computed, kind.block_tokens)
    wanted = _hash_at(pool, request, position)
    if position < request.num_prompt_tokens or wanted is None:
        return {}
    blocks = pool.get_cached_block(wanted, kind.groups)
    return {position: [block.block_id for block in blocks]} if blocks else {}


def _hash_at(pool: Any, request: Any, position: int) -> Any:
    index = position // pool.hash_block_size - 1
    return request.block_hashes[index] if 0 <= index < len(request.block_hashes) else None
