"""Bytes to a cache."""

import math
from typing import Any

import torch

from .._errors import raises_error
from .._link import decode
from .._native import Error, FormatError
from .._profile import Profile, ProfileLike, as_profile
from ._dump import LOSSY_MARK
from ._dump_file import read_dump
from ._identity import fingerprint
from ._kv import decode_kv
from ._layers import Layer, put_together
from ._model import Model, check_model, dtype_name, input_device, layer_devices, name_of
from ._rows import Row

# What a description may ask for, for each byte of the dump. Padding takes no bytes at all.
_MOST_VALUES_A_BYTE = 1 << 16


@raises_error
def load_cache(data: Any, model: Model, *, profile: "ProfileLike | None" = None) -> Any:
    """Restores what `dump_cache` made, as a DynamicCache on the devices of `model`'s layers.

    The cache's `widelane_lossy` lists the lossy codecs that it has been through.
    """
    check_model(model)
    description, frames = read_dump(data)
    try:
        if description["fingerprint"] != fingerprint(model):
            raise Error(
                f"the dump is for another model: it was made with {description['model']!r}, and "
                f"{name_of(model)!r} has other weights or settings"
            )
        restorer = _Restorer(description, frames, model)
        calibrated = description["calibrated"]
        if restorer.unfilled != {i for part in calibrated.get("parts", ()) for i in part["layers"]}:
            raise FormatError("the dump's description is invalid: a layer has no frame, or two")
        if calibrated:
            restorer.decode_parts(calibrated["parts"], _checked(profile, description))
        if description["model_dtype"] != dtype_name(model.dtype):
            restorer.convert(description["model_dtype"], model.dtype)
        cache = put_together(restorer.layers)
        setattr(cache, LOSSY_MARK, tuple(description["lossy"]))
    except (LookupError, TypeError, ValueError) as cause:
        raise FormatError(f"the dump's description is invalid: {cause!r}") from cause
    return cache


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
    """Restores all but the calibrated parts as it is made."""

    def __init__(self, description: dict[str, Any], frames: list[memoryview], model: Model) -> None:
        self.frames = frames
        self.rows = [
            Row(index, [(start, stop) for start, stop in runs], description["tokens"])
            for index, runs in enumerate(description["rows"])
        ]
        self.values_left = _MOST_VALUES_A_BYTE * sum(frame.nbytes for frame in frames)
        devices, default = layer_devices(model), input_device(model)
        self.layers = []
        #: The layers that wait for a calibrated part.
        self.unfilled = set()
        for index, fields in enumerate(description["layers"]):
            device = devices.get(index, default)
            tensors = {name: self._tensor(how, device) for name, how in fields["tensors"].items()}
            if any(
                isinstance(how, dict) and "rows" not in how for how in fields["tensors"].values()
            ):
                self.unfilled.add(index)
            self.layers.append(Layer(**fields | {"tensors": tensors}))

    def decode_parts(self, parts: list[dict[str, Any]], profile: Profile) -> None:
        for part in parts:
            whole = {index: self.layers[index].tensors for index in part["layers"]}
            device = whole[part["layers"][0]]["keys"].device
            for row, frame in zip(self.rows, part["rows"], strict=True):
                kv = {
                    index: (row.take(t["keys"]).to(device), row.take(t["values"]).to(device))
                    for index, t in whole.items()
                }
                decode_kv(profile, self.frames[frame], kv)
                for index, (keys, values) in kv.items():
                    row.put(whole[index]["keys"], keys)
                    row.put(whole[index]["values"], values)

    def convert(self, old: str, new: torch.dtype) -> None:
        """Follows a model that was loaded in another dtype. Recurrent states keep their own."""
        for layer in self.layers:
            for name, tensor in layer.tensors.items():
                if dtype_name(tensor.dtype) == old and not name.startswith("recurrent"):
                    layer.tensors[name] = tensor.to(new)

    def _tensor(self, how: int | dict[str, Any], device: torch.device) -> torch.Tensor:
        if isinstance(how, int):
            whole: torch.Tensor = decode(self.frames[how], device, "torch")
            return whole
        shape = how["shape"]
        self.values_left -= math.prod(shape)
        fits = min(shape) >= 0 and shape[0] == len(self.rows) and shape[2] <= self.rows[0].columns
        if self.values_left < 0 or not fits:
            raise FormatError(f"the dump's description is invalid: it has no room for {shape}")
        padded = any(row.count(shape[2]) < shape[2] for row in self.rows)
        dtype = vars(torch)[how["dtype"]]
        tensor = (torch.zeros if padded else torch.empty)(shape, dtype=dtype, device=device)
        for row, frame in zip(self.rows, how["rows"], strict=True) if "rows" in how else ():
            row.put(tensor, decode(self.frames[frame], device, "torch"))
        return tensor
