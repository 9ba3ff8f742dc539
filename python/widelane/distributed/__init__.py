"""Compressed collectives. Importing this registers torch.distributed's back end "widelane"."""

from ._backend import GroupOptions, register
from ._collectives import all_gather, all_reduce, recv, send
from ._ddp import CompressionState, compression_hook
from ._row_parallel import overlap_sums

register()
del register

__all__ = [
    "CompressionState",
    "GroupOptions",
    "all_gather",
    "all_reduce",
    "compression_hook",
    "overlap_sums",
    "recv",
    "send",
]
