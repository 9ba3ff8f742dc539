"""Checks that a model's attention ignores the tokens that its sliding layers drop.

transformers makes a layer slide whenever the config has a window, also if the model's mask has
none. Such a model sees all of a prompt that it reads whole, so a window is not enough to resume it.
"""

import logging
import weakref
from dataclasses import replace

import torch

from ._behaviour import Behaviour, sample_ids
from ._distance import state_error
from ._form import form_of
from ._layers import put_together
from ._model import Model, name_of, run
from ._rope_deltas import write_rope_deltas

_log = logging.getLogger("widelane")
_UNWINDOWED = {"sliding": "full", "hybrid_sliding": "hybrid"}
# It outweighs a whole window of zeros, and fits in float16.
_HUGE_VALUE = 1e4

_verdicts: "weakref.WeakKeyDictionary[Behaviour, dict[int, bool]]" = weakref.WeakKeyDictionary()


def masks_beyond(model: Model, behaviour: Behaviour, window: int) -> bool:
    """Whether the layers with this window ignore older tokens. Call it inside `undisturbed`."""
    known = _verdicts.setdefault(behaviour, {})
    if window not in known:
        cause = "it attends to tokens that its cache drops"
        try:
            outputs = [_output(model, behaviour, window, oldest) for oldest in (0, _HUGE_VALUE)]
            known[window] = float(state_error(*outputs)) <= behaviour.tolerance
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model may refuse an unusual call in any way.
            known[window], cause = False, f"its sliding mask cannot be checked: {error}"
        if not known[window]:
            _log.warning("%s saves no checkpoints, since %s", name_of(model), cause)
    return known[window]


def _output(model: Model, behaviour: Behaviour, window: int, oldest: float) -> torch.Tensor:
    """Runs a token on a cache of zeros, in which the value just outside the window is `oldest`."""
    layers = form_of(model, behaviour).empty(window, has_state=False)
    for index, layer in enumerate(layers):
        for tensor in layer.tensors.values():
            tensor.zero_()
        if layer.window == window and layer.held:
            layer.tensors["values"][:, :, 0] = oldest
        layers[index] = replace(layer, kind=_UNWINDOWED.get(layer.kind, layer.kind), window=None)
    write_rope_deltas(model, None)
    output = run(model, sample_ids(model, 1), put_together(layers, model, window), 1)
    # Some models rule tokens out with a huge logit, which would hide all the others.
    found: torch.Tensor = output.get("logits", output.get("last_hidden_state")).clamp(-100, 100)
    return found
