"""Restores a KV cache from a dump's bytes."""

from typing import Any

import torch
from transformers import cache_utils

from .._errors import raises_error
from .._link import decode
from .._native import Error
from .._profile import Profile, ProfileLike, as_profile
from ._behaviour import Behaviour, Unmeasurable, behaviour_of
from ._dump_description import checked_rows, reading_description
from ._dump_file import read_dump
from ._identity import Identity, adapters_of
from ._kv import decode_kv
from ._layers import Layer, batch_of, put_together
from ._model import Model, check_model, dtype_name, input_device, layer_devices, name_of
from ._origin import LOSSY_MARK, Origin
from ._rope_deltas import write_rope_deltas
from ._undisturbed import undisturbed
from ._witness import Witness, witness_of


@raises_error
def load_cache(data: Any, model: Model, *, profile: "ProfileLike | None" = None) -> Any:
    """Restores what `dump_cache` made, as a DynamicCache on the devices of `model`'s layers.

    It raises an Error unless `model` computes what the dump's model did. The cache's
    `widelane_lossy` lists the lossy codecs that it has been through.
    """
    check_model(model)
    version, description, frames = read_dump(data)
    with reading_description():
        fingerprint, name = description["fingerprint"], description["model"]
        adapters, witness, deltas = None, None, None
        if version > 1:
            adapters, deltas = description["adapters"], [*map(int, description["rope_deltas"])]
            witness = description["witness"] and Witness.from_json(description["witness"])
    identity = Identity(model)
    if fingerprint != (identity.fingerprint if version > 1 else identity.fingerprint_1):
        raise _misfit(name, model, "has other weights or settings")
    if adapters not in (None, adapters_of(model)):
        raise _misfit(name, model, "has other adapters, or another lossy attach(), switched on")
    behaviour = _checked_behaviour(model, identity, witness, name)
    with reading_description():
        restorer = _Restorer(description, frames, model)
        if calibrated := description["calibrated"]:
            restorer.decode_parts(calibrated["parts"], _checked(profile, description))
        if description["model_dtype"] != dtype_name(model.dtype):
            restorer.convert(description["model_dtype"], model.dtype)
        tokens, lossy = description["tokens"], tuple(description["lossy"])
        restorer.compact_indices()
        cache = put_together(restorer.layers, model, tokens)
    setattr(cache, LOSSY_MARK, lossy)
    is_counted = tokens or not batch_of(restorer.layers)
    is_recurrent = any(layer.states for layer in restorer.layers)
    takes_single_steps = behaviour and not (behaviour.continues_in_bulk or behaviour.no_reuse)
    Origin(
        tokens if is_counted else None,
        deltas or None,
        ids_digest=description.get("ids_digest"),
        coded=tokens * bool(lossy),
        continues_in_bulk=not (is_recurrent and takes_single_steps),
    ).mark(cache)
    if deltas and tokens:
        write_rope_deltas(model, deltas)
    return cache


def _misfit(name: str, model: Model, difference: str) -> Error:
    return Error(
        f"the dump is for another model: it was made with {name!r}, and {name_of(model)!r} "
        + difference
    )


def _checked_behaviour(
    model: Model, identity: Identity, witness: Witness | None, name: str
) -> Behaviour | None:
    """Returns the model's behaviour, or None if it cannot be measured.

    It raises unless the model reproduces the dump's witness.
    """
    with undisturbed(model):
        try:
            behaviour = behaviour_of(model, identity)
        except Unmeasurable:
            if witness:
                raise
            return None
        if behaviour.lost_state:
            raise Error(behaviour.lost_state)
        if witness and not witness_of(model, behaviour, witness.position).agrees_with(witness):
            raise _misfit(
                name,
                model,
                "computes other keys and values from the same weights: a hook, a buffer or the "
                "model's code differs",
            )
    return behaviour


def _checked(given: "ProfileLike | None", description: dict[str, Any]) -> Profile:
    needed = description["calibrated"]["profile"]
    if given is None:
        raise Error(f"this {description['codec']} dump needs its profile, {needed}: pass profile=")
    profile = as_profile(given)
    if profile.fingerprint != needed:
        raise Error(
            f"the dump needs the profile {needed}, and this is another, {profile.fingerprint}: "
            f"made for {profile.model!r} with tp={profile._notes['tp']} and "
            f"pp={profile._notes['pp']}"
        )
    return profile


class _Restorer:
    """Rebuilds a dump's layers. The constructor decodes everything but the calibrated parts."""

    def __init__(self, description: dict[str, Any], frames: list[memoryview], model: Model) -> None:
        self.frames = frames
        self.rows = checked_rows(description, frames)
        devices, default = layer_devices(model), input_device(model)
        self.layers = []
        for index, fields in enumerate(description["layers"]):
            device = devices.get(index, default)
            tensors = {name: self._tensor(how, device) for name, how in fields["tensors"].items()}
            self.layers.append(Layer(**fields | {"tensors": tensors}))

    def decode_parts(self, parts: list[dict[str, Any]], profile: Profile) -> None:
        for part in parts:
            whole = {index: self.layers[index].tensors for index in part["layers"]}
            device = whole[part["layers"][0]]["keys"].device
            for row, frame in zip(self.rows, part["rows"], strict=True):
                kv = {
                    index: (row.room_in(t["keys"], device), row.room_in(t["values"], device))
                    for index, t in whole.items()
                }
                decode_kv(profile, self.frames[frame], kv)
                for index, (keys, values) in kv.items():
                    row.put(whole[index]["keys"], keys)
                    row.put(whole[index]["values"], values)

    def compact_indices(self) -> None:
        """Drops padding from sparse attention's index, if transformers has no indexed layer."""
        if hasattr(cache_utils, "DynamicIndexedLayer"):
            return
        for layer in self.layers:
            if (index := layer.tensors.get("indexer_keys")) is not None:
                layer.tensors["indexer_keys"] = compact = torch.zeros_like(index)
                for row in self.rows:
                    compact[row.index, : row.count(row.columns)] = row.take(index, 1)

    def convert(self, old: str, new: torch.dtype) -> None:
        """Converts the tensors, except recurrent states, for a model loaded in another dtype."""
        for layer in self.layers:
            for name, tensor in layer.tensors.items():
                if dtype_name(tensor.dtype) == old and not name.startswith("recurrent"):
                    layer.tensors[name] = tensor.to(new)

    def _tensor(self, how: int | dict[str, Any], device: torch.device) -> torch.Tensor:
        if isinstance(how, int):
            whole: torch.Tensor = decode(self.frames[how], device, "torch")
            return whole
        # The pages of a new tensor take no memory until `put` writes them. A shape that the
        # calibrated codec then refuses has therefore cost nothing.
        tensor = torch.empty(how["shape"], dtype=vars(torch)[how["dtype"]], device=device)
        for row, frame in zip(self.rows, how["rows"], strict=True) if "rows" in how else ():
            row.put(tensor, decode(self.frames[frame], device, "torch"))
        return tensor
