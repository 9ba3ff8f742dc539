"""The model fingerprints of format version 1, for reading its dumps, profiles and stored chunks.

They leave out much that affects the KV, so nothing new is written under them.
"""

import hashlib
import json
import re
from typing import Any

from ._model import Model, field_of, text_config
from ._weights import Weight

_SETTINGS = (
    "model_type",
    "num_attention_heads",
    "num_key_value_heads",
    "rope_parameters",
    "rotary_dim",
    "no_rope_layers",
    "sliding_window",
    "layer_types",
)
_ARITHMETIC = re.compile(r"_eps|scal(e|ing|ar)|softcap|multiplier|_act\b|activation|alibi|clip_")


def fingerprint_1(model: Model, weights: list[Weight]) -> str:
    digests = {w.registered: w.digest for w in weights if w.registered is not None}
    config = text_config(model)
    settings = {name: field_of(config, name) for name in _SETTINGS}
    quantisation = getattr(model.config, "quantization_config", None)
    settings["quantization"] = getattr(quantisation, "to_dict", lambda: quantisation)()
    given = {name: value for name, value in settings.items() if value is not None}
    return hashlib.sha256(
        hashlib.sha256(b"".join(digests.values())).digest()
        + json.dumps(given, sort_keys=True, default=str).encode()
    ).hexdigest()


def layout_1(model: Model, signature: list[Any], autocast: str) -> str:
    arithmetic = {
        name: value
        for name, value in sorted(vars(text_config(model)).items())
        if isinstance(value, (int, float, str)) and _ARITHMETIC.search(name)
    }
    return json.dumps(["transformers", signature, arithmetic, autocast])


def adapter_1(model: Model, name: str) -> str:
    states = set()
    for module in model.modules() if hasattr(model, "peft_config") else ():
        if "_active_adapter" in vars(module):
            switches = (module.active_adapters, module.disable_adapters)
            states.add(repr((switches, getattr(module, "scaling", None))))
    return json.dumps([name, sorted(states)])
