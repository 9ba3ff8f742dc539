"""Tensor compression that is faster than the link it crosses.

Importing this package loads no framework and makes no CUDA call, so the process can still fork.
"""

from . import plan
from ._batch import check, decode_into, encode_into, max_frame_bytes, workspace_bytes
from ._frame import Frame
from ._link import decode, encode, move, synchronize
from ._native import Error, FormatError, __version__
from ._profile import Profile
from ._store import Store
from ._video import VideoDecoder, VideoEncoder

__all__ = [
    "Error",
    "FormatError",
    "Frame",
    "Profile",
    "Store",
    "VideoDecoder",
    "VideoEncoder",
    "__version__",
    "check",
    "decode",
    "decode_into",
    "encode",
    "encode_into",
    "max_frame_bytes",
    "move",
    "plan",
    "synchronize",
    "workspace_bytes",
]
