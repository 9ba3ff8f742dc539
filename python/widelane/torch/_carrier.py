"""Carries a model's tensors over the link, and decides which of them a lossy codec may change."""

import collections
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from .. import _torch
from .._arguments import CPU, parse_codec, parse_device
from .._native import Codec, Error
from ._nested import map_leaves

_AUTO = parse_codec("auto", -1)
# Arguments that say where and when, and are not computed by the layers.
_GUIDES = re.compile(r"mask|ids|pos|rot|rope|freq|cos|sin|bias|time|temb|ind|label|target|weight")
_LEAST_LOSSY_ROWS, _SAMPLE_VALUES, _LEAST_DISTINCT, _MOST_VERDICTS = 16, 4093, 64, 4096
_MASKED, _LARGEST_WAVE = -1e4, 1.5


@dataclass
class Traffic:
    """What has crossed at one place. Bytes are the tensors' own."""

    tensors: int = 0
    bytes: int = 0
    #: The part of `bytes` that a lossy codec changed.
    lossy_bytes: int = 0
    gradient_bytes: int = 0


class Carrier:
    def __init__(self, model: torch.nn.Module, codec: Codec) -> None:
        self._codec = codec
        self._buffers = {id(buffer) for buffer in model.buffers()}
        self._verdicts: dict[tuple[Any, ...], bool] = {}
        #: Guides that have crossed in this call of the model, as every layer is given them again.
        self.crossed: dict[tuple[int, torch.device], tuple[torch.Tensor, torch.Tensor]] = {}
        self.traffic: dict[str, Traffic] = collections.defaultdict(Traffic)

    def carry_all(
        self, place: str, name: str, value: Any, device: torch.device | None, exact: bool = False
    ) -> Any:
        """Without a `device`, each tensor goes through the host and back to where it is."""

        def carry(path: str, leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor) or leaf.device == device:
                return leaf
            if not _GUIDES.search(path):
                return self.carry(place, path, leaf, device or leaf.device, exact)
            if device is None:
                return self.carry(place, path, leaf, leaf.device, exact=True)
            if (id(leaf), device) not in self.crossed:
                self.crossed[id(leaf), device] = leaf, self.carry(place, path, leaf, device, True)
            return self.crossed[id(leaf), device][1]

        return map_leaves(carry, value, name)

    def carry(
        self, place: str, role: str | int, tensor: torch.Tensor, device: torch.device, exact: bool
    ) -> torch.Tensor:
        """`role` is the tensor's name, or else its number among those that cross at `place`."""
        if not _is_plain(tensor) or device.type not in ("cpu", "cuda"):
            return tensor.to(device)
        source, target = _torch.device_of(tensor), parse_device(device)
        codec = self._codec
        # Between the host and a GPU the CPU would code, which takes longer than a plain copy.
        if (source == CPU) != (target == CPU) or (
            codec.is_lossy and (exact or not self._is_activation(place, role, tensor))
        ):
            codec = _AUTO
        traffic = self.traffic[place]
        traffic.tensors += 1
        traffic.bytes += tensor.nbytes
        traffic.lossy_bytes += tensor.nbytes * codec.is_lossy
        if tensor.requires_grad and torch.is_grad_enabled():
            return _cross(tensor, source, target, codec, traffic)
        return _send(tensor, source, target, codec)

    def _is_activation(self, place: str, role: str | int, tensor: torch.Tensor) -> bool:
        whole = tensor if tensor._base is None else tensor._base
        if (
            tensor.dtype not in _torch.LOSSY_DTYPES
            or tensor.dim() < 2
            or tensor.numel() < max(_LEAST_LOSSY_ROWS * tensor.shape[-1], 1)
            or isinstance(tensor, torch.nn.Parameter)
            or (whole is not tensor and isinstance(whole, torch.nn.Parameter))
            or not self._buffers.isdisjoint((id(tensor), id(whole)))
        ):
            return False
        # Looking at values makes the host wait, so it is done once for each kind of tensor.
        kind = (place, role, tensor.dtype, tensor.dim(), tensor.shape[-1])
        if kind not in self._verdicts:
            if len(self._verdicts) >= _MOST_VERDICTS:
                self._verdicts.clear()
            is_named = any(map(str.isalpha, str(role)))
            self._verdicts[kind] = _looks_computed(tensor, is_named)
        return self._verdicts[kind]


def _looks_computed(tensor: torch.Tensor, is_named: bool) -> bool:
    """Unlike a mask, whole numbers, or a table of sines that no name gives away."""
    values = tensor.detach().reshape(-1)
    places = torch.linspace(0, len(values) - 1, _SAMPLE_VALUES, dtype=torch.float64, device="cpu")
    sample = values[places.long().to(values.device)].cpu().float()
    return bool(
        len(sample.unique()) >= _LEAST_DISTINCT
        and not torch.equal(sample, sample.round())
        and (sample <= _MASKED).float().mean() < 0.002
        and (is_named or sample.abs().max() > _LARGEST_WAVE)
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    try:
        _torch.device_of(tensor)
    except Error:
        return False
    return True


def _send(tensor: torch.Tensor, source: int, target: int, codec: Codec) -> torch.Tensor:
    # A step of decoding sends several of these, and torch's own copy starts soonest.
    if (
        tensor.nbytes < _torch.LEAST_CODED_BYTES
        and not codec.is_lossy
        and CPU not in (source, target)
    ):
        passing = tensor.to("cpu", non_blocking=True) if source == target else tensor
        return passing.to(target, non_blocking=True)
    return _torch.carry(tensor, source, target, codec, non_blocking=CPU not in (source, target))


class _Crossing(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: torch.Tensor, source: int, target: int, codec: Codec, traffic: Traffic
    ) -> torch.Tensor:
        ctx.back, ctx.traffic = (target, source, _AUTO if codec.is_lossy else codec), traffic
        return _send(tensor, source, target, codec)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        gradient = gradient.to_dense()
        ctx.traffic.gradient_bytes += gradient.nbytes
        if gradient.requires_grad:
            return _cross(gradient, *ctx.back, ctx.traffic), None, None, None, None
        return _send(gradient, *ctx.back), None, None, None, None


_cross: Callable[..., torch.Tensor] = _Crossing.apply
