"""Lets `generate` continue, in every mode, a cache that `load_prefix` or `load_cache` returned.

transformers continues a filled cache correctly only in its plainest modes. In others it feeds the
whole prompt again on top of the cache, fails on a batch or on pictures, or takes its positions from
the previous request. A cache cannot detect any of that, so `GenerationMixin.generate` is wrapped
when this module is imported. Calls with any other cache, or with none, pass straight through.
"""

import functools
import inspect
import re
from typing import Any

import torch
from transformers import GenerationMixin

from .._native import Error
from ._behaviour import behaviour_of
from ._checkpoints import recorder_of
from ._identity import Identity, adapters_of, conditions_of
from ._layers import RECORDING
from ._media import media_mask, placeholders_of
from ._model import CACHE_KEYWORDS, Model, counted_tokens, new_cache
from ._origin import LOSSY_MARK, Origin, digest_of_ids, origin_of
from ._rope_deltas import read_rope_deltas, write_rope_deltas
from ._undisturbed import undisturbed
from ._witness import Witness, witness_of

_MEDIA_INPUT = re.compile(r"pixel|patches|input_features|input_values|mm_encoder_outputs")
_PLAIN_INPUTS = (
    "input_ids", "attention_mask", "position_ids", "logits_to_keep", "tokenizer",
    "assistant_tokenizer",
)  # fmt: skip
# The inputs of `forward` that have a column for each token that is fed.
_BY_TOKEN = re.compile(r"input_ids|position_ids|token_type_ids|cache_position")


def _wrapped(plain: Any) -> Any:
    @functools.wraps(plain)
    def generate(model: Model, *args: Any, **kwargs: Any) -> Any:
        keyword = next((name for name in CACHE_KEYWORDS if origin_of(kwargs.get(name))), None)
        if keyword is None:
            return plain(model, *args, **kwargs)
        generation = _Generation(model, args, kwargs, keyword)
        generation.prepare()
        with generation.watch_first_pass():
            output = plain(model, *args, **kwargs)
        generation.finish(output)
        return output

    return generate


class _Generation:
    """Adapts one call of `generate` to a restored cache. It modifies the call's `kwargs`."""

    def __init__(self, model: Model, args: Any, kwargs: dict[str, Any], keyword: str) -> None:
        self._model, self._kwargs, self._keyword = model, kwargs, keyword
        self._cache = kwargs[keyword]
        origin = origin_of(self._cache)
        assert origin is not None
        self._origin = origin
        given = [*args[:1], kwargs.get("inputs"), kwargs.get("input_ids")]
        ids = next((ids for ids in given if isinstance(ids, torch.Tensor)), None)
        self._embeddings = kwargs.get("inputs_embeds")
        self._ids = None if ids is None or self._embeddings is not None else ids.cpu()
        self._config = args[1] if args[1:] else kwargs.get("generation_config")
        self._counted = counted_tokens(self._cache)
        #: How many leading ids the cache already holds. It is 0 if the ids are only the new tokens.
        self._repeated = 0
        self._chunk_tokens: int | None = None
        self._rows_fed = 0

    def prepare(self) -> None:
        origin, kwargs = self._origin, self._kwargs
        if self._counted == 0 and origin.tokens is None:
            raise Error(
                "this dump does not say how many tokens its recurrent layers have read, which "
                "generate needs: call the model itself, or dump the cache with its token_ids"
            )
        if self._counted is not None and self._counted != origin.tokens:
            # The cache has been continued or cropped outside `generate`.
            origin.ids, origin.is_unused_hit = origin.ids[: self._counted], False
            origin.tokens, origin.rope_deltas = self._counted, None
        if self._counted is None and origin.tokens == 0 and _rows_in(self._cache):
            origin.tokens = None
        self._repeated = self._repeated_tokens()
        if self._model.training and self._model.is_gradient_checkpointing:
            # With gradient checkpointing, the model's layers ignore any cache.
            if origin.tokens:
                self._empty()
            del kwargs[self._keyword]
            return
        if not self._setting("use_cache", True):
            kwargs["use_cache"] = True
        suits = self._note_conditions()
        if origin.is_unused_hit and not (suits and self._hit_suits_the_call()):
            self._empty()
        if origin.tokens and origin.rope_deltas is not None:
            write_rope_deltas(self._model, origin.rope_deltas)
        self._plan_checkpoints()
        if not self._repeated or self._ids is None:
            return
        if not media_mask(self._model, self._ids[:, self._repeated :]).any():
            for name in [name for name in kwargs if _MEDIA_INPUT.search(name)]:
                del kwargs[name]
            if chunk_tokens := self._setting("prefill_chunk_size"):
                self._chunk_tokens, kwargs["prefill_chunk_size"] = chunk_tokens, None
            if not origin.continues_in_bulk:
                self._chunk_tokens = 1

    def _plan_checkpoints(self) -> None:
        """The prompt may be longer than `load_prefix` was told, as on a chat's next turn."""
        recorder, ids = recorder_of(self._cache), self._ids
        is_whole_prompt = self._repeated or self._origin.tokens == 0
        if recorder and ids is not None and len(ids) == 1 and is_whole_prompt:
            recorder.plan(self._model, ids[0])
            recorder.common_tokens = ids.shape[1]

    def watch_first_pass(self) -> Any:
        self._hook = self._model.register_forward_pre_hook(self._before_forward, with_kwargs=True)
        return self._hook

    def _before_forward(self, model: Model, args: Any, kwargs: dict[str, Any]) -> Any:
        """Fits the first pass to the cache: matches its rows, and feeds only tokens it lacks."""
        if not any(kwargs.get(name) is self._cache for name in CACHE_KEYWORDS):
            return None
        self._hook.remove()
        if (fed := kwargs.get("input_ids")) is None or self._ids is None:
            return None
        rows, self._rows_fed = len(self._ids), len(fed)
        if len(fed) > rows and _rows_in(self._cache) == rows:
            self._cache.reorder_cache(torch.arange(rows).repeat_interleave(len(fed) // rows))
        if self._repeated and fed.shape[1] >= self._ids.shape[1]:
            # Some assistants draft from the hidden states of the whole prompt.
            if kwargs.get("output_hidden_states") and self._origin.is_unused_hit:
                self._empty()
                return None
            kwargs = self._columns(kwargs, self._repeated, fed.shape[1])
        # In assisted generation, the first pass must return the logits of the whole draft.
        wanted = kwargs.get("logits_to_keep", 1) if fed.shape[1] > self._ids.shape[1] else 1
        while self._chunk_tokens and kwargs["input_ids"].shape[1] >= self._chunk_tokens + wanted:
            model(*args, **self._columns(kwargs, 0, self._chunk_tokens))
            kwargs = self._columns(kwargs, self._chunk_tokens, kwargs["input_ids"].shape[1])
        return args, kwargs

    def _columns(self, inputs: dict[str, Any], first: int, last: int) -> dict[str, Any]:
        """Slices the inputs to the tokens from `first` to `last`.

        If the cache counts its tokens, the attention mask must also cover those, so it keeps its
        start.
        """
        later, cut = inputs["input_ids"].shape[1] - last, dict(inputs)
        for name, value in inputs.items():
            if not isinstance(value, torch.Tensor):
                continue
            if _BY_TOKEN.search(name) or (name == "attention_mask" and self._counted is None):
                cut[name] = value[..., first:last]
            elif name == "attention_mask":
                cut[name] = value[..., : value.shape[-1] - later]
        return cut

    def finish(self, output: Any) -> None:
        origin, sequences = self._origin, getattr(output, "sequences", output)
        before, mask = origin.tokens, self._kwargs.get("attention_mask")
        origin.is_unused_hit, origin.tokens = False, counted_tokens(self._cache)
        origin.rope_deltas = read_rope_deltas(self._model) or [0]
        is_whole_prompt = self._repeated or not before
        if origin.tokens == 0 or self._ids is None or len(self._ids) != 1 or not is_whole_prompt:
            return
        if len(origin.ids) == before and self._kwargs.get("position_ids") is None:
            # With beams or several returned sequences, only the prompt is common to all rows.
            known = sequences[0, :-1].cpu() if self._rows_fed == 1 else self._ids[0]
            if origin.tokens is None and len(known) >= self._ids.shape[1]:
                origin.tokens = sequences.shape[1] - 1
            if self._is_unmasked(mask, self._ids.shape[1]):
                origin.ids = known[: origin.tokens].clone()

    def _setting(self, name: str, default: Any = None) -> Any:
        if name in self._kwargs:
            return self._kwargs[name]
        found = (getattr(c, name, None) for c in (self._config, self._model.generation_config))
        return next((value for value in found if value is not None), default)

    def _repeated_tokens(self) -> int:
        """How many leading tokens of the prompt the cache already holds.

        `generate` takes either the whole prompt, or only the new tokens with a mask that covers
        all.
        """
        origin, ids, mask = self._origin, self._ids, self._kwargs.get("attention_mask")
        if origin.tokens and self._embeddings is not None:
            return origin.tokens if self._embeddings.shape[1] > origin.tokens else 0
        if not origin.tokens or ids is None or (mask is not None and mask.shape != ids.shape):
            return 0
        known = origin.ids
        if ids.shape[1] > origin.tokens and bool((ids[:, : len(known)] == known).all()):
            # Where transformers does not count a cache's tokens, it expects only the new ones.
            is_whole = self._counted or len(known)
            if is_whole or origin.ids_digest == digest_of_ids(ids[:, : origin.tokens]):
                return origin.tokens
            return 0
        if origin.is_unused_hit and self._counted:
            raise Error(
                f"the ids do not continue the {origin.tokens} tokens that load_prefix found: give "
                "generate the whole prompt that load_prefix was given"
            )
        return 0

    def _hit_suits_the_call(self) -> bool:
        origin, kwargs, tokens = self._origin, self._kwargs, self._repeated
        if not tokens:
            return True
        if self._ids is None or self._has_other_inputs():
            return False
        if len(self._ids) > 1 and _rows_in(self._cache) == 1:
            self._cache.reorder_cache(torch.zeros(len(self._ids), dtype=torch.int64))
        positions = kwargs.get("position_ids")
        if (positions is None) != (origin.positions is None) or positions is not None:
            counted = torch.arange(tokens)
            ours = counted if origin.positions is None else origin.positions[:tokens]
            theirs = counted if positions is None else positions[..., :tokens].cpu()
            if not bool((theirs == ours).all()):
                return False
        is_whole_pass_wanted = self._setting("return_dict_in_generate") and (
            self._setting("output_hidden_states") or self._setting("output_attentions")
        )
        has_media_ahead = media_mask(self._model, self._ids[:, tokens:]).any()
        return (
            self._is_unmasked(kwargs.get("attention_mask"), tokens)
            and not is_whole_pass_wanted
            and not (has_media_ahead and self._setting("prefill_chunk_size"))
        )

    def _has_other_inputs(self) -> bool:
        """Whether the model is given anything that the stored prefix was computed without."""
        assert self._ids is not None
        known = {*_PLAIN_INPUTS, *CACHE_KEYWORDS, *vars(self._model.generation_config)}
        known |= inspect.signature(GenerationMixin.generate).parameters.keys()
        others = {n: v for n, v in self._kwargs.items() if n not in known and v is not None}
        if not placeholders_of(self._model):
            return bool(others)
        # The store's scope already accounts for a vision model's other inputs. Its token types are
        # harmless as long as they mark only the pictures.
        is_text = ~media_mask(self._model, self._ids)
        types = (value.cpu() for name, value in others.items() if "token_type_ids" in name)
        return any(marks.shape != is_text.shape or marks[is_text].any() for marks in types)

    def _is_unmasked(self, mask: Any, tokens: int) -> bool:
        """Whether none of the first `tokens` tokens is masked.

        Without a mask, `generate` hides the padding id, unless that is also an end-of-sequence id.
        """
        assert self._ids is not None
        if mask is not None:
            return bool(mask[:, :tokens].all())
        padding, ends = self._setting("pad_token_id"), self._setting("eos_token_id", [])
        if padding is None or bool((torch.as_tensor(ends) == padding).any()):
            return True
        return not bool((self._ids[:, :tokens] == padding).any())

    def _note_conditions(self) -> bool:
        """Returns whether the model still computes what it did when the cache was loaded."""
        origin, model = self._origin, self._model
        if origin.conditions is None or origin.conditions == (now := conditions_of(model)):
            return True
        origin.conditions = now
        origin.adapters.append(adapters_of(model))
        origin.witnesses.append(witness := self._witness())
        if not origin.tokens:
            del origin.adapters[:-1], origin.witnesses[:-1]
        first = origin.witnesses[0]
        is_same = witness is not None and first is not None and witness.agrees_with(first)
        return is_same and origin.adapters[0] == origin.adapters[-1]

    def _witness(self) -> Witness | None:
        try:
            with undisturbed(self._model):
                return witness_of(self._model, behaviour_of(self._model, Identity(self._model)))
        except Error:
            # A user's hook may work only for the batch shape that it was written for.
            return None

    def _empty(self) -> None:
        """Turns the hit into a miss, so that the model reads the whole prompt."""
        origin, cache = self._origin, self._cache
        has_pictures = self._ids is None or any(map(_MEDIA_INPUT.search, self._kwargs))
        if not self._repeated or (media_mask(self._model, origin.ids).any() and not has_pictures):
            raise Error(
                "the stored prefix does not suit this call of generate, which lacks the tokens or "
                "the pictures to compute it again: pass all that a miss would need"
            )
        layers = new_cache(self._model).layers
        for old, new in zip(cache.layers, layers, strict=False):
            vars(new).update({name: vars(old)[name] for name in RECORDING if name in vars(old)})
        cache.layers = layers
        setattr(cache, LOSSY_MARK, ())
        self._origin = Origin(
            0,
            conditions=origin.conditions,
            adapters=origin.adapters[-1:],
            witnesses=origin.witnesses[-1:],
        )
        self._origin.mark(cache)
        self._repeated = 0
        if recorder := recorder_of(cache):
            recorder.restart(0)
            self._plan_checkpoints()


def _rows_in(cache: Any) -> int:
    """The cache's batch size, or 0 if it is empty or keeps its tokens elsewhere."""
    for layer in cache.layers:
        for tensor in (vars(layer).get("keys"), *getattr(layer, "conv_states", {}).values()):
            if tensor is not None and tensor.numel():
                return len(tensor)
    return 0


GenerationMixin.generate = _wrapped(GenerationMixin.generate)  # type: ignore[method-assign]
