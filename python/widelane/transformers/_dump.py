"""A cache to bytes."""

import warnings
from typing import Any

import torch

from .._arguments import parse_codec
from .._errors import raises_error
from .._link import encode
from .._native import Codec, Error
from .._profile import Profile, ProfileLike, as_profile
from ._dump_file import DumpWriter
from ._identity import fingerprint
from ._kv import encode_kv
from ._layers import KV, Layer, is_latent, take_apart
from ._model import Model, check_model, context_of, dtype_name, name_of, text_config
from ._rows import Row, by_token, rows_of
from ._witness import true_positions

#: The attribute in which a cache lists the lossy codecs that it has been through.
LOSSY_MARK = "widelane_lossy"


@raises_error
def dump_cache(
    cache: Any,
    model: Model,
    token_ids: Any = None,
    codec: str = "lossless",
    *,
    profile: "ProfileLike | None" = None,
    attention_mask: Any = None,
    position_ids: Any = None,
) -> bytes:
    """Codes the cache that `model` computed for `token_ids`, [batch, tokens], for `load_cache`.

    "calibrated:BITS" needs the ids and the model's `profile`, and "video:QP" is smaller with them.
    Give a padded batch's `attention_mask`, and any `position_ids` that the model was given.
    """
    check_model(model)
    parsed = parse_codec(codec, -1)
    layers = take_apart(cache)
    batch = next((t.shape[0] for layer in layers for t in layer.tensors.values()), 0)
    tokens = max((layer.seen for layer in layers), default=0)
    given = {"token_ids": token_ids, "attention_mask": attention_mask, "position_ids": position_ids}
    inputs = {
        name: by_token(name, value, batch, tokens)
        for name, value in given.items()
        if value is not None and tokens
    }
    dump = _Dump(model, layers, rows_of(inputs.get("attention_mask"), batch, tokens))
    earlier = list(getattr(cache, LOSSY_MARK, ()))
    with torch.no_grad():
        if parsed.is_calibrated or (parsed.is_video and profile is not None):
            if profile is None:
                raise Error(f"{parsed.spec} needs a profile: make one with `widelane calibrate`")
            if token_ids is None:
                raise Error(f"{parsed.spec} needs the token ids that the cache was computed from")
            dump.add_calibrated(parsed, as_profile(profile), inputs, verify=not earlier)
        elif parsed.is_lossy and not is_latent(text_config(model)):
            dump.add_by_row(parsed.spec)
        lossy = [parsed.spec] if any(dump.coded) and parsed.spec not in earlier else []
        exact = dump.add_the_rest("raw" if parsed.is_raw else "lossless")
    if parsed.is_lossy and exact:
        warnings.warn(
            f"{parsed.spec} cannot model layers {exact}, or a part of them, so that is stored "
            "losslessly",
            stacklevel=3,
        )
    return dump.finish(parsed.spec, earlier + lossy)


class _Dump:
    def __init__(self, model: Model, layers: list[Layer], rows: list[Row]) -> None:
        self.model, self.layers, self.rows = model, layers, rows
        self.fingerprint = fingerprint(model)
        self.writer = DumpWriter()
        #: For each layer: how each of its tensors is stored.
        self.coded: list[dict[str, Any]] = [{} for _ in layers]
        self.calibrated: dict[str, Any] = {}

    def add_the_rest(self, codec: str) -> list[int]:
        """Returns the layers that had any."""
        left = [
            (index, name, tensor)
            for index, layer in enumerate(self.layers)
            for name, tensor in layer.tensors.items()
            if name not in self.coded[index]
        ]
        for index, name, tensor in left:
            self.coded[index][name] = self._add_frame(tensor, codec)
        return sorted({index for index, _, tensor in left if tensor.numel()})

    def add_by_row(self, codec: str) -> None:
        for index, layer in enumerate(self.layers):
            for name in KV if layer.seen else ():
                frames = [
                    self._add_frame(row.take(layer.tensors[name]), codec) for row in self.rows
                ]
                self._describe(index, name)["rows"] = frames

    def add_calibrated(
        self, codec: Codec, profile: Profile, inputs: dict[str, torch.Tensor], verify: bool
    ) -> None:
        groups = self._groups(profile)
        if not groups:
            return
        ids = inputs["token_ids"]
        candidates = _likely_positions(inputs)
        self._check_range(ids, candidates[0])
        if max(int(c.max()) for c in candidates) >= profile._notes["steady_positions"]:
            return
        positions = candidates[0]
        if verify and groups[0][0] == 0:
            positions = true_positions(self.model, self.layers[0], self.rows, ids, candidates)

        # Groups share a frame if they hold the same tokens in the same place.
        shared: dict[tuple[int, torch.dtype, torch.device], set[int]] = {}
        for group in groups:
            keys = self.layers[group[0]].tensors["keys"]
            shared.setdefault((keys.shape[2], keys.dtype, keys.device), set()).update(group)
        self.calibrated = {"profile": profile.fingerprint, "parts": []}
        for (held, _, device), indices in shared.items():
            frames = []
            for row in self.rows:
                kv = {}
                for index in indices:
                    keys, values = (row.take(self.layers[index].tensors[name]) for name in KV)
                    kv[index] = keys.to(device), values.to(device)
                tokens = (row.take(t[:, row.columns - held :], 1) for t in (ids, positions))
                opens = row.count(held) == row.count(row.columns)
                frame = encode_kv(profile, codec, kv, next(tokens), next(tokens), opens)
                frames.append(self.writer.add(frame.borrow(), frame))
            self.calibrated["parts"].append({"layers": sorted(indices), "rows": frames})
            for index in indices:
                for name in KV:
                    self._describe(index, name)

    def finish(self, codec: str, lossy: list[str]) -> bytes:
        return self.writer.finish(
            {
                "model": name_of(self.model),
                "fingerprint": self.fingerprint,
                "model_dtype": dtype_name(self.model.dtype),
                "codec": codec,
                "lossy": lossy,
                "tokens": self.rows[0].columns if self.rows else 0,
                "rows": [row.runs for row in self.rows],
                "calibrated": self.calibrated,
                "layers": [
                    layer.fields() | {"tensors": coded}
                    for layer, coded in zip(self.layers, self.coded, strict=True)
                ],
            }
        )

    def _groups(self, profile: Profile) -> list[list[int]]:
        profile._check_model(self.fingerprint, name_of(self.model))
        if not any(layer.seen for layer in self.layers):
            return []
        groups: list[list[int]] = profile._notes["groups"]
        for index in (index for group in groups for index in group):
            if index >= len(self.layers) or self.layers[index].seen != self.rows[0].columns:
                raise Error(f"the cache is not this model's, or its layer {index} lacks tokens")
        return groups

    def _check_range(self, ids: torch.Tensor, positions: torch.Tensor) -> None:
        """Out of range, they would stop a GPU for good."""
        vocabulary = self.model.get_input_embeddings().weight.shape[0]
        rotary = getattr(text_config(self.model), "rope_parameters", None)
        limits = {"token id": vocabulary, "position": 1 << 24 if rotary else context_of(self.model)}
        for (name, limit), values in zip(limits.items(), (ids, positions), strict=True):
            real = torch.cat([row.take(values, 1) for row in self.rows])
            if len(wrong := real[(real < 0) | (real >= limit)]):
                raise Error(f"the {name} {int(wrong[0])} is not from 0 to {limit - 1}")

    def _add_frame(self, tensor: torch.Tensor, codec: str) -> int:
        frame = encode(tensor, codec, "cpu")
        return self.writer.add(frame._coded.borrow(), frame)

    def _describe(self, index: int, name: str) -> dict[str, Any]:
        tensor = self.layers[index].tensors[name]
        described = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
        self.coded[index][name] = described
        return described


def _likely_positions(inputs: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """`generate` skips padding when it counts, and a plain call of the model does not."""
    if "position_ids" in inputs:
        return [inputs["position_ids"]]
    ids, mask = inputs["token_ids"], inputs.get("attention_mask")
    counted = torch.arange(ids.shape[1]).expand_as(ids)
    return [counted] if mask is None or mask.all() else [(mask.cumsum(1) - 1).clamp_min(0), counted]
