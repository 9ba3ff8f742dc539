"""Tiny sliding and recurrent models, and prompts that share a start, for the store's tests."""

import functools

import families
from trials import error_of, generate

import widelane.transformers as wt

#: The changes to each family's config.
HYBRIDS = {
    "gemma3_text": {},
    "gemma4_text": {},
    "gpt_oss": {},
    "mistral": {},
    "qwen3_5_text": {},
    "olmo_hybrid": {},
    "nemotron_h": {},
    "falcon_h1": {},
    "lfm2": {},
    "mamba2": {},
    "zaya": {"layer_types": ["hybrid_sliding", "hybrid"] * 2, "sliding_window": families.WINDOW},
}
ONE_OF_EACH = ["gemma3_text", "qwen3_5_text"]
# It is longer than a short pass, whose result does not come from pieces.
TOKENS = 300


@functools.cache
def model_of(name, device="cpu"):
    return families.make(name, **HYBRIDS.get(name, {})).to(device)


def prompt_of(model, shared=TOKENS, tokens=TOKENS):
    """A prompt that has exactly `shared` leading tokens in common with `prompt_of(model)`."""
    ids = families.prompt("llama", model, tokens)[0]
    ids[:, shared:] = 3 + (ids[:, shared:] + 7) % 200
    return ids


def three_lines(store, model, ids, options=None, **keywords):
    cache, _ = wt.load_prefix(store, model, ids, policy="fetch", **keywords)
    out = generate(model, ids, {}, cache, **options or {}).ids[:1]
    return wt.save_prefix(store, model, out, cache)


def reused_rightly(store, model, ids, **keywords):
    """Returns how many tokens are fetched, once it has checked the logits that follow from them."""
    cache, reused = wt.load_prefix(store, model, ids, policy="fetch", **keywords)
    # On a GPU, convolutions round to TF32.
    tolerance = 1e-4 if model.device.type == "cpu" else 5e-3
    assert error_of(generate(model, ids, {}, cache), generate(model, ids, {})) < tolerance
    return reused
