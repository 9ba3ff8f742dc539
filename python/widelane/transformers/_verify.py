"""Checks that a cache is what a model, as it is now, computes from given ids and positions.

There are two complementary checks. Recomputing the first layers for every token finds wrong ids and
positions. Recomputing all layers for a few tokens (a spot check), on top of the cache before them,
finds dropout, hooks and adapters that were active then and are not now.
"""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TypeVar

import torch

from .._native import Error
from ._behaviour import Behaviour, perturbed, sample_ids, short_pass
from ._distance import (
    NOISE_MARGIN,
    Kv,
    distance,
    errors_of_each,
    kv_between,
    state_error,
    token_errors,
)
from ._layers import KV, Layer
from ._media import media_mask, media_span
from ._model import (
    Model,
    context_of,
    field_of,
    hooks_of,
    is_rotary,
    takes,
    text_config,
    vocabulary_of,
)
from ._recompute import first_layers, replay
from ._rope_deltas import has_rope_deltas, write_rope_deltas

_Guess = TypeVar("_Guess")

_TOKENS_AT_ONCE = 4096
_SPOT_TOKENS = 8
_TRIAL_TOKENS = 20
_NO_PICTURE = (
    "the cache holds the placeholder's own embedding where the scope names a medium: the model was "
    "not given it. In some releases of transformers, prefill_chunk_size drops pixel_values"
)


@dataclass(frozen=True, eq=False)
class Claim:
    """One row of a cache, without padding, and what it is said to have been computed from."""

    layers: list[Layer]
    ids: torch.Tensor
    #: Whether `ids` covers the whole cache. If not, the later tokens are not checked.
    is_whole: bool = True
    #: None if the model chooses the positions itself.
    positions: torch.Tensor | None = None
    #: What the model adds to the positions after the last picture.
    rope_delta: int = 0
    #: This many leading tokens have been through a lossy codec, and may be off by `codec_error`.
    coded: int = 0
    codec_error: float = 0
    #: This many leading tokens are known to be right, and are not checked.
    known: int = 0
    row: int = 0


def check_range(model: Model, ids: torch.Tensor, positions: torch.Tensor | None) -> None:
    """Refuses ids and positions that are out of range, which would be a fatal error on a GPU."""
    rotary = field_of(text_config(model), "rope_parameters")
    for name, values, limit in (
        ("token id", ids[~media_mask(model, ids)], vocabulary_of(model)),
        (
            "position",
            ids[:0] if positions is None else positions,
            1 << 24 if rotary else context_of(model),
        ),
    ):
        if len(wrong := values[(values < 0) | (values >= limit)]):
            raise Error(f"the {name} {int(wrong[0])} is not from 0 to {limit - 1}")


def with_counted_positions(model: Model, claim: Claim) -> list[Claim]:
    """The claim, plus one with positions from 0 if the model's own count may start elsewhere.

    `generate` always counts from 0.
    """
    if claim.positions is not None or is_rotary(model) or not takes(model, "position_ids"):
        return [claim]
    return [claim, dataclasses.replace(claim, positions=torch.arange(len(claim.ids)))]


def first_sound(guesses: Iterable[_Guess], check: Callable[[_Guess], str | None]) -> str | _Guess:
    """Returns the first guess that passes `check`, or else the first guess's fault."""
    faults = []
    for guess in guesses:
        if (fault := check(guess)) is None:
            return guess
        faults.append(fault)
    return faults[0]


class Verifier:
    """Checks claims. Each check returns a description of the fault, or None.

    Use it inside `undisturbed`.
    """

    def __init__(self, model: Model, behaviour: Behaviour, tolerance: float = 0) -> None:
        self._model, self._behaviour = model, behaviour
        self._tolerance = max(tolerance, behaviour.tolerance)
        #: Whether a check has turned out not to work on this model.
        self.has_abstained = False
        # How many tolerances a single token may be off. There is no limit in a routed model:
        # rounding can send one token to another expert, or make it attend to other tokens, so only
        # the median of several is reliable.
        is_routed = any(_is_router(name) for name, _ in model.named_modules())
        self._spread = math.inf if is_routed else NOISE_MARGIN
        # The error above which a single token is wrong even so. Another expert seldom moves a token
        # as far as another id does, unless each token has only one expert.
        self._far = math.inf
        if field_of(text_config(model), "num_experts_per_tok") != 1 or self._tolerance < 0.01:
            self._far = 0.3 if self._tolerance < 0.01 else 0.9

    def first_layer(self, claim: Claim) -> str | None:
        """Checks the first layer, whose KV depends only on each token's own id and position."""
        return self._trusted(self._first_layer, claim)

    def every_token(self, claim: Claim) -> str | None:
        """Checks every token in the first layers.

        If the first layer slides or is recurrent, the check goes down to one that holds all tokens.
        """
        return self.first_layer(claim) or self._trusted(self._deeper_layers, claim)

    def spots(self, claim: Claim, count: int) -> str | None:
        """Checks all layers at the last token, and at `count` - 1 places from the first on."""
        return self._trusted(lambda given: self._spots(given, count), claim)

    def pictures(self, claim: Claim) -> str | None:
        """Checks that the model did not read a picture's placeholders as text.

        A picture's KV cannot be recomputed from ids, so this is all that can be checked.
        """
        span, first = media_span(self._model, claim.ids), claim.layers[0]
        stored = kv_between([first], span.stop - 1, span.stop).get((0, "values")) if span else None
        if stored is None or not stored.any() or claim.coded:
            return None
        placeholder = claim.ids[span.stop - 1 : span.stop]
        if int(placeholder) >= vocabulary_of(self._model):
            return None

        def check(_: Claim) -> str | None:
            as_text = self._front(0, placeholder, None)[0].tensors["values"]
            return _NO_PICTURE if self._agree(as_text, stored, 0) else None

        # A model that refuses a placeholder without its picture cannot have made that mistake.
        return _NO_PICTURE if _caught(check, claim) == _NO_PICTURE else None

    def can_rewind(self, claim: Claim) -> bool:
        """Whether any of the claim's tokens can be recomputed on top of those before it.

        That excludes sparse attention, whose choice among tied tokens depends on the length.
        """
        return self._behaviour.continues_in_bulk and all(
            layer.held == layer.seen and set(layer.tensors) <= set(KV) for layer in claim.layers
        )

    def _trusted(self, check: Callable[[Claim], str | None], claim: Claim) -> str | None:
        """Runs a check, and ignores its fault if it also fails on a cache fresh from the model."""
        fault = _caught(check, claim)
        if fault is None:
            return None
        ids = sample_ids(self._model, _TRIAL_TOKENS)
        write_rope_deltas(self._model, None)
        if _caught(check, Claim(short_pass(self._model, ids), ids)) is not None:
            self.has_abstained = True
            return None
        return fault

    def _first_layer(self, claim: Claim) -> str | None:
        index = next((i for i, layer in enumerate(claim.layers) if layer.tensors), None)
        if index is None or not len(claim.ids):
            return None
        found, is_media = claim.layers[index], media_mask(self._model, claim.ids)
        ids = torch.where(is_media, sample_ids(self._model, 1), claim.ids)
        if found.states:
            return self._convolution(claim, index, ids[-2 * _SPOT_TOKENS :], is_media)
        expected = self._front(index, ids, self._positions(claim))[index]
        first = max(found.seen - found.held, expected.seen - expected.held)
        pairs = [kv_between([layer], first, len(ids)) for layer in (expected, found)]
        if first >= len(ids) or not pairs[0]:
            return None
        if any(t.shape != pairs[1].get(key, t[:0]).shape for key, t in pairs[0].items()):
            return "the cache is not this model's: its first layer has another shape"
        errors = torch.cat([token_errors(t, pairs[1][key]) for key, t in pairs[0].items()]).cpu()
        errors[:, is_media[first:]] = 0
        if has_rope_deltas(self._model):
            span = media_span(self._model, claim.ids)
            errors[0, max(span.start - first, 0) : max(span.stop - first, 0)] = 0
        wrong = self._outliers(errors, first, claim, self._tolerance, 1)
        if not wrong.any():
            return None
        token = int(wrong.any(0).nonzero()[0])
        which = "token ids or positions" if wrong[1, token] else "positions"
        return _ids_fault(which, f"token {first + token} of row {claim.row}")

    def _convolution(
        self, claim: Claim, index: int, last_ids: torch.Tensor, is_media: torch.Tensor
    ) -> str | None:
        """Checks a recurrent first layer's convolution state, which has the last few tokens."""
        found = claim.layers[index]
        if (
            not claim.is_whole
            or is_media[-len(last_ids) :].any()
            or "conv_states.0" not in found.tensors
        ):
            return None
        expected = self._front(index, last_ids, None)[index].tensors.get("conv_states.0")
        if expected is None or self._agree(expected, found.tensors["conv_states.0"], 0):
            return None
        return _ids_fault("token ids", f"the end of row {claim.row}")

    def _deeper_layers(self, claim: Claim) -> str | None:
        layers = claim.layers
        used = [index for index, layer in enumerate(layers) if layer.tensors]
        whole = [index for index in used if layers[index].held == layers[index].seen > 0]
        count = self._text_tokens(claim)
        if not used or whole[:1] == used[:1] or not count:
            return None
        # If no layer holds every token, check the first tenth of the layers, to limit the cost.
        depth = whole[0] if whole else used[min(max(len(used) // 10, 1), len(used) - 1)]
        positions = None if claim.positions is None else claim.positions[:count]
        tolerance = max(2 * self._tolerance, claim.codec_error)
        if self._spread == math.inf:
            tolerance = max(tolerance, 0.05)
        # One token that is routed to another expert changes a whole recurrent state, so a routed
        # model's states are compared only in its first layer, which comes before any expert.
        is_whole = claim.is_whole and count == len(claim.ids)
        for index, expected in enumerate(self._front(depth, claim.ids[:count], positions)):
            found = layers[index]
            first = max(found.seen - found.held, expected.seen - expected.held)
            stored = kv_between([found], first, count) if first < count else {}
            for key, tensor in stored.items():
                errors = token_errors(kv_between([expected], first, count)[key], tensor).cpu()
                if (wrong := self._outliers(errors, first, claim, tolerance, self._spread)).any():
                    token = first + int(wrong[0].nonzero()[0])
                    return _state_fault(f"layer {index} differs at token {token}", claim)
            states = [name for name in expected.tensors if name.startswith(("conv", "recurrent"))]
            for name in (
                states if is_whole and (self._spread < math.inf or index == used[0]) else ()
            ):
                if not self._agree(expected.tensors[name], found.tensors[name], tolerance):
                    return _state_fault(f"the state of layer {index} differs", claim)
        return None

    def _spots(self, claim: Claim, count: int) -> str | None:
        for first, last in self._places(claim, count):
            if not self._is_spot_right(claim, first, last):
                return _state_fault(f"tokens {first} to {last - 1} differ", claim)
        return None

    def _is_spot_right(self, claim: Claim, first: int, last: int) -> bool:
        """Tries the cheapest comparison first, and costlier ones only while it is in doubt."""
        if first == 0:
            return self._excess(claim, self._from_scratch(claim, last), first, last) <= 1
        if self._excess(claim, self._replayed(claim, last - 1, last), last - 1, last) <= 1:
            return True
        fresh = self._replayed(claim, first, last)
        if (excess := self._excess(claim, fresh, first, last)) <= 1:
            return True
        # The model may be noisier on this text than on the one that it was measured with.
        moved = dataclasses.replace(claim, layers=perturbed(claim.layers, self._tolerance))
        noise = distance([*fresh.values()], [*self._replayed(moved, first, last).values()])
        if excess <= NOISE_MARGIN * min(noise / self._tolerance, 1):
            return True
        # Some models give other results from a cache than from a whole prompt, so recompute from
        # the start. Not with hooks: one that has this effect is invisible to the witness, and must
        # fail.
        if last > self._text_tokens(claim) or claim.coded or hooks_of(self._model):
            return False
        return self._excess(claim, self._from_scratch(claim, last, first), first, last) <= 1

    def _places(self, claim: Claim, count: int) -> Iterator[tuple[int, int]]:
        tokens, text = len(claim.ids), self._text_tokens(claim)
        after = media_span(self._model, claim.ids).stop
        after = max(after, claim.known)
        rewinds = self.can_rewind(claim) and after < tokens
        if text and not claim.known and (count > 1 or not rewinds):
            yield 0, min(_SPOT_TOKENS, text)
        if not rewinds:
            return
        inner = (after + (tokens - after) * n // (count - 1) for n in range(1, count - 1))
        # The text after a picture shows whether the prompt was read in both directions.
        ends = {tokens, *inner, *([after + _SPOT_TOKENS] if after and count > 1 else [])}
        for last in sorted(ends):
            if after < last <= tokens:
                yield max(last - _SPOT_TOKENS, after), last

    def _replayed(self, claim: Claim, first: int, last: int) -> Kv:
        positions = self._positions(claim)
        inputs = {} if positions is None else {"position_ids": positions[first:last]}
        write_rope_deltas(self._model, None)
        return replay(self._model, claim.layers, first, claim.ids[first:last], inputs)

    def _from_scratch(self, claim: Claim, last: int, first: int = 0) -> Kv:
        positions = None if claim.positions is None else claim.positions[:last]
        return kv_between(self._front(None, claim.ids[:last], positions), first, last)

    def _excess(self, claim: Claim, fresh: Kv, first: int, last: int) -> float:
        """The error of those tokens, as a fraction of what is allowed."""
        stored = {k: t for k, t in kv_between(claim.layers, first, last).items() if k in fresh}
        if not stored:
            return 0
        if any(tensor.shape != fresh[key].shape for key, tensor in stored.items()):
            return math.inf
        errors = errors_of_each([fresh[key] for key in stored], [*stored.values()])
        if first < claim.coded:
            return float(errors.mean()) / max(self._tolerance, claim.codec_error)
        # A real change to one token shows in both its keys and its values, so use each token's
        # second largest error.
        lone = float(errors.topk(2, 0).values[1].max()) / self._spread
        return max(float(errors.median(1).values.max()), lone) / self._tolerance

    def _front(
        self, depth: int | None, ids: torch.Tensor, positions: torch.Tensor | None
    ) -> list[Layer]:
        write_rope_deltas(self._model, None)
        block = _TOKENS_AT_ONCE if self._behaviour.continues_in_bulk else len(ids)
        return first_layers(self._model, depth, ids, positions, block)

    def _positions(self, claim: Claim) -> torch.Tensor | None:
        if not takes(self._model, "position_ids"):
            return None
        if claim.positions is not None or not claim.rope_delta:
            return claim.positions
        positions = torch.arange(len(claim.ids))
        positions[media_span(self._model, claim.ids).stop :] += claim.rope_delta
        return positions.clamp_min(0)

    def _text_tokens(self, claim: Claim) -> int:
        """The number of tokens before the first picture."""
        span = media_span(self._model, claim.ids)
        return span.start if span else len(claim.ids)

    def _agree(self, expected: torch.Tensor, found: torch.Tensor, tolerance: float) -> bool:
        return expected.shape == found.shape and float(state_error(expected, found)) <= max(
            tolerance, self._tolerance
        )

    def _outliers(
        self, errors: torch.Tensor, first: int, claim: Claim, tolerance: float, spread: float
    ) -> torch.Tensor:
        """Marks the wrong tokens in `errors`, [tensors, tokens].

        A token is wrong if it is far off by itself, or if it and most of its neighbours are off.
        """
        allowed = torch.full(errors.shape[1:], tolerance)
        alone = torch.full_like(allowed, min(tolerance * spread, max(self._far, 3 * tolerance)))
        if claim.coded > first:
            allowed[: claim.coded - first] = max(tolerance, claim.codec_error)
            alone[: claim.coded - first] = max(tolerance * spread, 2.5 * claim.codec_error)
        errors[:, : max(claim.known - first, 0)] = 0
        is_off = errors > allowed
        width = min(2 * _SPOT_TOKENS + 1, errors.shape[1])
        share = torch.nn.functional.avg_pool1d(is_off.float(), width, 1)
        is_crowded = torch.nn.functional.pad(share > 0.6, (0, width - 1))
        return (errors > alone) | (is_off & is_crowded)


def _caught(check: Callable[[Claim], str | None], claim: Claim) -> str | None:
    try:
        return check(claim)
    except torch.OutOfMemoryError:
        raise
    except Exception as cause:  # A model may refuse an unusual call in any way.
        return f"the model cannot compute the cache again from these ids: {cause}"


def _is_router(name: str) -> bool:
    return name.rpartition(".")[2] in ("experts", "router", "indexer") or "moe" in name


def _ids_fault(which: str, where: str) -> str:
    return (
        f"the {which} are not those that this model computed the cache from, or dropout, a hook or "
        f"an adapter was active then: {where} differs. Pass the token_ids, attention_mask and "
        "position_ids that the model had"
    )


def _state_fault(what: str, claim: Claim) -> str:
    return (
        f"the cache is not what this model now computes from these ids: {what} in row {claim.row}. "
        "Dropout, a hook, another adapter or other inputs were at work when it was made"
    )
