"""What a prefix's KV depends on, beside the weights and the tokens."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .._arguments import parse_integer
from .._errors import wrong_type
from .._native import Error
from ._model import Model, text_config

_MEDIA_TOKENS = ("image_token_id", "video_token_id", "audio_token_id")
# Settings that change KV and leave a model's fingerprint alone.
_ARITHMETIC = re.compile(r"_eps|scal(e|ing|ar)|softcap|multiplier|_act\b|activation|alibi|clip_")


@dataclass(frozen=True)
class Scope:
    tenant: str
    adapter: str
    #: Each with the token at which it enters.
    media: list[tuple[int, str]]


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
    media = _media_in(fields.get("media"))
    for name in () if media else _MEDIA_TOKENS:
        token = getattr(model.config, name, None)
        if token is not None and bool((ids == token).any()):
            raise Error(f'the tokens hold the {name}: name what it stands for in scope["media"]')
    return Scope(
        str(names["tenant"]), json.dumps([names["adapter"], _active_adapters(model)]), media
    )


def arithmetic_of(model: Model) -> dict[str, Any]:
    settings = vars(text_config(model)).items()
    return {
        name: value
        for name, value in sorted(settings)
        if isinstance(value, (int, float, str)) and _ARITHMETIC.search(name)
    }


def _active_adapters(model: Model) -> list[str]:
    """A PEFT model has the same weights whichever of its adapters are switched on."""
    states = set()
    for module in model.modules() if hasattr(model, "peft_config") else ():
        if "_active_adapter" in vars(module):
            switches = (module.active_adapters, module.disable_adapters)
            states.add(repr((switches, getattr(module, "scaling", None))))
    return sorted(states)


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
