"""A model's fingerprint: a hash of its weights' values, and of the settings that shape its KV."""

import hashlib
import json
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import torch

from .._native import Error
from ._model import Model, text_config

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
_PIECE_VALUES = 1 << 23
_SAMPLE_VALUES = 128


@dataclass
class _Known:
    """Writes through `.data`, as when an adapter is merged, leave no trace but in the values."""

    state: list[tuple[int, int]]
    sample: list[torch.Tensor]
    digests: dict[torch.dtype | None, bytes] = field(default_factory=dict)


_known: "weakref.WeakKeyDictionary[torch.nn.Module, _Known]" = weakref.WeakKeyDictionary()


def fingerprint(model: Model, rounded_to: torch.dtype | None = None) -> str:
    """Equal values match in any dtype. `rounded_to` gives that of the model loaded in one."""
    weights = _weights_of(model)
    state = [(w.data_ptr(), 0 if w.is_inference() else w._version) for w in weights]
    sample = _sample_of(weights)
    known = _known.get(model)
    if not known or known.state != state or not all(map(torch.equal, known.sample, sample)):
        known = _known[model] = _Known(state, sample)
    if rounded_to not in known.digests:
        known.digests[rounded_to] = _digest(weights, rounded_to)
    return hashlib.sha256(known.digests[rounded_to] + _settings_of(model)).hexdigest()


def _settings_of(model: Model) -> bytes:
    config = text_config(model)
    settings = {name: getattr(config, name, None) for name in _SETTINGS}
    quantisation = getattr(model.config, "quantization_config", None)
    settings["quantization"] = getattr(quantisation, "to_dict", lambda: quantisation)()
    given = {name: value for name, value in settings.items() if value is not None}
    return json.dumps(given, sort_keys=True, default=str).encode()


def _weights_of(model: Model) -> list[torch.Tensor]:
    weights: dict[int, torch.Tensor] = {}
    for module in model.modules():
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is None or name in module._non_persistent_buffers_set:
                continue
            if tensor.is_meta:
                raise Error(
                    "the model's fingerprint needs its weights, and "
                    f"{type(module).__name__}.{name} is offloaded or on the meta device"
                )
            weights[id(tensor)] = tensor
    return list(weights.values())


def _sample_of(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    pieces: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    with torch.no_grad():
        for weight in weights:
            if weight.dim() > 1 and weight.is_contiguous() and (count := weight.numel()):
                stride = count // _SAMPLE_VALUES + 1
                piece = weight.as_strided((count // stride,), (stride,))
                pieces.setdefault((weight.device, weight.dtype), []).append(piece)
        return [torch.cat(same).view(torch.uint8) for same in pieces.values()]


def _digest(weights: list[torch.Tensor], rounded_to: torch.dtype | None) -> bytes:
    def of_weight(weight: torch.Tensor) -> bytes:
        digest = hashlib.sha256(repr(tuple(weight.shape)).encode())
        for piece in weight.detach().reshape(-1).split(_PIECE_VALUES):
            canonical = _narrowest(piece, rounded_to).cpu().contiguous()
            digest.update(str(canonical.dtype).encode())
            digest.update(canonical.view(torch.uint8).numpy().data)
        return digest.digest()

    with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
        return hashlib.sha256(b"".join(pool.map(of_weight, weights))).digest()


def _narrowest(values: torch.Tensor, rounded_to: torch.dtype | None) -> torch.Tensor:
    if not values.is_floating_point() or values.itemsize == 1:
        return values
    values = values.to(rounded_to or values.dtype)
    for dtype in (torch.bfloat16, torch.float32):
        narrow = values.to(dtype)
        if narrow is values or torch.equal(narrow.to(values.dtype), values):
            return narrow
    return values
