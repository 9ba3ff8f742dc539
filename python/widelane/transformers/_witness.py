"""A witness: a small sketch of the KV that a model computes from a fixed prompt.

It is stored with a cache, and whoever loads the cache repeats the pass and compares. That detects
everything that affects the KV, even what no key covers: hooks, replaced methods, attributes of
modules, and buffers that are not saved.
"""

import base64
import functools
import hashlib
import json
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from ._behaviour import Behaviour, autocast_of, sample_ids, short_pass
from ._distance import distance, token_errors
from ._layers import KV, Layer
from ._model import Model, context_of, hooks_of, input_device, is_rotary, parameters_of, text_config
from ._rope import steady_positions
from ._rope_deltas import write_rope_deltas

#: The largest starting position of the pass. Large positions amplify small changes of RoPE's
#: frequencies.
FARTHEST = 4096
_TOKENS, _BUCKETS = 8, 8
# The sketch has a group each for keys, values, the last layer's values, and all other states.
_GROUPS = 4


@dataclass(frozen=True)
class Witness:
    #: The position of the prompt's first token.
    position: int
    #: A hash of the hardware and software. Under the same hash, the sketch is the same bit for bit.
    #: It is empty if the model is not deterministic.
    arithmetic: str
    is_hooked: bool
    tolerance: float
    #: [groups, tokens, buckets] of float32.
    sketch: bytes

    def agrees_with(self, other: "Witness") -> bool:
        mine, theirs = self._groups(), other._groups()
        tolerance = max(self.tolerance, other.tolerance)
        if not self.arithmetic or self.arithmetic != other.arithmetic:
            return distance(mine, theirs) <= 1.5 * tolerance
        if not (self.is_hooked or other.is_hooked):
            return distance(mine, theirs) <= tolerance
        # A hook's effect may be smaller than the rounding differences between machines. On the same
        # machine it can still be detected, with a much tighter tolerance.
        worst = max(float(token_errors(a, b).max()) for a, b in zip(mine, theirs, strict=True))
        return worst <= tolerance / 50

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"sketch": base64.b64encode(self.sketch).decode()}

    @staticmethod
    def from_json(fields: Any) -> "Witness":
        """Parses a witness, or raises a LookupError, TypeError or ValueError."""
        sketch = base64.b64decode(fields["sketch"], validate=True)
        position, tolerance = int(fields["position"]), float(fields["tolerance"])
        if len(sketch) != 4 * _GROUPS * _TOKENS * _BUCKETS or not 0 <= position <= FARTHEST:
            raise ValueError("a witness of the wrong size or position")
        arithmetic, is_hooked = str(fields["arithmetic"]), bool(fields["is_hooked"])
        return Witness(position, arithmetic, is_hooked, tolerance, sketch)

    def _groups(self) -> list[torch.Tensor]:
        values = torch.frombuffer(bytearray(self.sketch), dtype=torch.float32)
        return [*values.view(_GROUPS, 1, 1, _TOKENS, _BUCKETS)]


def witness_of(model: Model, behaviour: Behaviour, position: int = FARTHEST) -> Witness:
    """Computes the model's witness. Call it inside `undisturbed`.

    The prompt starts at `position` in a model with RoPE, and at 0 in any other.
    """
    # Dynamic RoPE keeps a long prompt's frequencies until a pass ends before its limit, so stay
    # below that limit.
    room = min(context_of(model), steady_positions(model)) - _TOKENS - 1
    position = max(min(position, FARTHEST, room), 0)
    if behaviour.no_reuse or not is_rotary(model):
        position = 0
    inputs = {"position_ids": torch.arange(_TOKENS) + position} if position else {}
    write_rope_deltas(model, None)
    layers = short_pass(model, sample_ids(model, _TOKENS), **inputs)
    return Witness(
        position,
        _arithmetic_of(model) if behaviour.is_repeatable else "",
        bool(hooks_of(model)),
        behaviour.tolerance,
        _sketch_of(layers, input_device(model)).cpu().numpy().tobytes(),
    )


def _sketch_of(layers: list[Layer], device: torch.device) -> torch.Tensor:
    groups: list[list[torch.Tensor]] = [[torch.zeros(_TOKENS, 1)] for _ in range(_GROUPS)]
    for layer in layers:
        for name, tensor in layer.tensors.items():
            if name in KV and layer.held >= _TOKENS:
                groups[KV.index(name)].append(tensor[0, :, -_TOKENS:].transpose(0, 1).flatten(1))
            elif name.startswith(("conv_states", "recurrent_states")) or name in KV:
                values = tensor.flatten()
                groups[-1].append(values[: len(values) // _TOKENS * _TOKENS].view(_TOKENS, -1))
    # The last layer has a group to itself, so that a change late in the model is not averaged away.
    groups[2] = groups[1][-1:]
    return torch.stack([_folded(torch.cat([t.to(device) for t in g], 1).float()) for g in groups])


def _folded(rows: torch.Tensor) -> torch.Tensor:
    """A count sketch, which preserves distances. asinh stops huge channels from dominating."""
    rows = torch.nn.functional.pad(rows.asinh().nan_to_num(0, 0, 0), (0, -rows.shape[1] % _BUCKETS))
    return (rows * _signs(rows.shape[1]).to(rows.device)).view(_TOKENS, -1, _BUCKETS).sum(1)


@functools.lru_cache(maxsize=16)
def _signs(count: int) -> torch.Tensor:
    random = bytearray(hashlib.shake_128(b"widelane").digest(count))
    return (torch.frombuffer(random, dtype=torch.uint8) % 2).float() * 2 - 1


def _arithmetic_of(model: Model) -> str:
    devices = {weight.device for weight in parameters_of(model)} | {input_device(model)}
    config = text_config(model)
    facts = [
        torch.__version__,
        transformers.__version__,
        sorted(torch.cuda.get_device_name(d) if d.type == "cuda" else d.type for d in devices),
        dict(torch.cpu.get_capabilities()) if hasattr(torch.cpu, "get_capabilities") else None,
        torch.get_num_threads(),
        torch.backends.cuda.matmul.fp32_precision,
        config._attn_implementation,
        getattr(config, "_experts_implementation", None),
        str(model.dtype),
        autocast_of(model),
    ]
    return hashlib.sha256(json.dumps(facts, default=str).encode()).hexdigest()[:16]
