"""Makes a model's profile."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._arguments import parse_integer
from .._errors import raises_error
from .._native import Error
from .._profile import Profile
from .._progress import progress
from ._corpus import Corpus, Texts, encode, named_texts
from ._emphasis import EmphasisSums
from ._features import UNIT, token_features
from ._fit import Regression, fit_group
from ._groups import Group, plan_groups
from ._identity import Identity
from ._kv import KvLayers
from ._model import Model, check_model, context_of, evaluating, name_of
from ._own_text import openings, write_windows
from ._probes import Probe, Probes
from ._profile_file import ProfileParts
from ._rates import AIMS, measure_rates
from ._rope import steady_positions
from ._statistics import SINKS, GroupSums, gradients_of, prefix_of, sensitivities, tempering

_PREFIX, _TAIL = 1024, 128
_LEAST_TOKENS, _USUAL_TOKENS = 256, 45 << 10
_TOKENS_A_VALUE = 10
_MOST_HELD_OUT = 6


@raises_error
def calibrate(
    model: Model,
    text: "Texts | None" = None,
    tokenizer: Any = None,
    *,
    tokens: int | None = None,
    tp: int = 1,
    pp: int = 1,
    only_text: bool = False,
) -> Profile:
    """Returns the profile with which "calibrated:BITS" codes this model's caches.

    The model writes `tokens` tokens of its own, of many kinds. `text` adds up to as many again,
    from all over a string, the Path of a UTF-8 file, token ids, or a list of those. With
    `only_text`, or without a tokenizer, the model writes none.

    No group of the profile spans two ranks of a `tp` by `pp` parallel layout.
    """
    check_model(model)
    if tokens is not None:
        tokens = parse_integer("tokens", tokens, _LEAST_TOKENS, 1 << 40)
    tp, pp = parse_integer("tp", tp, 1, 4096), parse_integer("pp", pp, 1, 4096)
    if text is None and only_text:
        raise Error("only_text needs a text")
    if text is None and tokenizer is None:
        raise Error(
            "calibrate needs the model's tokenizer, with which the model writes its own text"
        )
    own_text = tokenizer is not None and not only_text
    embedding = model.get_input_embeddings().weight
    corpora = [] if text is None else _corpora(text, tokenizer, len(embedding))
    with torch.inference_mode(False), torch.no_grad(), evaluating(model), _full_precision():
        if corpora:
            ids = next(corpora[0].windows(1, 16))
        else:
            ids = encode(tokenizer, openings()[0][1], True, len(embedding))
        groups, left_out = plan_groups(model, ids, tp, pp)
        for reason in sorted(set(left_out.values())):
            layers = [index for index, own in left_out.items() if own == reason]
            warnings.warn(f"layers {layers} have {reason}, and are stored losslessly", stacklevel=3)
        dtypes = (None, torch.bfloat16, torch.float16)
        notes = {
            "model": name_of(model),
            "fingerprints": sorted({Identity(model, dtype).fingerprint for dtype in dtypes}),
            "tp": tp,
            "pp": pp,
            "groups": [group.layers for group in groups],
            "lossless": left_out,
            "steady_positions": steady_positions(model),
            "tokens": 0,
        }
        no_features = torch.zeros(len(embedding), 0, dtype=torch.int8)
        parts = ProfileParts(
            notes, no_features, torch.ones(len(embedding), dtype=torch.float32), []
        )
        if not groups:
            return parts.assemble([1.0], [1.0])
        windows = _gather(model, tokenizer, corpora, groups, tokens, own_text)
        fitted = sum(len(window.prefix) for window in windows if not window.is_held_out)
        notes["tokens"] = fitted
        if fitted < (needed := _needed_tokens(groups)):
            warnings.warn(
                f"the text is too short for a good profile: {fitted} tokens were used, and this "
                f"model needs {needed}. Caches will take more damage for their bits",
                stacklevel=3,
            )
        parts.features = token_features(embedding, (window.prefix for window in windows))
        return _Run(model, groups, parts).calibrate(windows, Probes(tokenizer, len(embedding)))


def _corpora(texts: Texts, tokenizer: Any, vocabulary: int) -> list[Corpus]:
    named, corpora = named_texts(texts), []
    for name, text in named.items():
        corpora.append(Corpus(text, tokenizer, vocabulary))
        if corpora[-1].tokens < _LEAST_TOKENS:
            which = f" ({name})" if len(named) > 1 else ""
            hint = "; a file is named by a pathlib.Path" if isinstance(text, str) else ""
            raise Error(
                f"the text is too short{which}: it has {corpora[-1].tokens} tokens, and "
                f"calibration takes none under {_LEAST_TOKENS}{hint}"
            )
    return corpora


@dataclass(frozen=True)
class _Window:
    prefix: torch.Tensor
    #: What follows the prefix in the text.
    rest: torch.Tensor
    is_held_out: bool


def _needed_tokens(groups: list[Group]) -> int:
    return _TOKENS_A_VALUE * max(group.values for group in groups)


def _gather(
    model: Model,
    tokenizer: Any,
    corpora: list[Corpus],
    groups: list[Group],
    tokens: int | None,
    own_text: bool,
) -> list[_Window]:
    """The windows of the model's own text, and of the user's, who share as many tokens again."""
    wanted = tokens or max(_USUAL_TOKENS, _needed_tokens(groups))
    room = min(_PREFIX + _TAIL, context_of(model), steady_positions(model), wanted // 3)
    if room < 32:
        raise Error(f"the model's context of {room} tokens is too short to calibrate on")

    def prefix_length(length: int) -> int:
        return length - max(length * _TAIL // (_PREFIX + _TAIL), 8)

    def counts(length: int) -> tuple[int, int]:
        """How many windows to fit, and to hold out."""
        fitted = math.ceil(wanted / prefix_length(length))
        return fitted, min(math.ceil(fitted / 7), _MOST_HELD_OUT)

    found: list[torch.Tensor] = []
    for corpus in corpora:
        length = min(room, corpus.tokens // 4)
        share = math.ceil(sum(counts(length)) / len(corpora))
        found += corpus.windows(min(share, corpus.tokens // length), length)
    held = min(math.ceil(len(found) / 8), _MOST_HELD_OUT)
    held_out = {(2 * i + 1) * len(found) // (2 * held) for i in range(held)}
    if own_text:
        # The held-out windows are written apart, or some language would never be fitted.
        fitted, held = counts(room)
        found += write_windows(model, tokenizer, (fitted, held), room)
        held_out |= set(range(len(found) - held, len(found)))
    return [
        _Window(ids[: prefix_length(len(ids))], ids[prefix_length(len(ids)) :], number in held_out)
        for number, ids in enumerate(found)
    ]


class _Run:
    def __init__(self, model: Model, groups: list[Group], parts: ProfileParts) -> None:
        self.model, self.groups, self.parts = model, groups, parts
        self.layers = {index for group in groups for index in group.layers}
        self.held_out: list[tuple[torch.Tensor, KvLayers]] = []

    def calibrate(self, windows: list[_Window], probes: Probes) -> Profile:
        with progress("Reading the text", len(windows)) as advance:
            sums, regression = self._read(windows, probes.all, advance)
        with progress("Fitting", len(sums) + len(AIMS)) as advance:
            for own in sums:
                held_out = (
                    (own.group.rows(kv)[SINKS:], self._features(ids)) for ids, kv in self.held_out
                )
                self.parts.groups.append(fit_group(own, regression, held_out))
                advance()
            del sums
            return measure_rates(self.parts, self.groups, self.held_out, advance)

    def _read(
        self, windows: list[_Window], probes: list[Probe], advance: Callable[[], object]
    ) -> tuple[list[GroupSums], Regression]:
        generator = torch.Generator().manual_seed(0)
        width = self.parts.features.shape[1]
        sums = [GroupSums(group, width) for group in self.groups]
        emphasis = EmphasisSums(len(self.parts.features))
        squares = torch.zeros(width + 1, width + 1, dtype=torch.float64)
        for number, window in enumerate(windows):
            ids, rest = window.prefix, window.rest
            if window.is_held_out:
                self.held_out.append((ids, prefix_of(self.model, ids, self.layers)[1]))
                advance()
                continue
            ids, tail = probes[(number - len(self.held_out)) % len(probes)](ids, rest)
            cache, kv = prefix_of(self.model, ids, self.layers)
            features = self._features(ids)
            squares += features.double().T @ features.double()
            rows = [own.add(kv, features) for own in sums]
            gradients = gradients_of(self.model, cache, kv, tail, generator)
            sensitivity = sensitivities(gradients)
            emphasis.add(ids[SINKS:], sensitivity)
            weights = tempering(sensitivity)
            for own, own_rows in zip(sums, rows, strict=True):
                own.add_gradients(own_rows, features, gradients, weights)
            advance()
        self.parts.emphasis = emphasis.fit(self.parts.features)
        return sums, Regression(squares)

    def _features(self, ids: torch.Tensor) -> torch.Tensor:
        features = self.parts.features[ids[SINKS:]].float() * UNIT
        return torch.nn.functional.pad(features, (0, 1), value=1)


@contextlib.contextmanager
def _full_precision() -> Iterator[None]:
    """Turns off TF32 and autocast.

    The weakest components that matter have a millionth of the strongest one's variance.
    """
    matmul = torch.backends.cuda.matmul
    before, matmul.fp32_precision = matmul.fp32_precision, "ieee"
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        matmul.fp32_precision = before
