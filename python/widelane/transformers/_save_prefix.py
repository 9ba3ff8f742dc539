"""Saves a prompt's cache to a store."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .._errors import raises_error
from .._native import Error
from .._store import Store
from ._distance import codec_tolerance
from ._form import gather
from ._layers import KV, Layer, batch_of, take_apart, tokens_in
from ._model import Model, check_model
from ._origin import Origin, lossy_codecs_in, origin_of
from ._request import Request
from ._rope_deltas import Deltas, has_rope_deltas, read_rope_deltas
from ._undisturbed import undisturbed
from ._verify import Claim, Verifier, first_sound, with_counted_positions

# A long prompt gets one more spot check for each _TOKENS_A_SPOT tokens, up to _MOST_SPOTS in all.
_TOKENS_A_SPOT, _MOST_SPOTS = 4096, 4


@raises_error
def save_prefix(
    store: Store,
    model: Model,
    token_ids: Any,
    cache: Any,
    *,
    scope: Any = None,
    attention_mask: Any = None,
    position_ids: Any = None,
) -> None:
    """Stores the cache that `model` computed for `token_ids`, [1, tokens], as far as it is new.

    It raises an Error if the model, as it is now, computes a different cache. `scope` is a dict
    with any of "tenant", "adapter" and "media", or a tenant's name. Disks and pools are written in
    the background: `store.flush()` waits for them.
    """
    check_model(model)
    origin, deltas = origin_of(cache) or Origin(0), read_rope_deltas(model)
    with undisturbed(model):
        request = Request(store, model, token_ids, scope, attention_mask, position_ids)
        if request.behaviour.no_reuse:
            raise Error(f"the cache is not saved: {request.behaviour.no_reuse}")
        request.renew_witness()
        layers, most = _one_row(take_apart(cache), request, origin)
        seen = tokens_in(layers) or most * batch_of(layers)
        if not (tokens := min(seen, most)) or not request.is_steady(seen):
            return
        request.form.check(layers, model)
        if foreign := set(lossy_codecs_in(cache)) - {store._codec.spec}:
            warnings.warn(
                f"the cache is not saved: it has been through {', '.join(sorted(foreign))}, and "
                f"the store's readers ask for {store._codec.spec}",
                stacklevel=3,
            )
            return
        has_state = request.form.is_recurrent or any(x.held < x.seen for x in layers)
        if has_state and tokens < seen:
            if most < len(request.ids):
                return
            raise Error(
                f"this cache has a sliding or recurrent state, so it needs all its {seen} tokens"
            )
        _check_history(request, origin)
        guesses = dict(_guesses(request, layers, tokens, lossy_codecs_in(cache), origin, deltas))
        claim = _checked(request, list(guesses), origin)
    tokens = guesses[claim]

    for layer, own in zip(layers, request.form.layers, strict=False):
        if has_state and own.window:
            layer.tensors |= {n: layer.tensors[n][:, :, 1 - own.window :] for n in KV if layer.held}
    gather(layers)
    pools, stream, state = request.form.views(layers, has_state)
    with store._logging() as native:
        request.choose_variant(native, is_saving=True)
        if has_rope_deltas(model) and 0 < request.scope.span.stop <= tokens:
            native.write_note(request.rope_delta_key(), str(claim.rope_delta).encode())
        native.save(request.prefix(tokens, has_state), pools, [0], stream, state)


def _one_row(layers: list[Layer], request: Request, origin: Origin) -> tuple[list[Layer], int]:
    """Reduces the layers to one sequence, and returns how many of the ids belong to it."""
    batch, seen, count = batch_of(layers), tokens_in(layers), len(request.ids)
    # `generate` returns a last token that the cache has not seen.
    if batch <= 1 and count <= (seen or count * batch) + 1:
        return layers, count
    prompt = len(origin.ids)
    if batch > 1 and prompt and torch.equal(origin.ids, request.ids[:prompt]):
        # `generate` has made beams, and only the prompt is the same in them all.
        rows = [{name: t[:1] for name, t in layer.tensors.items()} for layer in layers]
        own = [dataclasses.replace(x, tensors=row) for x, row in zip(layers, rows, strict=True)]
        return own, prompt * bool(seen)
    raise Error(f"token_ids has {count} tokens, and the cache holds a batch of {batch} with {seen}")


def _check_history(request: Request, origin: Origin) -> None:
    """Raises if the model has changed since it loaded or continued this cache."""
    if not len(origin.ids):
        return
    is_same = all(witness and witness.agrees_with(request.witness) for witness in origin.witnesses)
    if not is_same or set(origin.adapters) - {request.adapters}:
        raise Error(
            "the cache is not what this model now computes: other adapters, hooks or weights were "
            "at work when it was loaded or continued"
        )


def _guesses(
    request: Request,
    layers: list[Layer],
    tokens: int,
    codecs: tuple[str, ...],
    origin: Origin,
    deltas: Deltas | None,
) -> Iterator[tuple[Claim, int]]:
    """The ways in which the cache may have been computed, likeliest first, with token counts."""
    seen = tokens_in(layers)
    coded = (origin.coded or seen) if codecs else 0
    shifts = [0]
    if request.scope.span and request.positions is None:
        shifts = [found[0] for found in (origin.rope_deltas, deltas) if found] or shifts
    # Where no layer counts tokens, the last id may be the one that `generate` did not feed.
    for count in (tokens,) if seen else (tokens, tokens - 1):
        checked = request.scope.text_tokens(count)
        for shift in dict.fromkeys(shifts):
            claim = Claim(
                layers,
                request.ids[:checked],
                is_whole=checked == (seen or count),
                positions=None if request.positions is None else request.positions[:checked],
                rope_delta=shift,
                coded=coded,
                codec_error=codec_tolerance(codecs),
                known=min(origin.coded, _vouched(request, origin)),
            )
            yield from (
                (guess, count) for guess in with_counted_positions(request.model, claim) if count
            )


def _vouched(request: Request, origin: Origin) -> int:
    """How many leading tokens `load_prefix` or `generate` has seen with these ids and positions."""
    count = min(len(origin.ids), len(request.ids))
    ours, theirs = (
        torch.arange(count) if positions is None else positions[:count]
        for positions in (request.positions, origin.positions)
    )
    is_same = torch.equal(origin.ids[:count], request.ids[:count]) and torch.equal(ours, theirs)
    return count if is_same else 0


def _checked(request: Request, claims: list[Claim], origin: Origin) -> Claim:
    verifier = Verifier(request.model, request.behaviour)

    def check(claim: Claim) -> str | None:
        tokens = len(claim.ids)
        is_vouched = _vouched(request, origin) >= tokens and origin.tokens == tokens
        by_token = verifier.first_layer if is_vouched else verifier.every_token
        spots = min(2 + (tokens - 1) // _TOKENS_A_SPOT, _MOST_SPOTS)
        return by_token(claim) or verifier.spots(claim, spots) or verifier.pictures(claim)

    found = first_sound(claims, check)
    if isinstance(found, str):
        raise Error(found)
    return found
