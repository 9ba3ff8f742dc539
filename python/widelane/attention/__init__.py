"""Workers that own KV and answer queries. `widelane.transformers.offload_attention` uses them."""

from ._ranks import serve

__all__ = ["serve"]
