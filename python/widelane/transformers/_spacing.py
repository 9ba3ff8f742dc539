"""Chooses the checkpoints of a prompt: the token counts at which its state is recorded.

Nothing says where a shared document ends and its question starts. So most checkpoints lie on a
geometric grid that is the same for all prompts. Their number grows only with the logarithm of the
length, and a lookup knows where to ask for them.
"""

import enum
import itertools
from collections.abc import Iterable, Iterator

import torch

from ._media import media_span, reads_media_only_from_the_start
from ._model import Model

# In chunks. After these, the grid repeats its last three steps at twice the size, so each point is
# more than three quarters of the next, or only one chunk before it.
_FIRST_POINTS = (1, 2, 3, 4, 5, 6, 8, 10, 13, 16)
# A chat template may write its last few tokens in another way once the answer is history.
_TEMPLATE_TOKENS = 32


class Cuts(enum.Enum):
    """Where a pass of a model's recurrent layers can be cut without changing their results."""

    ANYWHERE = enum.auto()
    #: A single token takes the path for decoding, which in some models computes something else.
    INTO_SEVERAL_TOKENS = enum.auto()
    #: Mamba 1 continues a state only by a single token.
    BEFORE_THE_LAST_TOKEN = enum.auto()

    def among(self, cuts: list[int], tokens: int) -> list[int]:
        """Those of the rising `cuts` that can be made together, in a pass of `tokens` tokens."""
        least = max(tokens - 1, 1) if self is Cuts.BEFORE_THE_LAST_TOKEN else 1
        kept, end = [], tokens
        for cut in reversed([cut for cut in cuts if least <= cut <= tokens]):
            if self is not Cuts.INTO_SEVERAL_TOKENS or 1 not in (cut, end - cut):
                kept.append(end := cut)
        return kept[::-1]


def shared_checkpoints(model: Model, ids: torch.Tensor, chunk_tokens: int) -> set[int]:
    """The checkpoints that do not depend on how a prompt ends: the grid, and its media's end."""
    grid = (chunks * chunk_tokens for chunks in _grid())
    return {*itertools.takewhile(lambda point: point < len(ids), grid), media_span(model, ids).stop}


def default_checkpoints(
    model: Model, ids: torch.Tensor, chunk_tokens: int, window: int, cuts: Cuts
) -> set[int]:
    """`window` is the narrowest one of a model that has no recurrent layer, and otherwise 0."""
    last = len(ids) - (2 if cuts is Cuts.INTO_SEVERAL_TOKENS else 1)
    # A lookup searches the last two shared chunks by itself, so it finds these without a grid.
    boundary = (len(ids) - _TEMPLATE_TOKENS) // chunk_tokens * chunk_tokens
    near_the_end = {boundary - 2 * chunk_tokens, boundary, last}
    points = {p for p in shared_checkpoints(model, ids, chunk_tokens) | near_the_end if p > 0}
    # Until a window is full, no token has been dropped. One checkpoint there serves every chunk
    # before it.
    return {point if point > window else min(window - 1, last) for point in points}


def resumable(model: Model, ids: torch.Tensor, points: Iterable[int]) -> list[int]:
    """Sorts the checkpoints, and leaves out those that would part a prompt's pictures."""
    span = media_span(model, ids)
    text = 0 if span and reads_media_only_from_the_start(model) else span.start
    return sorted(point for point in set(points) if point > 0 and not text < point < span.stop)


def _grid() -> Iterator[int]:
    yield from _FIRST_POINTS
    for doublings in itertools.count(1):
        yield from (point << doublings for point in _FIRST_POINTS[-3:])
