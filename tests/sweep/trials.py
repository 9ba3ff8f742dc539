"""Takes one family through each feature, and judges it by the logits of transformers alone."""

import copy
import functools
import inspect
import re
import traceback
from typing import NamedTuple

import families
import torch

import widelane as wl
import widelane.transformers as wt

WORKS, MISS, REFUSED, WRONG, CRASH = "works", "miss", "refused", "wrong", "crash"
#: The store hits on some of the prompts, and misses on others.
PARTLY = "partly"
#: transformers cannot build or run the model, or its own cache changes the model's logits.
UNJUDGED = "unjudged"

PROMPT, SHARED, LONGER_PROMPT, NEW_TOKENS = 52, 40, 64, 3
# OffloadedCache codes nothing until a layer holds 288 tokens.
LONG_WINDOW, LONG_PROMPT = 296, 304
# The error is relative to the largest logit. A wrong cache gives 1e-2 or more.
TOLERANCE = 1e-3
_PICTURE_INPUTS = ("pixel_values", "image_grid_thw")


class Outcome(NamedTuple):
    kind: str
    reason: str = ""


class Run(NamedTuple):
    ids: torch.Tensor
    logits: torch.Tensor
    cache: object


class Unjudged(Exception):
    pass


class Trial:
    """A family's model, and what transformers makes of it without Widelane."""

    def __init__(self, name, **options):
        self.name, self._options = name, options
        self._plain = {}

    @functools.cached_property
    def _pristine(self):
        return by_transformers(families.make, self.name, **self._options)

    def model(self):
        """Returns a copy that has never run, since some models keep state on themselves."""
        return copy.deepcopy(self._pristine)

    def prompt(self, tokens):
        return families.prompt(self.name, self._pristine, tokens)

    def plain(self, ids, inputs):
        key = tuple(ids[0].tolist())
        if key not in self._plain:
            self._plain[key] = by_transformers(generate, self.model(), ids, inputs)
        return self._plain[key]

    def judge(self, found, ids, inputs, cached):
        """Judges `found`, which continued `ids` from a cache that held the first `cached`."""
        error = error_of(found, self.plain(ids, inputs))
        if error <= TOLERANCE:
            return Outcome(WORKS)
        self.require_agreement(ids, inputs, cached)
        return Outcome(WRONG, f"the logits are off by {error:.2g} after {cached} cached tokens")

    def require_agreement(self, ids, inputs, cached):
        """Raises Unjudged unless transformers' own cache leaves the logits as they are."""
        model, wanted = self.model(), self.plain(ids, inputs)
        if cached:
            first = {k: v[:, :cached] if "type_ids" in k else v for k, v in inputs.items()}
            cache = by_transformers(generate, model, ids[:, :cached], first, tokens=1).cache
            own = by_transformers(generate, model, ids, without_pictures(inputs), cache)
        else:
            own = by_transformers(generate, model, ids, inputs)
        if not (error := error_of(own, wanted)) <= TOLERANCE:
            raise Unjudged(f"transformers' own cache changes the logits by {error:.2g}")


def generate(model, ids, inputs, cache=None, tokens=NEW_TOKENS, **options):
    if cache is not None:
        is_mamba = "cache_params" in inspect.signature(model.forward).parameters
        options["cache_params" if is_mamba else "past_key_values"] = cache
    output = model.generate(
        ids,
        **{"attention_mask": torch.ones_like(ids), "do_sample": False} | inputs | options,
        max_new_tokens=tokens,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return Run(output.sequences, torch.stack(output.logits).float(), output.past_key_values)


def without_pictures(inputs):
    return {name: value for name, value in inputs.items() if name not in _PICTURE_INPUTS}


def error_of(found, wanted):
    if found.logits.shape != wanted.logits.shape:
        return float("inf")
    # Some models rule tokens out with a huge negative logit.
    is_used = wanted.logits > -1e4
    ours, theirs = found.logits[is_used], wanted.logits[is_used]
    return float((ours - theirs).abs().max() / theirs.abs().max())


def by_transformers(function, *args, **kwargs):
    try:
        return function(*args, **kwargs)
    except Exception as error:
        raise Unjudged(f"transformers fails: {_describe(error)}") from error


def continued(trial, model, ids, inputs, cache, cached, pictures=True):
    """Judges `generate` from `cache`. A failure is ours only if transformers' own cache works."""
    try:
        found = generate(model, ids, inputs if pictures else without_pictures(inputs), cache)
    except wl.Error:
        raise
    except Exception:
        trial.require_agreement(ids, inputs, cached)
        raise
    return found, trial.judge(found, ids, inputs, cached)


def try_dump(trial):
    """One copy of the model dumps a prompt's cache, and another continues from the dump.

    Where the cache itself does not give the whole prompt's logits, the dump may give either.
    """
    writer, reader = trial.model(), trial.model()
    ids, inputs, _ = trial.prompt(PROMPT)
    cache = by_transformers(generate, writer, ids, inputs, tokens=1).cache
    loaded = wt.load_cache(wt.dump_cache(cache, writer, ids), reader)
    ids, inputs, _ = trial.prompt(LONGER_PROMPT)
    wanted = by_transformers(generate, writer, ids, without_pictures(inputs), cache)
    found = generate(reader, ids, without_pictures(inputs), loaded)
    error = error_of(found, wanted)
    if error <= TOLERANCE or error_of(found, trial.plain(ids, inputs)) <= TOLERANCE:
        return Outcome(WORKS)
    return Outcome(WRONG, f"the logits are off by {error:.2g} from those of the dumped cache")


def try_store(trial):
    """Runs the manual's three lines on a new prompt, and on three that share its start.

    Those are the same prompt, its next turn, and another question, which differs near the end.
    """
    ids, inputs, scope = trial.prompt(PROMPT)
    answer = trial.plain(ids, inputs).ids
    longer, longer_inputs, _ = trial.prompt(LONGER_PROMPT)
    longer[:, : answer.shape[1]] = answer
    other = ids.clone()
    other[0, SHARED] = 3 + (other[0, SHARED] == 3)
    turns, counts = [(ids, inputs), (ids, inputs), (longer, longer_inputs), (other, inputs)], []
    with wl.Store(["ram:64MiB"], chunk_tokens=16) as store:
        for turn_ids, turn_inputs in turns:
            model = trial.model()
            cache, reused = wt.load_prefix(store, model, turn_ids, scope=scope, policy="fetch")
            found, outcome = continued(trial, model, turn_ids, turn_inputs, cache, reused)
            if outcome.kind != WORKS:
                return outcome
            wt.save_prefix(store, model, found.ids, cache, scope=scope)
            counts.append(reused)
    reason = (
        "{} tokens of the same prompt are reused, {} of the next turn and {} of another question"
    )
    if all(counts[1:]):
        return Outcome(WORKS, reason.format(*counts[1:]))
    return Outcome(PARTLY if any(counts) else MISS, reason.format(*counts[1:]))


def try_offloaded_cache(trial):
    trial = Trial(trial.name, window=LONG_WINDOW)
    model, (ids, inputs, _) = trial.model(), trial.prompt(LONG_PROMPT)
    trial.plain(ids, inputs)
    cache = wt.OffloadedCache(model)
    outcome = continued(trial, model, ids, inputs, cache, 0)[1]
    if outcome.kind == WORKS and cache.host_bytes == 0:
        return Outcome(MISS, "no token is offloaded")
    return outcome


def try_attention(trial):
    """A prompt and its next turn, so that the workers answer one query and several."""
    model, (ids, inputs, _) = trial.model(), trial.prompt(PROMPT)
    trial.plain(ids, inputs)
    with wt.offload_attention(model) as offloaded:
        found, outcome = continued(trial, model, ids, inputs, None, 0)
        if outcome.kind != WORKS:
            return outcome
        if offloaded.link_bytes == 0:
            return Outcome(MISS, "the workers are not asked")
        ids, inputs, _ = trial.prompt(LONGER_PROMPT)
        ids[:, : found.ids.shape[1]] = found.ids
        cached = found.ids.shape[1] - 1
        return continued(trial, model, ids, inputs, found.cache, cached, pictures=False)[1]


FEATURES = {
    "dump": try_dump,
    "store": try_store,
    "offloaded": try_offloaded_cache,
    "attention": try_attention,
}


@torch.no_grad()
def outcome_of(feature, trial):
    try:
        return FEATURES[feature](trial)
    except Unjudged as error:
        return Outcome(UNJUDGED, str(error))
    except Exception as error:
        # Widelane wraps an unforeseen exception as "function: TypeError: ...".
        is_wrapped = error.__cause__ is not None and re.match(r"[\w.]+: \w+: ", str(error))
        if isinstance(error, wl.Error) and not is_wrapped:
            return Outcome(REFUSED, str(error))
        return Outcome(CRASH, _describe(error.__cause__ if is_wrapped else error))


def _describe(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    text = " ".join(str(error).split())[:200]
    return f"{type(error).__name__}: {text} ({place.filename.rpartition('/')[2]}:{place.lineno})"
