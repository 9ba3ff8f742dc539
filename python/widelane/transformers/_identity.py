"""A model's identity: its weights and config, and the adapters and hooks that are switched on."""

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
from ._weights import lossy_wires_of, meshes_of, weights_of


class Identity:
    """The fingerprints of a model as it is now.

    With `rounded_to`, they are those that the model would have if loaded in that dtype.
    """

    def __init__(self, model: Model, rounded_to: torch.dtype | None = None) -> None:
        self._model, self._weights = model, weights_of(model, rounded_to)
        # Only the numbers in a weight's name count, because transformers sometimes renames and
        # reorders modules but keeps their numbers. Equal entries count once, so it does not matter
        # whether tied weights share memory or are copies.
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
        """Every fingerprint by which a profile or a stored chunk may refer to this model."""
        return [self.fingerprint, self.fingerprint_1]


def fingerprints(model: Model) -> list[str]:
    return Identity(model).fingerprints


def adapters_of(model: Model) -> str:
    """A digest of what changes the KV without changing a weight, or "" if nothing does.

    That is PEFT's adapters, and the lossy codecs of `attach` and of collectives. A witness would
    miss those codecs, because they leave a short pass exact.
    """
    states: list[Any] = []
    for module in modules_of(model):
        own = vars(module)
        if "_active_adapter" in own:
            names = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")
            states.append([own.get(name) for name in names])
    states += lossy_codecs_of(model) + lossy_wires_of(model)
    return _digest_of(states) if states else ""


def conditions_of(model: Model) -> int:
    """A hash of the adapters, the hooks and any replaced `forward`, valid within this process.

    A change means that the model must be measured again. An unchanged hash does not prove a cache
    right.
    """
    kinds: dict[Any, None] = dict.fromkeys(map(type, modules_of(model)))
    methods = [id(kind.forward) for kind in kinds]
    return hash((adapters_of(model), *hooks_of(model), *methods))


def _with_other_shards(own: str, mesh: Any) -> str:
    """Mixes in the other ranks' fingerprints and this rank's place, on which its KV depends too."""
    for group in mesh.get_all_groups():
        gathered = [""] * group.size()
        torch.distributed.all_gather_object(gathered, own, group)
        own = _digest_of(gathered)
    return _digest_of([own, mesh.get_coordinate()])


def _digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()
