"""Measures the difference between two computations of a cache, and how much rounding explains."""

from collections.abc import Iterable
from typing import Any

import torch

from .._arguments import parse_codec
from ..torch._attach import lossy_codecs_of
from ._layers import KV, Layer
from ._model import Model, input_device, modules_of, parameters_of
from ._weights import lossy_wires_of

#: Keys and values, by their layer and name.
Kv = dict[tuple[int, str], torch.Tensor]

# The smallest tolerance, by the number of mantissa bits. Each is several times the rounding error
# in a model's last layers. A model that is measured to be noisier is allowed more.
_LEAST_TOLERANCE = {23: 1e-3, 10: 0.01, 7: 0.05}
#: The tolerance, as a multiple of the measured noise.
NOISE_MARGIN = 3
# The largest tolerance for a codec. Unrelated values differ by a relative error of about 1.4, and
# even the coarsest codec stays below this.
_COARSEST = 0.8


def least_tolerance(model: Model, dtypes: Iterable[torch.dtype] = ()) -> float:
    """The tolerance for the coarsest arithmetic that the model uses, or that `dtypes` imply."""
    device = input_device(model)
    used = {*dtypes, *(weight.dtype for weight in parameters_of(model))}
    if torch.is_autocast_enabled(device.type):
        used.add(torch.get_autocast_dtype(device.type))
    if device.type == "cuda" and _rounds_to_tf32(model):
        used.add(torch.float16)
    if is_quantised(model):
        used.add(torch.bfloat16)
    least = _LEAST_TOLERANCE[7]
    if used <= {torch.float32, torch.float64}:
        least = _LEAST_TOLERANCE[23]
    elif used <= {torch.float32, torch.float64, torch.float16}:
        least = _LEAST_TOLERANCE[10]
    return max(least, codec_tolerance(lossy_codecs_of(model) + lossy_wires_of(model)))


def is_quantised(model: Model) -> bool:
    """Whether the model is quantised by transformers, torch's quantised modules or torchao."""
    return (
        bool(getattr(model.config, "quantization_config", None))
        or any("_packed_params" in module._modules for module in modules_of(model))
        or any(type(weight).__module__.startswith("torchao") for weight in parameters_of(model))
    )


def _rounds_to_tf32(model: Model) -> bool:
    """Whether TF32 is in use: by default in convolutions, and in matrix products if enabled."""
    has_convolutions = any(isinstance(module, torch.nn.Conv1d) for module in modules_of(model))
    return has_convolutions or torch.backends.cuda.matmul.fp32_precision == "tf32"


def codec_tolerance(codecs: Iterable[str]) -> float:
    """The relative error to allow after these lossy codecs.

    For `fixed` it is about three times the usual error. Other codecs' errors depend on the data, so
    they get the largest tolerance.
    """
    widths = (parse_codec(codec, -1).bits for codec in codecs)
    errors = [5 / 2**bits if bits else _COARSEST for bits in widths]
    return min(sum(errors), _COARSEST)


def token_errors(
    expected: torch.Tensor, found: torch.Tensor, not_finite: float = 0
) -> torch.Tensor:
    """The relative error of each token in [batch, heads, tokens, channels], as [batch, tokens].

    A token that is not finite in `expected` has no error. A token that is finite there, but not in
    `found`, has the error `not_finite`.
    """
    found = found.to(expected.device)
    error, size = (
        torch.linalg.vector_norm(t, dim=(1, 3), dtype=torch.promote_types(t.dtype, torch.float32))
        for t in (found - expected, expected)
    )
    is_judged = size.isfinite()
    # Tokens near zero, such as padding, are measured against an eighth of the median token's norm.
    size = size.clamp_min(size.nan_to_num(0, 0).median(1, keepdim=True).values / 8).clamp_min(1e-20)
    errors: torch.Tensor = (error / size).nan_to_num(not_finite, not_finite).float() * is_judged
    return errors


def errors_of_each(expected: list[torch.Tensor], found: list[torch.Tensor]) -> torch.Tensor:
    """The `token_errors` of many pairs with equal token counts, on the host and in any order.

    Pairs of the same shape are stacked, because launching these kernels costs more than running
    them.
    """
    alike: dict[Any, list[int]] = {}
    for index, (ours, theirs) in enumerate(zip(expected, found, strict=True)):
        key = ours.shape, ours.dtype, ours.device, theirs.device
        alike.setdefault(key, []).append(index)
    stacks = (
        [torch.cat([side[index] for index in indices]) for side in (expected, found)]
        for indices in alike.values()
    )
    return torch.cat([token_errors(ours, theirs, not_finite=1).cpu() for ours, theirs in stacks])


def state_error(expected: torch.Tensor, found: torch.Tensor) -> torch.Tensor:
    """The relative error of a whole tensor."""
    return token_errors(expected.reshape(1, 1, 1, -1), found.reshape(1, 1, 1, -1))[0, 0]


def distance(expected: list[torch.Tensor], found: list[torch.Tensor]) -> float:
    """The error of the median token in the worst tensor.

    The median ignores the few tokens that rounding routes to another expert.
    """
    if [t.shape for t in expected] != [t.shape for t in found]:
        return float("inf")
    return float(errors_of_each(expected, found).median(1).values.max()) if expected else 0.0


def kv_between(layers: list[Layer], first: int, last: int) -> Kv:
    """The keys and values of those tokens, from each layer that holds them all."""
    found: Kv = {}
    for index, layer in enumerate(layers):
        gone = layer.seen - layer.held
        if layer.held and gone <= first and last <= layer.seen:
            found |= {(index, n): layer.tensors[n][:, :, first - gone : last - gone] for n in KV}
    return found
