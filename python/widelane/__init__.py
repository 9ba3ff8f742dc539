"""Tensor compression that is faster than the link it crosses.

Importing this package loads no framework and makes no CUDA call, so the process can still fork.
"""

import importlib
from typing import TYPE_CHECKING

from . import plan
from ._batch import check, decode_into, encode_into, max_frame_bytes, workspace_bytes
from ._frame import Frame
from ._link import decode, encode, move, synchronize
from ._load import load
from ._memory import pinned_memory, reserve_pinned, set_pinned_limit, set_staging_limit
from ._native import Error, FormatError, OutOfMemoryError, __version__
from ._pages import PagedFrames, Pages
from ._profile import Profile
from ._store import Store
from ._transfer import Transfer, decode_async, encode_async, move_async
from ._video import VideoDecoder, VideoEncoder

__all__ = [
    "Error",
    "FormatError",
    "Frame",
    "OutOfMemoryError",
    "PagedFrames",
    "Pages",
    "Profile",
    "Store",
    "Transfer",
    "VideoDecoder",
    "VideoEncoder",
    "__version__",
    "check",
    "decode",
    "decode_async",
    "decode_into",
    "encode",
    "encode_async",
    "encode_into",
    "load",
    "max_frame_bytes",
    "move",
    "move_async",
    "pinned_memory",
    "plan",
    "reserve_pinned",
    "set_pinned_limit",
    "set_staging_limit",
    "synchronize",
    "workspace_bytes",
]

# Hidden from type checkers, which would otherwise accept any attribute of this module.
if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """Imports a subpackage that needs a framework, such as widelane.torch, on first use."""
        if name in ("attention", "distributed", "engine", "torch", "transformers"):
            return importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
