"""Widelane inside any PyTorch program."""

from ._activations import offload_activations
from ._attach import Attachment, attach
from ._carrier import Traffic
from ._weights.attach import OffloadedWeights, WeightStatistics, offload_weights

__all__ = [
    "Attachment",
    "OffloadedWeights",
    "Traffic",
    "WeightStatistics",
    "attach",
    "offload_activations",
    "offload_weights",
]
