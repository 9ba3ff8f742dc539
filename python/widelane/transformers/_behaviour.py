"""Measures how a model uses its cache, once, on a short prompt. The config does not tell."""

import dataclasses
import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from .._native import Error
from ._distance import (
    NOISE_MARGIN,
    distance,
    errors_of_each,
    is_quantised,
    kv_between,
    least_tolerance,
)
from ._identity import Identity, conditions_of
from ._layers import Layer, batch_of, put_together, take_apart, tokens_in
from ._media import placeholders_of
from ._model import (
    Model,
    cache_keyword,
    input_device,
    name_of,
    new_cache,
    parameters_of,
    run,
    text_config,
    vocabulary_of,
)
from ._rope_deltas import write_rope_deltas

# The test prompt's length, and where it is cut in two. The cut is not a multiple of any block size,
# so bidirectional attention within blocks is detected too.
_TOKENS, _CUT = 21, 13
# With a larger tolerance, another prompt's cache could pass for rounding noise.
_MOST_TOLERANCE = 0.4
_RECURRENT = "recurrent_states"


@dataclass(frozen=True, eq=False)
class Behaviour:
    #: The cache after a few tokens.
    layers: list[Layer]
    #: The relative error within which two passes count as equal.
    tolerance: float
    #: The reason, if any, why a restored cache would not continue as the original does.
    lost_state: str | None
    #: The reason, if any, why a prefix's cache cannot be reused for a longer prompt.
    no_reuse: str | None
    #: Whether a cache may be continued by several tokens at once. Some recurrent layers take only
    #: one.
    continues_in_bulk: bool
    #: Whether the same tokens always give the same bits. Sums over experts may not.
    is_repeatable: bool


class Unmeasurable(Error):
    """The model cannot be run with only token ids and a transformers cache."""


_measured: "weakref.WeakKeyDictionary[torch.nn.Module, dict[Any, Behaviour]]" = (
    weakref.WeakKeyDictionary()
)
_MOST_REMEMBERED = 8


def behaviour_of(model: Model, identity: Identity) -> Behaviour:
    """Measures the model, or returns the cached measurement. Call it inside `undisturbed`."""
    devices = input_device(model), *(weight.device for weight in parameters_of(model))
    arithmetic = model.dtype, devices, autocast_of(model), text_config(model)._attn_implementation
    key = identity.fingerprint, conditions_of(model), arithmetic
    known = _measured.setdefault(model, {})
    if (behaviour := known.get(key)) is None:
        if len(known) >= _MOST_REMEMBERED:
            known.clear()
        try:
            behaviour = known[key] = _measure(model)
        except (Error, torch.OutOfMemoryError):
            raise
        except Exception as cause:
            raise Unmeasurable(
                f"{name_of(model)} cannot continue a cache from token ids alone: {cause}"
            ) from cause
    return behaviour


def autocast_of(model: Model) -> str:
    device = input_device(model).type
    return str(torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device))


def sample_ids(model: Model, count: int, start: int = 0) -> torch.Tensor:
    """Ordinary tokens from all over the vocabulary, which are the same in every process."""
    vocabulary, placeholders = vocabulary_of(model), placeholders_of(model)
    spread = ((n * 0.6180339887) % 1 for n in range(start + 1, start + 8 * count))
    ids = (int(vocabulary * (0.05 + 0.75 * share)) for share in spread)
    return torch.tensor([token for token in ids if token not in placeholders][:count])


def short_pass(model: Model, ids: torch.Tensor, **inputs: Any) -> list[Layer]:
    return take_apart(_fed(model, ids, None, **inputs)[1])


def perturbed(layers: list[Layer], tolerance: float) -> list[Layer]:
    """Changes each value by about one rounding error, to see how the model amplifies that."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor.clone()
        signs = torch.arange(tensor.shape[-1], device=tensor.device).square() % 5 % 2 * 2 - 1
        step = min(max(torch.finfo(tensor.dtype).eps, tolerance / 1000), 2**-7)
        return tensor * (1 + step * signs).to(tensor.dtype)

    return _mapped(layers, moved)


def _with_other_states(layers: list[Layer]) -> list[Layer]:
    return [
        dataclasses.replace(
            layer, tensors={n: t + 1 if _RECURRENT in n else t for n, t in layer.tensors.items()}
        )
        for layer in layers
    ]


def _mapped(layers: list[Layer], change: Any) -> list[Layer]:
    return [
        dataclasses.replace(layer, tensors={n: change(t) for n, t in layer.tensors.items()})
        for layer in layers
    ]


def _fed(
    model: Model, ids: torch.Tensor, cache: Any, logits: int = 0, /, **inputs: Any
) -> tuple[Any, Any]:
    """Runs the model, and returns its output and the cache that it used, which it may have made."""
    if cache is None:
        cache = new_cache(model)
    output = run(model, ids, cache, logits, **inputs)
    returned = output.get(cache_keyword(model))
    return output, cache if returned is None else returned


def _measure(model: Model) -> Behaviour:
    write_rope_deltas(model, None)
    name, ids, least = name_of(model), sample_ids(model, _TOKENS), least_tolerance(model)
    head, tail = ids[:_CUT], ids[_CUT:]
    other_ids = torch.cat([head, sample_ids(model, len(tail), _TOKENS)])

    original = _fed(model, head, None)[1]
    layers = _mapped(take_apart(original), torch.clone)
    if not batch_of(layers):
        raise Unmeasurable(f"{name} does not keep its state in a cache of transformers")

    def resumed_from(stored: list[Layer], pieces: list[torch.Tensor]) -> _Outcome:
        return _outcome(model, pieces, put_together(_mapped(stored, torch.clone), model, _CUT))

    pieces, steps = [tail], [*tail.split(1)]
    try:
        continued = _outcome(model, pieces, original)
    except (RuntimeError, ValueError):
        pieces = steps
        continued = _outcome(model, [head, *steps], None)
    # This prompt also overwrites whatever state the model keeps on itself.
    other = _outcome(model, [other_ids], None)
    resumed = resumed_from(layers, pieces)
    whole = _outcome(model, [ids], None)

    noise = distance(resumed.tail, resumed_from(perturbed(layers, least), pieces).tail)
    if is_quantised(model):
        # A quantised model may round activations by one scale for the whole batch, so the noise
        # includes the effect of another row.
        batch = _outcome(model, [torch.stack([ids, other_ids])], None)
        for row, alone in enumerate((whole, other)):
            noise = max(noise, distance(alone.tail, [t[row : row + 1] for t in batch.tail]))
    tolerance = max(least, min(NOISE_MARGIN * noise, 10 * least, _MOST_TOLERANCE))

    def ignores_recurrent_states(way: list[torch.Tensor]) -> bool:
        outcomes = (resumed_from(own, way).tail for own in (layers, _with_other_states(layers)))
        return all(map(torch.equal, *outcomes))

    lost_state = no_reuse = None
    in_bulk = len(pieces) == 1 and distance(whole.tail, resumed.tail) <= tolerance
    if in_bulk and any(_RECURRENT in name for layer in layers for name in layer.tensors):
        # Mamba 1 starts from zero when it is given several tokens. In 16 bits, and on so short a
        # prompt, that can pass for noise.
        in_bulk = not ignores_recurrent_states(pieces) or ignores_recurrent_states(steps)
    is_state_lost = distance(continued.tail, resumed.tail) > tolerance
    if not is_state_lost and float(errors_of_each(continued.tail, resumed.tail).max()) > least:
        # Lost state that decays affects only a few tokens, which the median misses. If the model is
        # deterministic, such a difference cannot be noise.
        again = _outcome(model, [head, *pieces], None)
        is_state_lost = all(map(torch.equal, continued.tail, again.tail))
    if is_state_lost:
        no_reuse = lost_state = f"{name} keeps state outside its cache, which is not supported"
    elif tokens_in(layers) not in (0, _CUT):
        no_reuse = f"{name} adds tokens of its own to a prompt, as prompt tuning does"
    elif distance(whole.head, other.head) > tolerance:
        no_reuse = f"{name} attends to later tokens, so a prefix's cache depends on what follows it"
    elif not in_bulk and distance(whole.tail, resumed_from(layers, steps).tail) > tolerance:
        no_reuse = f"{name} gives other results from a cache than from the whole prompt"
    is_repeatable = all(map(torch.equal, continued.tail + whole.head, resumed.tail + other.head))
    return Behaviour(layers, tolerance, lost_state, no_reuse, in_bulk, is_repeatable)


class _Outcome(NamedTuple):
    #: The KV of the tokens before the cut.
    head: list[torch.Tensor]
    #: The KV of the tokens after the cut, and their logits.
    tail: list[torch.Tensor]


def _outcome(model: Model, pieces: list[torch.Tensor], cache: Any) -> _Outcome:
    count, results = _TOKENS - _CUT, []
    for piece in pieces:
        output, cache = _fed(model, piece, cache, count)
        results.append(output.get("logits", output.get("last_hidden_state")))
    layers = take_apart(cache)
    last = tokens_in(layers)
    tail = [*kv_between(layers, last - count, last).values()]
    # Some models rule tokens out with a huge logit, which would hide all the others.
    logits = torch.cat(results, 1)[:, None, -count:].flatten(3).nan_to_num(0).clamp(-100, 100)
    return _Outcome([*kv_between(layers, 0, _CUT).values()], [*tail, logits])
