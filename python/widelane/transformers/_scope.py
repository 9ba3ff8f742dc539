"""What a prefix's KV depends on, beside the weights and the tokens."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._arguments import parse_integer
from .._errors import wrong_type
from .._native import Error
from ._media import media_mask, media_span, placeholders_of
from ._model import Model


@dataclass(frozen=True)
class Scope:
    tenant: str
    adapter: str
    #: Each medium's digest, with the token at which it enters the key. That is the first
    #: placeholder at the latest, so a medium's KV is never stored under a key that lacks it.
    media: list[tuple[int, str]]
    #: The tokens from the first placeholder to the last.
    span: range
    #: The media at the tokens that the user gave, as version 1 keyed them. None if one of those
    #: tokens may come after its medium's KV.
    media_1: list[tuple[int, str]] | None

    def text_tokens(self, tokens: int) -> int:
        """How many of the first tokens can be computed from their ids, placeholders aside."""
        return tokens if self.span else min([tokens, *(token for token, _ in self.media)])


def scope_of(given: Any, model: Model, ids: torch.Tensor) -> Scope:
    """`given` is a tenant's name, or a dict with any of "tenant", "adapter" and "media"."""
    fields = {"tenant": given} if given is None or isinstance(given, str) else given
    if not isinstance(fields, Mapping):
        raise wrong_type("scope", "a dict, or a tenant's name", given)
    if unknown := fields.keys() - {"tenant", "adapter", "media"}:
        raise Error(f'scope takes "tenant", "adapter" and "media", not {unknown.pop()!r}')
    names = {
        name: "" if fields.get(name) is None else fields[name] for name in ("tenant", "adapter")
    }
    for name, value in names.items():
        if not isinstance(value, str):
            raise wrong_type(f"the scope's {name}", "a string", value)
    media, span = _media_in(fields.get("media")), media_span(model, ids)
    if span and not media:
        name = placeholders_of(model)[int(ids[span.start])]
        raise Error(f'the tokens hold the {name}: name what it stands for in scope["media"]')
    is_media = media_mask(model, ids)
    starts = (is_media & ~torch.nn.functional.pad(is_media, (1, 0))[:-1]).nonzero().flatten()
    is_in_time = not span or all(token <= span.start for token, _ in media)
    is_in_time = is_in_time or sorted(token for token, _ in media) == starts.tolist()
    return Scope(
        str(names["tenant"]),
        str(names["adapter"]),
        [(min(token, span.start), digest) for token, digest in media] if span else media,
        span,
        media if is_in_time else None,
    )


def _media_in(given: Any) -> list[tuple[int, str]]:
    if isinstance(given, Mapping):
        return [
            (parse_integer("a medium's token", token, 0, 1 << 62), _digest_of(medium))
            for token, medium in given.items()
        ]
    several = () if given is None else given if isinstance(given, (list, tuple)) else [given]
    return [(0, _digest_of(medium)) for medium in several]


def _digest_of(medium: Any) -> str:
    if isinstance(medium, str):
        return f"name {medium}"
    if isinstance(medium, torch.Tensor):
        values = medium.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        return f"{medium.dtype} {list(medium.shape)} {hashlib.sha256(values.data).hexdigest()}"
    if isinstance(medium, (bytes, bytearray)):
        return f"bytes {hashlib.sha256(medium).hexdigest()}"
    raise wrong_type("a medium", "a digest, bytes or a tensor", medium)
