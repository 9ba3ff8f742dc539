"""Widelane for the models of Hugging Face's transformers."""

from ._calibrate import calibrate
from ._dump import dump_cache
from ._evaluate import Damage, evaluate
from ._load import load_cache

__all__ = ["Damage", "calibrate", "dump_cache", "evaluate", "load_cache"]
