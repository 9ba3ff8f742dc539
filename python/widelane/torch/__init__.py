"""Widelane inside any PyTorch program."""

from ._activations import offload_activations

__all__ = ["offload_activations"]
