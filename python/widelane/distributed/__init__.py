"""torch.distributed's transfers, compressed. Each call waits for its result."""

from ._collectives import all_gather, all_reduce, recv, send
from ._ddp import CompressionState, compression_hook

__all__ = ["CompressionState", "all_gather", "all_reduce", "compression_hook", "recv", "send"]
