"""Measures what codecs do to a model's predictions."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from .._arguments import parse_codec, parse_integer
from .._errors import raises_error
from .._native import MAX_RANKS, Error
from .._profile import ProfileLike, as_profile
from .._progress import progress
from ..torch._weights.attach import parse_weight_codec
from ._baselines import BASELINES, SUM_BASELINES
from ._corpus import Corpus, Text, Texts, named_texts
from ._facts import make_quiz, most_facts
from ._model import Model, check_model, context_of, evaluating
from ._sites import CacheSite, Outcome, Site, SplitSite
from ._weight_site import WeightSite

_SAMPLES = Path(__file__).with_name("samples")


@dataclass(frozen=True)
class Damage:
    """One codec's result, against the model with nothing coded.

    Over several texts, each figure is the mean of theirs.
    """

    codec: str
    #: The bits per value, including all headers.
    bits: float
    #: The mean KL divergence of the next token's distribution, in nats.
    kl: float
    #: The fraction of positions at which the likeliest next token is unchanged.
    top1: float
    #: Relative: 0.01 is one percent higher.
    perplexity_change: float
    #: The share of planted facts that the model repeats exactly. None if none were planted.
    recall: float | None
    #: Each text's own result, if there were several.
    by_text: dict[str, "Damage"] = field(default_factory=dict, hash=False)

    @property
    def worst(self) -> "Damage":
        """The result on the text where the KL divergence is highest."""
        # NaN, which no comparison would pick, is the worst of all.
        return max(
            self.by_text.values(), key=lambda own: (math.isnan(own.kl), own.kl), default=self
        )


@raises_error
def evaluate(
    model: Model,
    text: "Texts | None",
    codecs: Sequence[str],
    tokenizer: Any = None,
    *,
    profile: "ProfileLike | None" = None,
    split: str | int | None = None,
    tp: int | None = None,
    weights: bool = False,
    windows: int | None = None,
    prefix: int = 768,
    tail: int = 128,
    facts: int | None = None,
) -> list[Damage]:
    """Returns the damage of "raw", the baselines "fp8" and "int4", and each of `codecs`.

    `text` is one text, a list or a mapping of several, or None for six kinds that come with
    Widelane. `windows` and `facts` are for each text: by default 16 and 200, or 4 and 50 if there
    are several.

    In each of `windows` windows of a text, the cache of `prefix` tokens is coded, and the `tail`
    tokens after it are judged. With `split`, a layer's number or a module's name, the hidden state
    that enters there is coded instead. Planting `facts` needs the tokenizer.

    With `tp`, from 2 to 8, the model computes as that many tensor-parallel ranks would, and the sum
    after each row-parallel layer is coded instead. All tokens of a window are coded and judged, and
    the baselines are "fp8-block64" and "int8-block32".

    With `weights`, the model's matrices are coded instead, as `offload_weights` would code them.
    """
    check_model(model)
    if tp is not None:
        tp = parse_integer("tp", tp, 2, MAX_RANKS)
    names = read_codecs(codecs, profile is not None, split is not None, tp is not None, weights)
    if text is None:
        text = {path.stem: path for path in sorted(_SAMPLES.glob("*.txt"))}
    texts = named_texts(text)
    usual_windows, usual_facts = (16, 200) if len(texts) == 1 else (4, 50)
    windows = usual_windows if windows is None else windows
    facts = usual_facts if facts is None else facts
    windows = parse_integer("windows", windows, 1, 1 << 20)
    prefix = parse_integer("prefix", prefix, 1, 1 << 24)
    tail = parse_integer("tail", tail, 2, 1 << 24)
    facts = parse_integer("facts", facts, 0, 1 << 20) if tokenizer is not None else 0
    if prefix + tail > context_of(model):
        raise Error(f"prefix and tail exceed the model's context of {context_of(model)} tokens")
    corpora = {
        name: _read(model, tokenizer, own, prefix + tail, f" ({name})" if len(texts) > 1 else "")
        for name, own in texts.items()
    }
    in_a_quiz = most_facts(prefix, context_of(model) - prefix)
    if facts and not in_a_quiz:
        raise Error(
            "the prefix, or the context after it, is too short to plant facts in; ask for 0"
        )
    quizzes = math.ceil(facts / in_a_quiz) if facts else 0
    site = WeightSite(model) if weights else _choose_site(model, profile, split, tp)

    protocol = _Protocol(windows, prefix, tail, quizzes, facts)
    steps = (windows + quizzes) * len(names) * len(corpora)
    with torch.no_grad(), evaluating(model), progress("Evaluating", steps) as advance:
        results = [protocol.judge(site, corpus, names, advance) for corpus in corpora.values()]
    if len(results) == 1:
        return results[0]
    return [_mean(dict(zip(corpora, own, strict=True))) for own in zip(*results, strict=True)]


def _read(model: Model, tokenizer: Any, text: Text, window: int, which: str) -> Corpus:
    corpus = Corpus(text, tokenizer, len(model.get_input_embeddings().weight))
    if corpus.tokens < window:
        raise Error(
            f"the text is too short{which}: it has {corpus.tokens} tokens, and a window takes "
            f"{window}"
        )
    return corpus


@dataclass(frozen=True)
class _Protocol:
    """What is done with each text."""

    windows: int
    prefix: int
    tail: int
    quizzes: int
    facts: int

    def judge(
        self, site: Site, corpus: Corpus, codecs: list[str], advance: Callable[[], object]
    ) -> list[Damage]:
        tallies = {name: _Tally() for name in codecs}
        for window in corpus.windows(self.windows, self.prefix + self.tail):
            trial = site.prepare(window[: self.prefix], window[self.prefix :])
            reference = trial("raw")
            for name, tally in tallies.items():
                tally.compare(reference if name == "raw" else trial(name), reference, window)
                advance()
        choose = random.Random(1)
        for number, window in enumerate(corpus.windows(self.quizzes, self.prefix)):
            count = (number + 1) * self.facts // self.quizzes - number * self.facts // self.quizzes
            quiz = make_quiz(corpus, window, count, choose)
            trial = site.prepare(quiz.prefix, quiz.tail)
            for name, tally in tallies.items():
                tally.recalled += quiz.recalled(trial(name).predicted[-len(quiz.tail) :])
                advance()
        return [tally.damage(name, self.facts) for name, tally in tallies.items()]


def _mean(by_text: dict[str, Damage]) -> Damage:
    results = list(by_text.values())
    recalls = [result.recall for result in results if result.recall is not None]
    return Damage(
        results[0].codec,
        bits=fmean(result.bits for result in results),
        kl=fmean(result.kl for result in results),
        top1=fmean(result.top1 for result in results),
        perplexity_change=fmean(result.perplexity_change for result in results),
        recall=fmean(recalls) if recalls else None,
        by_text=by_text,
    )


def read_codecs(
    codecs: Sequence[str], has_profile: bool, at_split: bool, at_sums: bool, at_weights: bool
) -> list[str]:
    """The canonical specs of the codecs to evaluate, preceded by "raw" and the baselines."""
    if at_sums and at_split:
        raise Error("tp and split choose different tensors to code; give only one of them")
    if at_sums and has_profile:
        raise Error("a profile is for KV caches, so it cannot be used with tp")
    if at_weights and (at_sums or at_split or has_profile):
        raise Error("weights cannot be judged together with tp, split or a profile")
    baselines = SUM_BASELINES if at_sums else BASELINES
    names = ["raw", *baselines]
    for spec in [codecs] if isinstance(codecs, str) else codecs:
        if str(spec).strip().lower() in baselines:
            continue
        codec = parse_weight_codec(spec) if at_weights else parse_codec(spec, -1)
        if at_sums and not (codec.runs_in_graph or codec.is_auto):
            raise Error(
                f"{codec.spec} cannot carry a tensor-parallel sum; use lossless, fixed:BITS or "
                "bounded:ERR"
            )
        if codec.is_calibrated and at_split:
            raise Error(f"{codec.spec} codes KV caches, not the hidden state at a split")
        if codec.is_calibrated and not has_profile:
            raise Error(f"{codec.spec} needs a profile: make one with `widelane calibrate`")
        names.append(codec.spec)
    return list(dict.fromkeys(names))


def _choose_site(
    model: Model, profile: "ProfileLike | None", split: str | int | None, tp: int | None
) -> Site:
    if tp is not None:
        # Only this site needs torch.distributed, which some builds of torch lack.
        from ._sum_site import SumSite

        return SumSite(model, tp)
    loaded = None if profile is None else as_profile(profile)
    return CacheSite(model, loaded) if split is None else SplitSite(model, split)


@dataclass
class _Tally:
    nbytes: int = 0
    values: int = 0
    places: int = 0
    divergence: float = 0
    agreed: int = 0
    labels: int = 0
    added_loss: float = 0
    recalled: int = 0

    def compare(self, outcome: Outcome, reference: Outcome, window: torch.Tensor) -> None:
        p, q = reference.predicted, outcome.predicted
        self.nbytes += outcome.nbytes
        self.values += outcome.values
        self.places += len(p)
        # A token with probability zero adds nothing, but would give NaN here.
        self.divergence += float((p.exp() * (p - q)).masked_fill_(p.isinf(), 0).sum())
        self.agreed += int((p.argmax(1) == q.argmax(1)).sum())
        labels = window[1 - len(p) :, None].to(p.device)
        self.labels += len(labels)
        self.added_loss += float((p.gather(1, labels) - q.gather(1, labels)).sum())

    def damage(self, codec: str, facts: int) -> Damage:
        return Damage(
            codec,
            bits=8 * self.nbytes / self.values,
            kl=self.divergence / self.places,
            top1=self.agreed / self.places,
            perplexity_change=math.expm1(self.added_loss / self.labels),
            recall=self.recalled / facts if facts else None,
        )
