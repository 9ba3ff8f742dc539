"""Turns a prompt and its model into the keys of a store."""

import hashlib
import json
import weakref
from typing import Any

import torch

from .. import _native
from .._errors import wrong_type
from .._native import Error
from .._store import Store
from ._behaviour import Behaviour, autocast_of, behaviour_of
from ._form import form_of
from ._identity import Identity, adapters_of, conditions_of
from ._model import Model, hooks_of, name_of, text_config, unwrapped
from ._origin import Origin
from ._rope import steady_positions
from ._scope import scope_of
from ._verify import check_range
from ._version_1 import adapter_1, layout_1
from ._witness import Witness, witness_of

# Beyond this many variants, a model finds its chunks only if its witness is identical bit for bit.
_MOST_VARIANTS = 16


_last_witnesses: "weakref.WeakKeyDictionary[Behaviour, Witness]" = weakref.WeakKeyDictionary()


class Request:
    """One prompt for one model and store. Create it and use it inside `undisturbed`."""

    def __init__(
        self, store: Store, model: Model, token_ids: Any, scope: Any, mask: Any, positions: Any
    ) -> None:
        if not isinstance(store, Store):
            raise wrong_type("store", "a widelane.Store", store)
        self.store, self.model, self.ids = store, model, _one_row("token_ids", token_ids)
        if mask is not None and not bool(torch.as_tensor(mask).all()):
            raise Error("a prefix has no padding: leave out the tokens that attention_mask hides")
        self.positions = None if positions is None else _one_row("position_ids", positions)
        if self.positions is not None and len(self.positions) != len(self.ids):
            raise Error("position_ids must have the shape of token_ids")
        check_range(model, self.ids, self.positions)
        self.scope = scope_of(scope, model, self.ids)
        self._identity = Identity(model)
        if store.profile:
            store.profile._check_model(self._identity.fingerprints, name_of(model))
        self.behaviour = behaviour_of(model, self._identity)
        self.form = form_of(model, self.behaviour)
        self.adapters, self._slot, self._variant = adapters_of(model), 0, ""
        # The previous request's witness is good enough for a lookup. A hook may have state of its
        # own, so a hooked model is always run again.
        last = None if hooks_of(model) else _last_witnesses.get(self.behaviour)
        self.is_witness_fresh = last is None
        self.witness = last or self._new_witness()

    def renew_witness(self) -> bool:
        """Recomputes the witness unless it is fresh. Returns whether it agrees with the last."""
        before = self.witness
        if not self.is_witness_fresh:
            self.witness, self.is_witness_fresh = self._new_witness(), True
        return self.witness is before or self.witness.agrees_with(before)

    def _new_witness(self) -> Witness:
        witness = _last_witnesses[self.behaviour] = witness_of(self.model, self.behaviour)
        return witness

    @property
    def is_reusable(self) -> bool:
        """Whether the KV of a part of this prompt is the same whatever follows it."""
        return not self.behaviour.no_reuse and self.is_steady(len(self.ids))

    def is_steady(self, tokens: int) -> bool:
        """Whether `tokens` is below the length at which dynamic RoPE changes all keys."""
        last = tokens if self.positions is None or not tokens else int(self.positions.max()) + 1
        return last <= steady_positions(self.model)

    def origin(self, tokens: int) -> Origin:
        """The `Origin` of a cache that holds the first `tokens` tokens of this request."""
        return Origin(
            tokens,
            ids=self.ids[:tokens].clone(),
            positions=None if self.positions is None else self.positions.clone(),
            is_unused_hit=tokens > 0,
            conditions=conditions_of(unwrapped(self.model)),
            adapters=[self.adapters],
            witnesses=[self.witness] if tokens or self.is_witness_fresh else [],
        )

    def choose_variant(self, native: _native.Store, is_saving: bool) -> None:
        """Finds the model's variant: models of one identity may still differ, say by a hook.

        The store keeps a numbered note with the witness of each variant, and the hash of that
        witness is part of its chunks' keys. A model joins the first variant whose witness agrees
        with its own.
        """
        for slot in range(_MOST_VARIANTS):
            self._slot, key = slot, self._variant_key(slot)
            note = native.read_note(key)
            known = self.witness if note is None else _witness_in(note)
            if note is None or (known and known.agrees_with(self.witness)):
                if is_saving:
                    native.write_note(key, note or json.dumps(self.witness.to_json()).encode())
                break
        else:
            known = None
        self._variant = hashlib.sha256((known or self.witness).sketch).hexdigest()

    def has_other_variants(self, native: _native.Store) -> bool:
        return self._slot > 0 or native.read_note(self._variant_key(1)) is not None

    def _variant_key(self, slot: int) -> _native.Prefix:
        return self._key("variants", torch.tensor([slot]), variant="")

    def prefix(self, tokens: int, has_state: bool, step: int = 1) -> _native.Prefix:
        """A lookup with this key asks only for prefixes that end at a multiple of `step`."""
        ids, positions = self.ids[:tokens], self._given(tokens)
        return self._key("kv", ids, self.scope.media, has_state, positions, step=step)

    def rope_delta_key(self) -> _native.Prefix:
        """The key of the note that stores the rope delta after the prompt's last picture."""
        return self._key("rope delta", self.ids[: self.scope.span.stop], self.scope.media)

    def prefix_1(self, has_state: bool) -> _native.Prefix | None:
        """The prompt's key in version 1 of `save_prefix`, or None if that key was not safe."""
        if self.scope.media_1 is None:
            return None
        # Version 1 was right only where layers that share KV were not in the cache at all.
        signature = self.form.signature
        if not getattr(text_config(self.model), "num_kv_shared_layers", 0):
            signature = signature + [[]] * (len(self.form.layers) - len(signature))
        return _native.Prefix(
            self._identity.fingerprint_1,
            name_of(self.model),
            layout_1(self.model, signature, autocast_of(self.model)),
            adapter_1(self.model, self.scope.adapter),
            self.scope.tenant,
            self.ids.numpy().data,
            self._given(len(self.ids)),
            self.scope.media_1,
            has_state,
            1,
        )

    def _given(self, tokens: int) -> list[int]:
        return [] if self.positions is None else self.positions[:tokens].tolist()

    def _key(
        self,
        content: str,
        ids: torch.Tensor,
        media: list[tuple[int, str]] | None = None,
        has_state: bool = False,
        positions: list[int] | None = None,
        variant: str | None = None,
        step: int = 1,
    ) -> _native.Prefix:
        layout = ["transformers", content, self.form.signature, autocast_of(self.model)]
        return _native.Prefix(
            self._identity.fingerprint,
            name_of(self.model),
            json.dumps([*layout, self._variant if variant is None else variant]),
            json.dumps([self.scope.adapter, self.adapters]),
            self.scope.tenant,
            ids.numpy().data,
            positions or [],
            media or [],
            has_state,
            step,
        )


def _witness_in(note: bytes) -> Witness | None:
    try:
        return Witness.from_json(json.loads(note))
    except (LookupError, TypeError, ValueError, RecursionError):
        return None


def _one_row(name: str, value: Any) -> torch.Tensor:
    try:
        tensor = torch.as_tensor(value).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise wrong_type(name, "a [1, tokens] tensor", value) from None
    if (
        tensor.shape[:-1] not in ((), (1,))
        or tensor.dim() == 0
        or (tensor.is_floating_point() and tensor.numel())
    ):
        raise Error(
            f"{name} must be a batch of one, as [1, tokens] integers, "
            f"not {tensor.dtype} {list(tensor.shape)}"
        )
    return tensor.reshape(-1).long().contiguous()
