"""send, recv, all_gather and all_reduce with a codec for each call, on a group of any back end."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from .. import _torch
from .._arguments import parse_codec
from .._errors import raises_error, wrong_type
from .._native import Codec, CollectivePath, Error
from ._communicator import Route
from ._connect import Transport
from ._dense import readable, writing
from ._peers import Peers

_RAW, _LOSSLESS = parse_codec("raw", -1), parse_codec("lossless", -1)


@raises_error
def send(tensor: torch.Tensor, dst: int, codec: str = "lossless", group: Any = None) -> None:
    """Sends `tensor` to rank `dst`, which calls `recv` with the same codec, dtype and shape."""
    peers = Peers.of(group, dst)
    with _agreed(peers, f"a transfer to rank {dst}", tensor, codec) as (transport, route):
        transport.send(readable(tensor), 1 - peers.rank, route)


@raises_error
def recv(tensor: torch.Tensor, src: int, codec: str = "lossless", group: Any = None) -> None:
    """Fills `tensor` from rank `src`'s `send`."""
    peers = Peers.of(group, src)
    with (
        _agreed(peers, f"a transfer to rank {dist.get_rank()}", tensor, codec) as (
            transport,
            route,
        ),
        writing([tensor], tensor.device) as (out,),
    ):
        transport.receive(out, 1 - peers.rank, route)


@raises_error
def all_gather(
    tensors: Sequence[torch.Tensor],
    tensor: torch.Tensor,
    codec: str = "lossless",
    group: Any = None,
) -> None:
    """Fills `tensors` with each rank's `tensor`. A lossy codec changes this rank's entry too."""
    peers = Peers.of(group)
    if len(peers.members) == 1:
        _check(tensor, codec, tensors, 1)
        tensors[0].detach().copy_(tensor.detach())
        return
    with (
        _agreed(peers, "all_gather", tensor, codec, tensors) as (transport, route),
        writing(tensors, tensor.device) as outs,
    ):
        others = outs[: peers.rank] + outs[peers.rank + 1 :]
        transport.all_gather(readable(tensor, others), outs, route)


@raises_error
def all_reduce(tensor: torch.Tensor, codec: str = "lossless", group: Any = None) -> None:
    """Leaves the sum over all ranks in `tensor`, with the same bits on each."""
    sum_among(Peers.of(group), tensor, codec, None)


def sum_among(peers: Peers, tensor: torch.Tensor, codec: str, lost: torch.Tensor | None) -> None:
    """`lost`, which is contiguous, receives this rank's coding error, for error feedback."""
    if len(peers.members) == 1:
        _check(tensor, codec, None, 1)
        return
    with (
        _agreed(peers, "all_reduce", tensor, codec) as (transport, route),
        writing([tensor], tensor.device) as (dense,),
    ):
        transport.all_reduce(dense, dense, route, lost=lost)


@contextlib.contextmanager
def _agreed(
    peers: Peers,
    name: str,
    tensor: torch.Tensor,
    codec: str,
    outputs: Sequence[torch.Tensor] | None = None,
) -> Iterator[tuple[Transport, Route]]:
    """Enters only if all ranks that take part make the same call."""
    device = tensor.device if isinstance(tensor, torch.Tensor) else torch.device("cpu")
    with peers.lock:
        try:
            asked = _check(tensor, codec, outputs, len(peers.members))
        except Error as error:
            # The other ranks are waiting to compare their calls, and must raise too.
            peers.agree(f"an error: {error}", device)
            raise
        peers.agree(f"{name} of {tensor.dtype} {list(tensor.shape)} by {asked.spec}", device)
        chosen = _codec_for(tensor, asked)
        with peers.naming_ranks():
            yield peers.transport(device, chosen), Route(chosen, CollectivePath.PIECES, True)


def _check(
    tensor: torch.Tensor, codec: str, outputs: Sequence[torch.Tensor] | None, ranks: int
) -> Codec:
    if not isinstance(tensor, torch.Tensor):
        raise wrong_type("tensor", "a torch tensor", tensor)
    _torch.device_of(tensor)
    asked = parse_codec(codec, -1)
    if asked.is_calibrated:
        raise Error(f"{asked.spec} codes a model's KV cache, not a lone tensor")

    def fits(t: torch.Tensor) -> bool:
        return isinstance(t, torch.Tensor) and (t.dtype, t.shape) == (tensor.dtype, tensor.shape)

    if outputs is not None and (len(outputs) != ranks or not all(map(fits, outputs))):
        raise Error(f"all_gather fills {ranks} tensors of {tensor.dtype} {list(tensor.shape)}")
    return asked


def _codec_for(tensor: torch.Tensor, asked: Codec) -> Codec:
    if tensor.nbytes < _torch.LEAST_CODED_BYTES:
        return _RAW
    exact = asked.is_auto or (asked.is_lossy and tensor.dtype not in _torch.LOSSY_DTYPES)
    return _LOSSLESS if exact else asked
