"""Serialises a KV cache to bytes."""

import contextlib
import warnings
from typing import Any

import torch

from .._arguments import parse_codec
from .._errors import raises_error
from .._link import encode
from .._native import Codec, Error
from .._profile import Profile, ProfileLike, as_profile
from ._behaviour import Behaviour, Unmeasurable, behaviour_of
from ._dump_check import PositionGuess, likely_guesses, verified_guess
from ._dump_file import DumpWriter
from ._identity import Identity, adapters_of
from ._kv import encode_kv
from ._layers import KV, Layer, batch_of, is_latent, take_apart, tokens_in
from ._model import Model, check_model, dtype_name, name_of, text_config
from ._origin import digest_of_ids, lossy_codecs_in, origin_of
from ._rope_deltas import has_rope_deltas, read_rope_deltas
from ._rows import Row, by_token, rows_of
from ._undisturbed import undisturbed
from ._verify import check_range
from ._witness import Witness, witness_of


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

    If the ids are given, it raises an Error unless the model, as it is now, computes this cache
    from them. "calibrated:BITS" needs the ids and the model's `profile`, and "video:QP" is smaller
    with both. Pass a padded batch's `attention_mask`, and any `position_ids` that the model was
    given.
    """
    check_model(model)
    parsed = parse_codec(codec, -1)
    is_profiled = parsed.is_calibrated or (parsed.uses_profile and profile is not None)
    if is_profiled and profile is None:
        raise Error(f"{parsed.spec} needs a profile: make one with `widelane calibrate`")
    if is_profiled and token_ids is None:
        raise Error(f"{parsed.spec} needs the token ids that the cache was computed from")
    loaded = as_profile(profile) if is_profiled and profile is not None else None
    given = {"token_ids": token_ids, "attention_mask": attention_mask, "position_ids": position_ids}
    dump = _Dump(model, take_apart(cache), loaded)
    dump.check(cache, {name: value for name, value in given.items() if value is not None})
    earlier = list(lossy_codecs_in(cache))
    with torch.no_grad():
        if loaded:
            dump.add_calibrated(parsed, loaded)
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
    def __init__(self, model: Model, layers: list[Layer], profile: Profile | None) -> None:
        self.model, self.layers = model, layers
        self.identity = Identity(model)
        if profile:
            profile._check_model(self.identity.fingerprints, name_of(model))
        self.writer = DumpWriter()
        #: For each layer: how each of its tensors is stored.
        self.coded: list[dict[str, Any]] = [{} for _ in layers]
        self.calibrated: dict[str, Any] = {}
        self.rows: list[Row] = []
        self.inputs: dict[str, torch.Tensor] = {}
        self.guess = PositionGuess(None, None)
        self.witness: Witness | None = None

    def check(self, cache: Any, given: dict[str, Any]) -> None:
        """Parses the inputs, verifies the cache against them, and records the model's witness."""
        model, origin, tokens = self.model, origin_of(cache), tokens_in(self.layers)
        is_current = origin is not None and origin.tokens == tokens
        deltas = [origin.rope_deltas if origin and is_current else None, read_rope_deltas(model)]
        self.guess = PositionGuess(None, deltas[0] or deltas[1])
        lengths = [tokens]
        if not tokens and batch_of(self.layers) and "token_ids" in given:
            # No layer counts its tokens, so try both lengths: `generate` does not feed its last id
            # to the model.
            count = torch.as_tensor(given["token_ids"]).shape[-1]
            lengths = [count, count - 1]
        training = [module for module in model.modules() if module.training]
        with undisturbed(model):
            behaviour = self._behaviour()
            if behaviour:
                self.witness = witness_of(model, behaviour, tokens)
            if behaviour and training and "token_ids" not in given:
                self._refuse_dropout(behaviour, training)
            judge = None if lossy_codecs_in(cache) else behaviour
            for length in lengths[:-1]:
                with contextlib.suppress(Error):
                    return self._read(given, length, deltas, judge)
            return self._read(given, lengths[-1], deltas, judge)

    def _behaviour(self) -> Behaviour | None:
        try:
            behaviour = behaviour_of(self.model, self.identity)
        except Unmeasurable:
            return None
        if behaviour.lost_state:
            raise Error(behaviour.lost_state)
        return behaviour

    def _refuse_dropout(self, behaviour: Behaviour, training: list[torch.nn.Module]) -> None:
        assert self.witness is not None
        for module in training:
            module.training = True
        with contextlib.suppress(Unmeasurable):
            if not witness_of(self.model, behaviour, self.witness.position).agrees_with(
                self.witness
            ):
                raise Error(
                    "the model is in training mode, where dropout changes its cache: call "
                    "model.eval() before the cache is made, or pass token_ids to have it checked"
                )
        for module in training:
            module.training = False

    def _read(
        self, given: dict[str, Any], tokens: int, deltas: list[Any], judge: Behaviour | None
    ) -> None:
        batch = batch_of(self.layers)
        self.inputs = {n: by_token(n, value, batch, tokens) for n, value in given.items() if tokens}
        self.rows = rows_of(self.inputs.get("attention_mask"), batch, tokens)
        if (ids := self.inputs.get("token_ids")) is not None:
            guesses = likely_guesses(self.model, self.inputs, deltas)
            self.guess = guesses[0]
            if judge:
                self.guess = verified_guess(self.model, judge, self.layers, self.rows, ids, guesses)

    def add_the_rest(self, codec: str) -> list[int]:
        """Stores every tensor that is not stored yet, and returns the layers that had one."""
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

    def add_calibrated(self, codec: Codec, profile: Profile) -> None:
        groups = self._groups(profile)
        if not groups:
            return
        ids, positions = self.inputs["token_ids"], self.guess.positions
        if positions is None:
            positions = torch.arange(ids.shape[1]).expand_as(ids)
        for row in self.rows:
            check_range(self.model, row.take(ids, 1), row.take(positions, 1))
        if max(int(positions.max()), ids.shape[1] - 1) >= profile._notes["steady_positions"]:
            return

        # Groups share a frame if they hold the same number of tokens, in one dtype and on one
        # device.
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
        ids, has_keys = self.inputs.get("token_ids"), any(layer.seen for layer in self.layers)
        return self.writer.finish(
            {
                "model": name_of(self.model),
                "fingerprint": self.identity.fingerprint,
                "adapters": adapters_of(self.model),
                "witness": self.witness and self.witness.to_json(),
                "rope_deltas": (self.guess.rope_deltas or [0]) * has_rope_deltas(self.model),
                "model_dtype": dtype_name(self.model.dtype),
                "codec": codec,
                "lossy": lossy,
                "tokens": self.rows[0].columns if self.rows else 0,
                "rows": [row.runs for row in self.rows],
                "ids_digest": None if ids is None or has_keys else digest_of_ids(ids),
                "calibrated": self.calibrated,
                "layers": [
                    layer.fields() | {"tensors": coded}
                    for layer, coded in zip(self.layers, self.coded, strict=True)
                ],
            }
        )

    def _groups(self, profile: Profile) -> list[list[int]]:
        if not any(layer.seen for layer in self.layers):
            return []
        groups: list[list[int]] = profile._notes["groups"]
        for index in (index for group in groups for index in group):
            if index >= len(self.layers) or self.layers[index].seen != self.rows[0].columns:
                raise Error(f"the cache is not this model's, or its layer {index} lacks tokens")
        return groups

    def _add_frame(self, tensor: torch.Tensor, codec: str) -> int:
        frame = encode(tensor, codec, "cpu")
        return self.writer.add(frame._coded.borrow(), frame)

    def _describe(self, index: int, name: str) -> dict[str, Any]:
        tensor = self.layers[index].tensors[name]
        described = {"dtype": dtype_name(tensor.dtype), "shape": list(tensor.shape)}
        self.coded[index][name] = described
        return described
