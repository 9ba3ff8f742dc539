"""What a model is: its weights and config, and the adapters and hooks that are switched on."""

import functools
import hashlib
import json
import re
from typing import Any

import torch

from .._config_identity import settings_of
from ..torch._attach import lossy_codecs_of
from ._model import Model, hooks_of, modules_of
from ._version_1 import fingerprint_1
from ._weights import meshes_of, weights_of


class Identity:
    """Of a model as it is now. `rounded_to` gives that of the model loaded in another dtype."""

    def __init__(self, model: Model, rounded_to: torch.dtype | None = None) -> None:
        self._model, self._weights = model, weights_of(model, rounded_to)
        # transformers renames and reorders modules now and then, but keeps their numbers. Equal
        # entries count once, so it does not matter whether tied weights have been copied apart.
        entries = {
            ".".join(re.findall(r"(?<![^.])\d+(?![^.])", weight.name)) + ":" + weight.digest.hex()
            for weight in self._weights
        }
        self.fingerprint = _digest_of([sorted(entries), settings_of(model.config)])
        for mesh in meshes_of(model):
            self.fingerprint = _with_other_shards(self.fingerprint, mesh)

    @functools.cached_property
    def fingerprint_1(self) -> str:
        return fingerprint_1(self._model, self._weights)

    @property
    def fingerprints(self) -> list[str]:
        """All that a profile or a stored chunk may know it by."""
        return [self.fingerprint, self.fingerprint_1]


def fingerprints(model: Model) -> list[str]:
    return Identity(model).fingerprints


def adapters_of(model: Model) -> str:
    """A digest of what can be switched without changing a weight: PEFT's adapters, and the lossy
    codecs of `attach`, which leave a short pass exact. It is empty if there is neither.
    """
    states: list[Any] = []
    for module in modules_of(model):
        own = vars(module)
        if "_active_adapter" in own:
            names = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
            states.append([own.get(name) for name in names])
    states += lossy_codecs_of(model)
    return _digest_of(states) if states else ""


def conditions_of(model: Model) -> int:
    """Changes with the adapters, the hooks and any replaced `forward`, within this process.

    It says when the model is worth measuring again, and never that a cache is right.
    """
    kinds: dict[Any, None] = dict.fromkeys(map(type, modules_of(model)))
    methods = [id(kind.forward) for kind in kinds]
    return hash((adapters_of(model), *hooks_of(model), *methods))


def _with_other_shards(own: str, mesh: Any) -> str:
    """A rank's KV depends on every rank's shards, and on which rank it is."""
    for group in mesh.get_all_groups():
        gathered = [""] * group.size()
        torch.distributed.all_gather_object(gathered, own, group)
        own = _digest_of(gathered)
    return _digest_of([own, mesh.get_coordinate()])


def _digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
