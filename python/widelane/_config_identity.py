"""The settings of a transformers config that identify a model, in dumps, stores and vLLM alike."""

import copy
import json
import logging
import warnings
from typing import Any

# Config fields that do not affect the KV. Every other field is part of the identity, whether
# Widelane knows it or not.
_HARMLESS = {
    # Where the model came from, and its dtype, which store keys record separately.
    "_name_or_path", "architectures", "auto_map", "transformers_version", "dtype", "torch_dtype",
    # What a call returns, and how generation starts, pads and stops.
    "use_cache", "return_dict", "output_attentions", "output_hidden_states",
    "output_router_logits", "bos_token_id", "eos_token_id", "pad_token_id",
    # Labels, and how the weights were initialised before training.
    "id2label", "label2id", "problem_type", "initializer_range",
}  # fmt: skip
_MOST_REMEMBERED = 64

_remembered: dict[tuple[type, str], dict[str, Any]] = {}


def settings_of(config: Any) -> dict[str, Any]:
    """Returns the config's fields as JSON values, with those of the configs nested in it.

    A field is left out if the config's class computes the same value when the field is not given.
    The identity therefore survives a later transformers that adds fields with defaults, or derives
    them from others.
    """
    key = type(config), _text_of(config.to_dict())
    if (settings := _remembered.get(key)) is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        settings = _remembered[key] = _chosen_fields(config)
    return copy.deepcopy(settings)


def _chosen_fields(config: Any) -> dict[str, Any]:
    from transformers import PreTrainedConfig
    from transformers import logging as library_log

    nested = {n: v for n, v in vars(config).items() if isinstance(v, PreTrainedConfig)}
    fields = config.to_dict()
    names = sorted(fields.keys() - _HARMLESS - nested.keys() - {"model_type"})
    wanted = _text_of([fields[name] for name in names])

    def is_enough(given: dict[str, Any]) -> bool:
        try:
            rebuilt = type(config)(**copy.deepcopy(given)).to_dict()
            return _text_of([rebuilt[name] for name in names]) == wanted
        except Exception:  # A config's class may refuse a missing field in any way.
            return False

    verbosity = library_log.get_verbosity()
    library_log.set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            given = {name: value for name, value in fields.items() if name != "model_type"}
            for name in names:
                fewer = {other: value for other, value in given.items() if other != name}
                if is_enough(fewer):
                    given = fewer
    finally:
        library_log.set_verbosity(verbosity)
    chosen = {name: given[name] for name in names if name in given}
    chosen |= {name: settings_of(inner) for name, inner in nested.items()}
    return dict(json.loads(_text_of(chosen | {"model_type": config.model_type})))


def _text_of(value: Any) -> str:
    return json.dumps(_plain(value), sort_keys=True)


def _plain(value: Any) -> Any:
    """Normalises a value for JSON: 10000.0 becomes 10000, a tuple a list, and a key a string."""
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(inner) for inner in value]
    if isinstance(value, (set, frozenset)):
        return sorted(map(_text_of, value))
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if value is None or isinstance(value, (str, int, float)):
        return value
    if hasattr(value, "tolist"):
        return _plain(value.tolist())
    return str(value)
