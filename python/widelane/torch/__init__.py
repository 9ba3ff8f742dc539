"""Widelane inside any PyTorch program."""

from ._activations import offload_activations
from ._attach import Attachment, attach
from ._carrier import Traffic

__all__ = ["Attachment", "Traffic", "attach", "offload_activations"]
