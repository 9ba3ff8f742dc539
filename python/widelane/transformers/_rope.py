"""Finds how each layer rotates its keys (RoPE), by running the model at two positions.

Configs describe RoPE in many ways, and some layers skip it, so the keys are the reliable source.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ._model import Model, field_of, text_config

# The fraction of the keys' change under the shift that a rotation may leave unexplained. Rounding
# in a deep bfloat16 model leaves a few percent, and a wrong guess leaves most of it.
_MOST_UNEXPLAINED = 0.25


@dataclass(frozen=True)
class Rotation:
    #: [2, head size / 2]: the pairs of channels that rotate together.
    pairs: torch.Tensor
    #: [head size / 2], in radians per position.
    frequencies: torch.Tensor

    def undo(self, keys: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """Removes the rotation from `keys`, [..., tokens, head size]. The result is float32."""
        first, second = self.pairs.to(keys.device)
        angles = positions.to(keys.device, torch.float32)[:, None] * self.frequencies.to(
            keys.device
        )
        cos, sin = angles.cos(), angles.sin()
        x, y = keys[..., first].float(), keys[..., second].float()
        plain = torch.empty_like(keys, dtype=torch.float32)
        plain[..., first], plain[..., second] = x * cos + y * sin, y * cos - x * sin
        return plain


def find_rotation(
    model: Model, keys: torch.Tensor, shifted: torch.Tensor, shift: int
) -> Rotation | None:
    """Finds the rotation that turns `keys` into `shifted`, or None if no candidate does.

    `shifted` holds the keys of the same tokens, `shift` positions later.
    """
    none, *others = _candidates(model, keys.shape[-1])
    positions = torch.full((keys.shape[-2],), shift)

    def unexplained(rotation: Rotation) -> float:
        return float((rotation.undo(shifted, positions) - keys).norm())

    if not others:
        return None if _declares_rope(model) else none
    best = min([none, *others], key=unexplained)
    allowed = 0.1 * float(keys.norm()) if best is none else _MOST_UNEXPLAINED * unexplained(none)
    return best if unexplained(best) <= allowed else None


def steady_positions(model: Model) -> int:
    """The length up to which the RoPE frequencies do not depend on the sequence's length."""
    config = text_config(model)
    parameters = field_of(config, "rope_parameters") or {}
    limits = [1 << 24]
    for own in (parameters, *(p for p in parameters.values() if isinstance(p, dict))):
        if own.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings)
        elif own.get("rope_type") == "longrope":
            limits.append(own["original_max_position_embeddings"])
    return min(limits)


def _declares_rope(model: Model) -> bool:
    config = text_config(model)
    declared = getattr(config, "rope_parameters", None) and not getattr(config, "alibi", False)
    return bool(declared or getattr(config, "rotary_dim", None))


def _candidates(model: Model, size: int) -> Iterator[Rotation]:
    yield Rotation(torch.arange(size).view(2, -1), torch.zeros(size // 2))
    for frequencies in _frequencies(model):
        turned = 2 * len(frequencies)
        if not 0 < turned <= size:
            continue
        channels = torch.arange(turned)
        rest = torch.arange(turned, size).view(2, -1)
        padded = torch.nn.functional.pad(frequencies, (0, rest.shape[1]))
        for pairs in (channels.view(2, -1), channels.view(-1, 2).T):
            yield Rotation(torch.cat([pairs, rest], 1), padded)
            yield Rotation(torch.cat([pairs, rest], 1), -padded)


def _frequencies(model: Model) -> list[torch.Tensor]:
    found = {
        tuple(buffer.float().flatten().tolist())
        for name, buffer in model.named_buffers()
        if name.endswith("inv_freq")
    }
    # GPT-J and CodeGen keep a table of sines instead.
    if size := getattr(text_config(model), "rotary_dim", None):
        found.add(tuple((1 / 10000 ** (torch.arange(0, size, 2) / size)).tolist()))
    return [torch.tensor(values) for values in sorted(found)]
