"""Checks a batch's cache against its ids, before it is dumped."""

import dataclasses

import torch

from .._native import Error
from ._behaviour import Behaviour
from ._distance import least_tolerance
from ._layers import KV, Layer
from ._media import media_span
from ._model import Model
from ._rope import steady_positions
from ._rope_deltas import Deltas
from ._rows import Row
from ._verify import Claim, Verifier, check_range, first_sound

# Every row has all its tokens checked in the first layers, and its last token in all layers. The
# first rows get more such spot checks.
_ROWS_WITH_MORE_SPOTS, _SPOTS = 2, 3


@dataclasses.dataclass(frozen=True)
class PositionGuess:
    """One guess at the positions that the model used for the batch."""

    #: [batch, tokens], or None if the model chose the positions itself.
    positions: torch.Tensor | None
    rope_deltas: Deltas | None


def likely_guesses(
    model: Model, inputs: dict[str, torch.Tensor], rope_deltas: list[Deltas | None]
) -> list[PositionGuess]:
    """The plausible positions, most likely first.

    `generate` skips padding when it counts positions, and a plain call of the model does not.
    """
    ids, mask = inputs["token_ids"], inputs.get("attention_mask")
    counted = torch.arange(ids.shape[1]).expand_as(ids)
    if "position_ids" in inputs:
        positions: list[torch.Tensor | None] = [inputs["position_ids"]]
    elif mask is None or mask.all():
        positions = [None, counted]
    else:
        positions = [(mask.cumsum(1) - 1).clamp_min(0), None, counted]
    if not any(media_span(model, row) for row in ids):
        return [PositionGuess(each, [0] * len(ids)) for each in positions]
    fitting = [found for found in rope_deltas if found and len(ids) % len(found) == 0]
    shifts = [
        [delta for delta in found for _ in range(len(ids) // len(found))] for found in fitting
    ]
    return [
        PositionGuess(each, shift) for each in positions for shift in shifts or [[0] * len(ids)]
    ]


def verified_guess(
    model: Model,
    behaviour: Behaviour,
    layers: list[Layer],
    rows: list[Row],
    ids: torch.Tensor,
    guesses: list[PositionGuess],
) -> PositionGuess:
    """Returns the first guess that reproduces the cache, or raises. Use inside `undisturbed`."""
    given = guesses[0].positions
    if (ids.shape[1] if given is None else int(given.max()) + 1) > steady_positions(model):
        return guesses[0]
    dtypes = {t.dtype for layer in layers for t in layer.tensors.values() if t.is_floating_point()}
    verifier = Verifier(model, behaviour, least_tolerance(model, dtypes))

    def check(guess: PositionGuess) -> str | None:
        faults = (_fault(model, behaviour, verifier, layers, ids, row, guess) for row in rows)
        return next(filter(None, faults), None)

    found = first_sound(guesses, check)
    if isinstance(found, str):
        raise Error(found)
    return found


def _fault(
    model: Model,
    behaviour: Behaviour,
    verifier: Verifier,
    layers: list[Layer],
    ids: torch.Tensor,
    row: Row,
    guess: PositionGuess,
) -> str | None:
    own, is_padded = row.take(ids, 1), row.count(row.columns) < row.columns
    # Padding changes a recurrent layer's state, so a padded row cannot be checked on its own.
    if is_padded and any(layer.states for layer in layers):
        return None
    positions = None if guess.positions is None else row.take(guess.positions, 1)
    check_range(model, own, positions)
    span, shift = media_span(model, own), (guess.rope_deltas or [0] * len(ids))[row.index]
    if shift and positions is not None:
        positions = positions + shift * (torch.arange(len(own)) >= span.stop)
    claim = Claim(
        [_row_of(layer, row) for layer in layers],
        own,
        positions=positions,
        rope_delta=shift,
        row=row.index,
    )
    # Deeper layers can be recomputed only for causal attention over unbroken text from position 0.
    is_cut_out = not is_padded and positions is not None and len(own) and int(positions[0]) > 0
    has_slid = any(layer.held < layer.seen for layer in layers)
    has_holes = len(row.runs) > 1 or (is_padded and has_slid)
    if behaviour.no_reuse or span or is_cut_out or has_holes:
        return verifier.first_layer(claim)
    spots = _SPOTS if row.index < _ROWS_WITH_MORE_SPOTS else 1
    return verifier.every_token(claim) or verifier.spots(claim, spots)


def _row_of(layer: Layer, row: Row) -> Layer:
    tensors = {
        name: row.take(tensor)[None] if name in KV else tensor[row.index : row.index + 1]
        for name, tensor in layer.tensors.items()
    }
    seen = row.count(row.columns) if layer.seen else 0
    return dataclasses.replace(layer, seen=seen, counted=0, tensors=tensors)
