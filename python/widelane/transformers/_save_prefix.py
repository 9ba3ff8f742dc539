"""Saves a prompt's cache to a store."""

import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .. import _native
from .._errors import raises_error
from .._native import Error
from .._store import Store
from ._checkpoints import recorder_of
from ._distance import codec_tolerance
from ._form import gather
from ._layers import KV, Layer, batch_of, take_apart, tokens_in
from ._model import Model, check_model
from ._origin import Origin, lossy_codecs_in, origin_of
from ._request import Request
from ._rope_deltas import Deltas, has_rope_deltas, read_rope_deltas
from ._spacing import resumable
from ._undisturbed import undisturbed
from ._verify import Claim, Verifier, first_sound, with_counted_positions
from ._window_check import masks_beyond

# A long prompt gets one more spot check for each _TOKENS_A_SPOT tokens, up to _MOST_SPOTS in all.
_TOKENS_A_SPOT, _MOST_SPOTS = 4096, 4


@dataclasses.dataclass(frozen=True)
class SavedPrefix:
    """What `save_prefix` gave to the store. It is false if that was nothing."""

    #: The length of the longest prefix, which counts the chunks that the store already had.
    tokens: int
    #: The lengths at which a sliding or recurrent state was saved, in rising order.
    checkpoints: tuple[int, ...] = ()
    #: Why that is not all of the cache that `token_ids` covers, or None if it is.
    reason: str | None = None

    def __bool__(self) -> bool:
        return self.tokens > 0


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
) -> SavedPrefix:
    """Stores the cache that `model` computed for `token_ids`, [1, tokens], as far as it is new.

    The checkpoints that a cache from `load_prefix` has recorded are stored too. It raises an Error
    if the model, as it is now, computes a different cache. `scope` is a dict with any of "tenant",
    "adapter" and "media", or a tenant's name. Disks and pools are written in the background:
    `store.flush()` waits for them.
    """
    check_model(model)
    origin, deltas = origin_of(cache) or Origin(0), read_rope_deltas(model)
    with undisturbed(model):
        request = Request(store, model, token_ids, scope, attention_mask, position_ids)
        if request.behaviour.no_reuse:
            raise Error(f"the cache is not saved: {request.behaviour.no_reuse}")
        request.renew_witness()
        is_batch = batch_of(layers := take_apart(cache)) > 1
        layers, most = _one_row(layers, request, origin)
        seen, codecs = tokens_in(layers) or most * batch_of(layers), lossy_codecs_in(cache)
        if not (tokens := min(seen, most)):
            return SavedPrefix(0, reason="there are no tokens")
        if not request.is_steady(seen):
            return SavedPrefix(0, reason="dynamic RoPE has changed its frequencies at this length")
        request.form.check(layers, model)
        if foreign := set(codecs) - {store.codec}:
            cause = (
                f"it has been through {', '.join(sorted(foreign))}, and the store's readers ask "
                f"for {store.codec}"
            )
            warnings.warn(f"the cache is not saved: {cause}", stacklevel=3)
            return SavedPrefix(0, reason=cause)
        reason = "only the prompt is common to all rows" if most < len(request.ids) else None
        checkpoints, longest = _Checkpoints(request, cache, layers, tokens), layers
        # Beams have read past their prompt, also where no layer counts tokens.
        if _has_state(request, layers) and (tokens < seen or (is_batch and not tokens_in(layers))):
            if not (is_batch or recorder_of(cache)):
                raise Error(
                    "this cache has a sliding or recurrent state, so it needs all its "
                    f"{seen} tokens"
                )
            if not checkpoints.points:
                return SavedPrefix(0, reason=f"no new state was recorded in these {tokens} tokens")
            if checkpoints.points[-1] < tokens:
                reason = f"the last state in these {tokens} tokens was recorded earlier"
            tokens = checkpoints.points[-1]
            longest = checkpoints.layers_at(tokens)
        _check_history(request, origin)
        guesses = dict(_guesses(request, longest, tokens, codecs, origin, deltas))
        claim = _checked(request, list(guesses), origin)
        tokens = guesses[claim]
        earlier = checkpoints.checked_before(tokens, claim, _vouched(request, origin))

    with store._logging() as native:
        request.choose_variant(native, is_saving=True)
        if has_rope_deltas(model) and 0 < request.scope.span.stop <= tokens:
            native.write_note(request.rope_delta_key(), str(claim.rope_delta).encode())
        # The longest goes last, so that a full tier evicts the others for it.
        with_state = []
        for point in [*earlier, tokens]:
            own = longest if point == tokens else checkpoints.layers_at(point)
            if _has_state(request, own):
                with_state.append(point)
            _store(request, native, own, point)
    return SavedPrefix(tokens, tuple(with_state), reason)


def _has_state(request: Request, layers: list[Layer]) -> bool:
    return request.form.is_recurrent or any(layer.held < layer.seen for layer in layers)


def _store(request: Request, native: _native.Store, layers: list[Layer], tokens: int) -> None:
    has_state = _has_state(request, layers)
    for layer, own in zip(layers, request.form.layers, strict=False):
        if has_state and own.window:
            layer.tensors |= {n: layer.tensors[n][:, :, 1 - own.window :] for n in KV if layer.held}
    gather(layers)
    pools, stream, state = request.form.views(layers, has_state)
    native.save(request.prefix(tokens, has_state), pools, [0], stream, state)


class _Checkpoints:
    """Those that a cache has recorded in its first `tokens` tokens, and that a load could serve."""

    def __init__(self, request: Request, cache: Any, layers: list[Layer], tokens: int) -> None:
        self._request, self._layers, self._recorder = request, layers, recorder_of(cache)
        self.points: list[int] = []
        # A cache that has dropped no token serves every chunk without them.
        if self._recorder and _has_state(request, layers):
            recorded = self._recorder.points(layers, tokens)
            self.points = resumable(request.model, request.ids, recorded)
        windows = {x.window for x in layers if self.points and x.window and x.held < x.seen}
        if not all(masks_beyond(request.model, request.behaviour, w) for w in sorted(windows)):
            self.points = []

    def layers_at(self, point: int) -> list[Layer]:
        assert self._recorder is not None
        return self._recorder.layers_at(point, self._layers)

    def checked_before(self, tokens: int, longest: Claim, vouched: int) -> list[int]:
        """Returns the checkpoints before `tokens`, and raises if one of them fails its check.

        `longest` has passed, but its layers may have dropped the tokens that a checkpoint holds.
        Those are checked here, unless `generate` has seen their ids.
        """
        request, points = self._request, [point for point in self.points if point < tokens]
        verifier = Verifier(request.model, request.behaviour)
        for point in (point for point in points if point > vouched):
            checked = request.scope.text_tokens(point)
            claim = dataclasses.replace(
                longest,
                layers=self.layers_at(point),
                ids=request.ids[:checked],
                is_whole=checked == point,
                positions=None if longest.positions is None else longest.positions[:checked],
            )
            fault = verifier.first_layer(claim)
            if fault is None and verifier.can_rewind(claim):
                fault = verifier.spots(claim, 2)
            if fault:
                raise Error(fault)
        return points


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
        return own, prompt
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
