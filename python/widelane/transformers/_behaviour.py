"""What a model does with a cache, measured once on a short prompt, not read off its config."""

import dataclasses
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from .._native import Error
from ._distance import NOISE_MARGIN, distance, kv_between, least_tolerance
from ._identity import Identity, conditions_of
from ._layers import Layer, put_together, take_apart, tokens_in
from ._media import placeholders_of
from ._model import Model, cache_keyword, input_device, name_of, run, text_config, vocabulary_of
from ._rope_deltas import write_rope_deltas

# The cut is no multiple of a block size, so attention within blocks shows as well.
_TOKENS, _CUT = 21, 13


@dataclass(frozen=True, eq=False)
class Behaviour:
    #: The cache of a few tokens.
    layers: list[Layer]
    #: The relative error up to which two passes agree.
    tolerance: float
    #: Why a restored cache would not continue as the original does, if it would not.
    lost_state: str | None
    #: Why a prefix's cache is not that of the same tokens in a longer prompt, if it is not.
    no_reuse: str | None
    #: Whether several tokens at once may continue a cache. Some recurrent layers take only one.
    continues_in_bulk: bool
    #: Whether the same tokens give the same bits. Sums over experts may not.
    is_repeatable: bool


class Unmeasurable(Error):
    """The model does not run on token ids and a cache of transformers' alone."""


_measured: "weakref.WeakKeyDictionary[torch.nn.Module, dict[Any, Behaviour]]" = (
    weakref.WeakKeyDictionary()
)
_MOST_REMEMBERED = 8


def behaviour_of(model: Model, identity: Identity) -> Behaviour:
    """Call it inside `undisturbed`."""
    device = input_device(model)
    arithmetic = model.dtype, device, autocast_of(model), text_config(model)._attn_implementation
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


def short_pass(model: Model, ids: torch.Tensor, cache: Any = None, **inputs: Any) -> list[Layer]:
    """Without `cache`, the model makes its own."""
    return take_apart(_cache_in(run(model, ids, cache, **inputs), model))


def perturbed(layers: list[Layer], tolerance: float) -> list[Layer]:
    """Moves each value by about one rounding, to see what the model makes of that."""

    def moved(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor.clone()
        signs = torch.arange(tensor.shape[-1], device=tensor.device).square() % 5 % 2 * 2 - 1
        step = min(max(torch.finfo(tensor.dtype).eps, tolerance / 1000), 2**-7)
        return tensor * (1 + step * signs).to(tensor.dtype)

    return mapped(layers, moved)


def mapped(layers: list[Layer], change: Any) -> list[Layer]:
    return [
        dataclasses.replace(layer, tensors={n: change(t) for n, t in layer.tensors.items()})
        for layer in layers
    ]


def _cache_in(output: Any, model: Model) -> Any:
    cache = output.get(cache_keyword(model))
    if cache is None:
        raise Unmeasurable(f"{name_of(model)} returns no cache")
    return cache


def _measure(model: Model) -> Behaviour:
    write_rope_deltas(model, None)
    name, ids = name_of(model), sample_ids(model, _TOKENS)
    head, tail = ids[:_CUT], ids[_CUT:]

    def result(layers: list[Layer], output: Any) -> list[torch.Tensor]:
        """The last logits, and the last tokens' KV."""
        last = tokens_in(layers)
        recent = kv_between(layers, last - len(tail), last).values()
        return [*recent] if recent else [output.logits[:, None, -1:]]

    def outcome(pieces: list[torch.Tensor], cache: Any) -> list[torch.Tensor]:
        for piece in pieces:
            output = run(model, piece, cache)
            cache = _cache_in(output, model)
        return result(take_apart(cache), output)

    def restored(layers: list[Layer]) -> Any:
        return put_together(mapped(layers, torch.clone), model, _CUT)

    original = _cache_in(run(model, head, None), model)
    layers = mapped(take_apart(original), torch.clone)
    least = least_tolerance(model)
    try:
        continued, pieces = outcome([tail], original), [tail]
    except (RuntimeError, ValueError):
        pieces = list(tail.split(1))
        continued = outcome([head, *pieces], None)
    # This prompt also overwrites whatever state the model keeps on itself.
    other = short_pass(model, torch.cat([head, sample_ids(model, len(tail), _TOKENS)]))
    resumed = outcome(pieces, restored(layers))
    noise = distance(resumed, outcome(pieces, restored(perturbed(layers, least))))
    tolerance = max(least, min(NOISE_MARGIN * noise, 10 * least))
    output = run(model, ids, None)
    whole = take_apart(_cache_in(output, model))
    expected = result(whole, output)

    lost_state = no_reuse = None
    heads = [[*kv_between(x, 0, _CUT).values()] for x in (whole, other)]
    leak = distance(*heads)
    in_bulk = len(pieces) == 1 and distance(expected, resumed) <= tolerance
    if distance(continued, resumed) > tolerance:
        lost_state = f"{name} keeps state outside its cache, which is not supported"
    elif tokens_in(layers) not in (0, _CUT):
        no_reuse = f"{name} adds tokens of its own to a prompt, as prompt tuning does"
    elif leak > tolerance:
        no_reuse = f"{name} attends to later tokens, so a prefix's cache depends on what follows it"
    elif (
        not in_bulk and distance(expected, outcome([*tail.split(1)], restored(layers))) > tolerance
    ):
        no_reuse = f"{name} gives other results from a cache than from the whole prompt"
    is_repeatable = leak == 0 and all(map(torch.equal, [*continued, *heads[0]], resumed + heads[1]))
    return Behaviour(layers, tolerance, lost_state, no_reuse or lost_state, in_bulk, is_repeatable)
