"""The kinds of traffic that pilot knows, and what compressing each of them takes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Kind:
    title: str
    #: The line of code to paste, with {} for the codec. It is empty if Widelane has no remedy.
    line: str = ""
    #: How many times each observed byte would be encoded, decoded and sent.
    encodes: float = 1
    decodes: float = 1
    crossings: float = 1
    #: A collective's time includes waiting for other ranks, so the fastest rank's time is used.
    is_collective: bool = False


CACHES = {"cache", "offloaded_cache"}


def spec_for(kind: str, codec: str) -> str:
    """The codec to pass for this kind of traffic. Attention workers store exact KV as `raw`."""
    return "raw" if (kind, codec) == ("attention", "lossless") else codec


def _collective(name: str, arguments: str, decodes: float) -> Kind:
    line = f'widelane.distributed.{name}({arguments}, codec="{{}}")'
    return Kind(f"torch.distributed.{name}", line, decodes=decodes, is_collective=True)


_CACHE = 'past_key_values=widelane.transformers.OffloadedCache(model, codec="{}")'
KINDS = {
    "split": Kind("Between devices", 'widelane.torch.attach(model, codec="{}")'),
    "copy": Kind("Plain copies"),
    "cache": Kind("KV cache", _CACHE, encodes=0),
    # An offloaded cache and saved activations are observed twice, on the way out and on the way
    # back, hence the halves.
    "offloaded_cache": Kind("Offloaded KV cache", _CACHE, encodes=0, decodes=0.5, crossings=0.5),
    # The alternative remedy for both kinds of cache.
    "attention": Kind(
        "Attention in host memory", 'widelane.transformers.offload_attention(model, codec="{}")'
    ),
    "activations": Kind(
        "Saved activations", 'with widelane.torch.offload_activations("{}"):', 0.5, 0.5
    ),
    "ddp": Kind(
        "DDP's gradients",
        'model.register_comm_hook(widelane.distributed.CompressionState("{}"), '
        "widelane.distributed.compression_hook)",
        decodes=1.5,
        is_collective=True,
    ),
    "send": Kind(
        "torch.distributed.send",
        'widelane.distributed.send(tensor, dst, codec="{}")  # and recv likewise',
        is_collective=True,
    ),
    "all_reduce": _collective("all_reduce", "tensor", 1.5),
    "all_gather": _collective("all_gather", "tensors, tensor", 2),
}
