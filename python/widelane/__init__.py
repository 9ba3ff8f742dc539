"""Tensor compression that is faster than the link it crosses.

Importing this package loads no framework and makes no CUDA call, so the process can still fork.
"""

from ._batch import check, decode_into, encode_into, max_frame_bytes, workspace_bytes
from ._frame import Frame
from ._link import decode, encode, move, synchronize
from ._native import Error, FormatError, __version__
from ._resources import PinnedMemory, gpu_count, pinned_memory, set_cpu_threads, set_pinned_limit

__all__ = [
    "Error",
    "FormatError",
    "Frame",
    "PinnedMemory",
    "__version__",
    "check",
    "decode",
    "decode_into",
    "encode",
    "encode_into",
    "gpu_count",
    "max_frame_bytes",
    "move",
    "pinned_memory",
    "set_cpu_threads",
    "set_pinned_limit",
    "synchronize",
    "workspace_bytes",
]
