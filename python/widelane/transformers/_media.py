"""Where pictures, videos and sounds stand in a prompt. Their KV cannot be computed from ids."""

import re

import torch

from ._model import Model, takes
from ._rope_deltas import has_rope_deltas

_PLACEHOLDER = re.compile(r"(image|img|video|audio|patch)(_context)?_token_(id|index)")


def placeholders_of(model: Model) -> dict[int, str]:
    """The ids that stand for media, each with the name of its field in the config."""
    config = model.config
    names = [*config.attribute_map, *vars(config)]
    fields = {name: getattr(config, name, None) for name in names if _PLACEHOLDER.fullmatch(name)}
    return {token: name for name, token in reversed(fields.items()) if isinstance(token, int)}


def media_mask(model: Model, ids: torch.Tensor) -> torch.Tensor:
    return torch.isin(ids, torch.tensor([*placeholders_of(model)], dtype=ids.dtype).to(ids.device))


def media_span(model: Model, ids: torch.Tensor) -> range:
    """From one row's first placeholder to its last. It is empty if there is none."""
    places = media_mask(model, ids).nonzero()
    return range(int(places[0]), int(places[-1]) + 1) if len(places) else range(0)


def reads_media_only_from_the_start(model: Model) -> bool:
    """Whether the model computes a picture's positions or mask as if the cache were empty."""
    typed = takes(model, "token_type_ids") or takes(model, "mm_token_type_ids")
    return typed or has_rope_deltas(model)
