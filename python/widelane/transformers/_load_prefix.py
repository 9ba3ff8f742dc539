"""Loads the longest stored prefix of a prompt from a store."""

import contextlib
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from .._arguments import parse_integer
from .._errors import raises_error, wrong_type
from .._native import Error
from .._store import Store
from ._checkpoints import MOST_CHECKPOINTS, CheckpointedCache, Recorder
from ._distance import codec_tolerance
from ._form import gather
from ._groups import unwindowed_cache
from ._layers import Layer, put_together, take_apart, token_axis
from ._media import reads_media_only_from_the_start
from ._mixers import prepare_mixers
from ._model import Model, check_model, input_device, new_cache, run
from ._origin import LOSSY_MARK
from ._recompute import last_position
from ._request import Request
from ._rope_deltas import has_rope_deltas, write_rope_deltas
from ._spacing import Cuts, resumable, shared_checkpoints
from ._undisturbed import undisturbed
from ._verify import Claim, Verifier, first_sound, with_counted_positions

_log = logging.getLogger("widelane")
_MOST_SPOTS_1 = 64


@raises_error
def load_prefix(
    store: Store,
    model: Model,
    token_ids: Any,
    *,
    scope: Any = None,
    attention_mask: Any = None,
    position_ids: Any = None,
    policy: str = "auto",
    checkpoints: Iterable[int] | None = None,
) -> tuple[Any, int]:
    """Returns a cache for the first tokens of `token_ids`, [1, tokens], and how many they are.

    At least one token is left for the model. With the policy "auto", some or all of a stored prefix
    is recomputed where that is quicker than fetching it; with "fetch", none is.

    While the model reads the rest, the cache records the state of sliding and recurrent layers at
    checkpoints, for `save_prefix` to store. `checkpoints` replaces the default ones with these
    token counts, such as the length of a shared document. If it is empty, nothing is recorded.
    """
    if policy not in ("auto", "fetch"):
        raise Error(f'policy is "auto" or "fetch", not {policy!r}')
    check_model(model)
    with undisturbed(model):
        request = Request(store, model, token_ids, scope, attention_mask, position_ids)
        chosen = _parse_checkpoints(checkpoints, len(request.ids))
        with store._logging() as native:
            found = _Lookup(request, native, policy, chosen or []).longest()
        tokens = found.tokens if found else 0
        origin, recorder = request.origin(tokens), _recorder_for(request, chosen, tokens)
    cache = put_together(found.layers, model, tokens) if found else new_cache(model)
    if recorder:
        cache = CheckpointedCache(model, cache.layers, recorder)
    origin.mark(cache)
    if found:
        origin.coded, origin.rope_deltas = found.coded, [found.rope_delta]
        setattr(cache, LOSSY_MARK, (store.codec,) if found.coded else ())
        write_rope_deltas(model, origin.rope_deltas)
    return cache, tokens


def _parse_checkpoints(given: Any, tokens: int) -> list[int] | None:
    if given is None:
        return None
    if not isinstance(given, Iterable) or isinstance(given, (str, bytes)):
        raise wrong_type("checkpoints", "a list of token counts", given)
    points = {parse_integer("a checkpoint", point, 1, tokens) for point in given}
    if len(points) > MOST_CHECKPOINTS:
        raise Error(f"a cache records at most {MOST_CHECKPOINTS} checkpoints, not {len(points)}")
    return sorted(points)


def _recorder_for(request: Request, chosen: list[int] | None, tokens: int) -> Recorder | None:
    """The recorder for a cache that holds `tokens` tokens, or None if it needs or can have none."""
    form, window = request.form, 0
    if chosen == [] or not (form.is_recurrent or form.slides) or not request.is_reusable:
        return None
    if form.is_recurrent:
        cuts = prepare_mixers(request.model, request.behaviour)
    else:
        cuts, window = Cuts.ANYWHERE, min(layer.window for layer in form.layers if layer.window)
    if cuts is None:
        return None
    recorder = Recorder(request.store.chunk_tokens, window, cuts, chosen)
    recorder.restart(tokens)
    recorder.plan(request.model, request.ids)
    return recorder


@dataclass(frozen=True)
class _Candidate:
    hit: _native.Hit
    has_state: bool
    is_version_1: bool
    #: How many of the hit's tokens can be served.
    tokens: int


@dataclass(frozen=True)
class _Loaded:
    layers: list[Layer]
    tokens: int
    #: `fetched` counts the tokens that came from the store and were not recomputed. The first
    #: `coded` tokens may have been through a lossy codec.
    fetched: int
    coded: int
    rope_delta: int


class _Lookup:
    def __init__(
        self, request: Request, native: _native.Store, policy: str, checkpoints: list[int]
    ) -> None:
        self._request, self._native, self._checkpoints = request, native, checkpoints
        self._has_counted = False
        # A prefix with media cannot be recomputed, because only its token ids are known here.
        self._may_compute = (
            policy == "auto" and not request.scope.media and request.behaviour.continues_in_bulk
        )
        self._rope_delta: int | None = 0

    def longest(self) -> _Loaded | None:
        """The longest candidate that arrives and passes its check."""
        request = self._request
        if not request.is_reusable:
            return None
        request.choose_variant(self._native, is_saving=False)
        if request.scope.span and has_rope_deltas(request.model):
            note = self._native.read_note(request.rope_delta_key())
            self._rope_delta = None if note is None else int(note)
        for candidate in sorted(self._candidates(), key=lambda c: -c.tokens):
            if not candidate.tokens:
                break
            if not (loaded := self._load(candidate)):
                # A state is useless without all its chunks. If one has just been evicted, or
                # removed as damaged, an earlier checkpoint may still be whole.
                others = self._candidates() if candidate.has_state else ()
                if 0 < max((other.tokens for other in others), default=0) < candidate.tokens:
                    return self.longest()
                break
            fault, is_confirmed = self._fault(loaded, candidate.is_version_1)
            if (fault or not is_confirmed) and not request.renew_witness():
                # The model has changed, and may belong to another variant now.
                return self.longest()
            if fault is None:
                return loaded
            _log.warning("a stored prefix is not served, since %s", fault)
            # Keep chunks of version 1: their keys are coarser, so they may be right for another
            # model.
            if not candidate.is_version_1:
                self._native.discard(candidate.hit)
        may_be_stale = not request.is_witness_fresh and request.has_other_variants(self._native)
        if may_be_stale and not request.renew_witness():
            return self.longest()
        return None

    def _candidates(self) -> Iterator[_Candidate]:
        request, form, best = self._request, self._request.form, 0
        count = len(request.ids)
        ways = [False] * (not form.is_recurrent) + [True] * (form.is_recurrent or form.slides)
        for number, (is_version_1, has_state) in enumerate(itertools.product((False, True), ways)):
            if number and best == count - 1:
                return
            key = request.prefix_1(has_state) if is_version_1 else request.prefix(count, has_state)
            if key is None:
                continue
            hit = self._native.find(key, count - 1, is_counted=not self._has_counted)
            self._has_counted = True
            if has_state and not is_version_1 and not self._servable(hit.tokens, has_state):
                hit = self._last_checkpoint(best) or hit
            tokens = self._servable(hit.tokens, has_state)
            best = max(best, tokens)
            yield _Candidate(hit, has_state, is_version_1, tokens)

    def _last_checkpoint(self, least: int) -> _native.Hit | None:
        """Asks for each checkpoint after `least` tokens that another prompt may have left.

        The store itself looks for a state only near the end of the chunks that the prompts share.
        """
        request, chunk = self._request, self._request.store.chunk_tokens
        points = [*shared_checkpoints(request.model, request.ids, chunk), *self._checkpoints]
        for point in reversed(resumable(request.model, request.ids, points)):
            if least < point < len(request.ids) and self._servable(point, True):
                key = request.prefix(point, True, step=1 if point % chunk else chunk)
                hit = self._native.find(key, point, is_counted=False)
                if self._servable(hit.tokens, True):
                    return hit
        return None

    def _servable(self, tokens: int, has_state: bool) -> int:
        """How many of a hit's tokens can be served.

        A hit must hold all of a prompt's pictures or none, because the model takes them together.
        """
        request, span, most = self._request, self._request.scope.span, tokens
        # If no rope delta was stored, it can be recovered from the keys of a token after the media.
        is_shift_known = self._rope_delta is not None or (
            tokens > span.stop and not request.form.layers[0].states
        )
        if span and not (tokens >= span.stop and is_shift_known):
            most = 0 if reads_media_only_from_the_start(request.model) else min(tokens, span.start)
        if not request.behaviour.continues_in_bulk and most < len(request.ids) - 1:
            return 0
        return 0 if has_state and most < tokens else most

    def _load(self, candidate: _Candidate) -> _Loaded | None:
        request, has_state = self._request, candidate.has_state
        form, recomputation = request.form, _Recomputation(request, has_state)
        layers = form.empty(candidate.tokens, has_state)
        gather(layers)
        pools, stream, state = form.views(layers, has_state)
        speed = form.speed if self._may_compute else None
        arrived, computed = self._native.load(
            candidate.hit,
            (0, candidate.tokens),
            pools,
            [0],
            stream,
            state,
            speed,
            recomputation.compute,
        )
        if not (tokens := self._servable(arrived, has_state)):
            return None
        if has_state and tokens == computed:
            return _Loaded(take_apart(recomputation.cache), tokens, 0, 0, 0)
        recomputation.copy_into(layers, computed)
        if not has_state:
            layers = [layer.first_tokens(tokens) for layer in layers]
        for layer, own in zip(layers, form.layers, strict=True):
            layer.tensors = {n: t.to(own.tensors[n].device) for n, t in layer.tensors.items()}
        coded = tokens if request.store.is_lossy and tokens > computed else 0
        shift = self._rope_delta if 0 < request.scope.span.stop <= tokens else 0
        if shift is None:
            position = last_position(request.model, layers[0], request.ids[:tokens])
            shift = position - (tokens - 1)
        return _Loaded(layers, tokens, tokens - computed, coded, shift)

    def _fault(self, loaded: _Loaded, is_version_1: bool) -> tuple[str | None, bool]:
        """Verifies a loaded prefix against the model.

        Returns the fault, if any, and whether the check ran through all layers of the current
        model. Some differences, such as another attention window, show only on the real prompt.
        """
        request = self._request
        if not loaded.fetched or (loaded.coded and not is_version_1):
            return None, False
        tokens = request.scope.text_tokens(loaded.tokens)
        claim = Claim(
            loaded.layers,
            request.ids[:tokens],
            is_whole=tokens == loaded.tokens,
            positions=None if request.positions is None else request.positions[:tokens],
            rope_delta=loaded.rope_delta,
            coded=loaded.coded,
            codec_error=codec_tolerance([request.store.codec] if loaded.coded else []),
        )
        verifier = Verifier(request.model, request.behaviour)

        can_rewind = verifier.can_rewind(claim) and claim.is_whole
        can_rewind &= request.scope.span.stop != tokens

        def check(guess: Claim) -> str | None:
            if is_version_1:
                # Version 1 verified nothing when saving, and each chunk may have had a different
                # writer.
                spots = min(2 + tokens // request.store.chunk_tokens, _MOST_SPOTS_1)
                return verifier.every_token(guess) or verifier.spots(guess, spots)
            return verifier.spots(guess, 1) if can_rewind else verifier.first_layer(guess)

        found = first_sound(with_counted_positions(request.model, claim), check)
        fault = found if isinstance(found, str) else None
        return fault, can_rewind and not loaded.coded and not verifier.has_abstained


class _Overtaken(Exception):
    pass


class _Recomputation:
    """Recomputes the first tokens of a prefix while the store fetches the last."""

    def __init__(self, request: Request, has_state: bool) -> None:
        self._request, self._has_state = request, has_state
        self.cache: Any = None

    def compute(self, first: int, last: int, is_overtaken: Callable[[], bool]) -> float:
        request = self._request
        if self.cache is None:
            self.cache = (new_cache if self._has_state else unwindowed_cache)(request.model)
        update, share = self.cache.update, 0.0

        def watched(keys: Any, values: Any, layer: int, *args: Any, **kwargs: Any) -> Any:
            nonlocal share
            share = layer / len(request.form.layers)
            if is_overtaken():
                raise _Overtaken
            return update(keys, values, layer, *args, **kwargs)

        given = request.positions
        inputs = {} if given is None else {"position_ids": given[first:last]}
        self.cache.update = watched
        write_rope_deltas(request.model, None)
        with contextlib.suppress(_Overtaken):
            run(request.model, request.ids[first:last], self.cache, **inputs)
            if (device := input_device(request.model)).type == "cuda":
                torch.cuda.current_stream(device).synchronize()
            share = 1.0
        del self.cache.update
        return share

    def copy_into(self, layers: list[Layer], tokens: int) -> None:
        for index, computed in enumerate(take_apart(self.cache) if tokens else ()):
            for name, tensor in computed.tensors.items():
                if self._request.form.is_paged(index, name, self._has_state):
                    part = token_axis(name), 0, tokens
                    layers[index].tensors[name].narrow(*part).copy_(tensor.narrow(*part))
