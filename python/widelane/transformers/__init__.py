"""Widelane for the models of Hugging Face's transformers."""

from . import _generate  # noqa: F401
from ._attention import OffloadedAttention, offload_attention
from ._calibrate import calibrate
from ._dump import dump_cache
from ._evaluate import Damage, evaluate
from ._load import load_cache
from ._load_prefix import load_prefix
from ._offloaded import OffloadedCache
from ._save_prefix import SavedPrefix, save_prefix

__all__ = [
    "Damage",
    "OffloadedAttention",
    "OffloadedCache",
    "SavedPrefix",
    "calibrate",
    "dump_cache",
    "evaluate",
    "load_cache",
    "load_prefix",
    "offload_attention",
    "save_prefix",
]
