"""Makes a model's profile."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch

from .._arguments import parse_integer
from .._errors import raises_error
from .._native import Error
from .._profile import Profile
from .._progress import progress
from ._corpus import Corpus, Text
from ._emphasis import EmphasisSums
from ._features import UNIT, token_features
from ._fit import Regression, fit_group
from ._groups import Group, plan_groups
from ._identity import Identity
from ._kv import KvLayers
from ._model import Model, check_model, context_of, evaluating, name_of
from ._probes import Probes
from ._profile_file import ProfileParts
from ._rates import AIMS, measure_rates
from ._rope import steady_positions
from ._statistics import SINKS, GroupSums, gradients_of, prefix_of, sensitivities, tempering

_PREFIX, _TAIL = 1024, 128
_LEAST_TOKENS, _USUAL_TOKENS = 256, 40 << 10
_TOKENS_A_VALUE = 10
_MOST_HELD_OUT = 6


@raises_error
def calibrate(
    model: Model,
    text: Text,
    tokenizer: Any = None,
    *,
    tokens: int | None = None,
    tp: int = 1,
    pp: int = 1,
) -> Profile:
    """Returns the profile with which "calibrated:BITS" codes this model's caches.

    `text` is a string, the Path of a UTF-8 file, or token ids; up to `tokens` are taken from all
    over it. No group of the profile spans two ranks of a `tp` by `pp` parallel layout.
    """
    check_model(model)
    if tokens is not None:
        tokens = parse_integer("tokens", tokens, _LEAST_TOKENS, 1 << 40)
    tp, pp = parse_integer("tp", tp, 1, 4096), parse_integer("pp", pp, 1, 4096)
    return calibrate_with(Method(), model, text, tokenizer, tokens, tp, pp)


@dataclass(frozen=True)
class Method:
    """The parts of the method that a benchmark can turn off."""

    weighting: bool = True
    prediction: bool = True


def calibrate_with(
    method: Method, model: Model, text: Text, tokenizer: Any, tokens: int | None, tp: int, pp: int
) -> Profile:
    embedding = model.get_input_embeddings().weight
    corpus = Corpus(text, tokenizer, len(embedding))
    if corpus.tokens < _LEAST_TOKENS:
        hint = "; a file is named by a pathlib.Path" if isinstance(text, str) else ""
        raise Error(
            f"the text is too short: it has {corpus.tokens} tokens, and calibration cannot start "
            f"with under {_LEAST_TOKENS}{hint}"
        )
    with torch.inference_mode(False), torch.no_grad(), evaluating(model), _full_precision():
        groups, left_out = plan_groups(model, next(corpus.windows(1, 16)), tp, pp)
        for reason in sorted(set(left_out.values())):
            layers = [index for index, own in left_out.items() if own == reason]
            warnings.warn(f"layers {layers} have {reason}, and are stored losslessly", stacklevel=4)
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
        schedule = _schedule(model, corpus, groups, tokens)
        notes["tokens"] = schedule.fitted_tokens
        if method.prediction:
            windows = corpus.windows(schedule.windows, schedule.length)
            parts.features = token_features(embedding, windows)
        return _Run(method, model, groups, parts).calibrate(corpus, schedule)


@dataclass(frozen=True)
class _Schedule:
    windows: int
    prefix: int
    tail: int
    held_out: frozenset[int]

    @property
    def length(self) -> int:
        return self.prefix + self.tail

    @property
    def fitted_tokens(self) -> int:
        return (self.windows - len(self.held_out)) * self.prefix


def _schedule(model: Model, corpus: Corpus, groups: list[Group], tokens: int | None) -> _Schedule:
    needed = _TOKENS_A_VALUE * max(group.values for group in groups)
    wanted = tokens or max(_USUAL_TOKENS, needed)
    room = min(context_of(model), steady_positions(model), corpus.tokens // 4, wanted // 3)
    length = min(_PREFIX + _TAIL, room)
    if length < 32:
        raise Error(f"the model's context of {length} tokens is too short to calibrate on")
    tail = max(length * _TAIL // (_PREFIX + _TAIL), 8)
    fitted = -(-wanted // (length - tail))
    windows = min(fitted + min(-(-fitted // 7), _MOST_HELD_OUT), corpus.tokens // length)
    held = min(-(-windows // 8), _MOST_HELD_OUT)
    spaced = frozenset((2 * i + 1) * windows // (2 * held) for i in range(held))
    schedule = _Schedule(windows, length - tail, tail, spaced)
    if schedule.fitted_tokens < needed:
        warnings.warn(
            f"the text is too short for a good profile: {schedule.fitted_tokens} tokens were used, "
            f"and this model needs {needed}. Caches will take more damage for their bits",
            stacklevel=5,
        )
    return schedule


class _Run:
    def __init__(
        self, method: Method, model: Model, groups: list[Group], parts: ProfileParts
    ) -> None:
        self.method, self.model, self.groups, self.parts = method, model, groups, parts
        self.layers = {index for group in groups for index in group.layers}
        self.held_out: list[tuple[torch.Tensor, KvLayers]] = []

    def calibrate(self, corpus: Corpus, schedule: _Schedule) -> Profile:
        with progress("Reading the text", schedule.windows) as advance:
            sums, regression = self._read(corpus, schedule, advance)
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
        self, corpus: Corpus, schedule: _Schedule, advance: Any
    ) -> tuple[list[GroupSums], Regression]:
        probes = Probes(corpus).all
        generator = torch.Generator().manual_seed(0)
        width = self.parts.features.shape[1]
        sums = [GroupSums(group, width) for group in self.groups]
        emphasis = EmphasisSums(len(self.parts.features))
        squares = torch.zeros(width + 1, width + 1, dtype=torch.float64)
        for number, window in enumerate(corpus.windows(schedule.windows, schedule.length)):
            ids, rest = window[: schedule.prefix], window[schedule.prefix :]
            if number in schedule.held_out:
                self.held_out.append((ids, prefix_of(self.model, ids, self.layers)[1]))
                advance()
                continue
            ids, tail = probes[(number - len(self.held_out)) % len(probes)](ids, rest)
            cache, kv = prefix_of(self.model, ids, self.layers)
            features = self._features(ids)
            squares += features.double().T @ features.double()
            for own in sums:
                own.add(kv, features)
            if self.method.weighting:
                gradients = gradients_of(self.model, cache, kv, tail, generator)
                sensitivity = sensitivities(gradients)
                emphasis.add(ids[SINKS:], sensitivity)
                for own in sums:
                    own.add_gradients(gradients, tempering(sensitivity))
            advance()
        if self.method.weighting:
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
