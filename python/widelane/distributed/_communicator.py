"""The C++ communicator, for torch tensors. include/widelane/collectives.hpp has its contract."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from .. import _native, _torch
from .._arguments import CPU, parse_codec
from .._native import Codec, CollectivePath, Reduction


@dataclass(frozen=True)
class Route:
    """How one call travels. All ranks of the call give the same."""

    codec: Codec = parse_codec("lossless", -1)  # noqa: RUF009 (a Codec is immutable)
    path: CollectivePath = CollectivePath.BY_SIZE
    #: Whether the host waits for the other ranks and for the result. On the CPU it always does.
    blocking: bool = False


class Communicator:
    """One rank's end. Tensors are contiguous, and a call on a GPU goes on the current stream.

    The caller keeps the tensors alive until that stream has passed the call.
    """

    def __init__(
        self,
        address: str,
        rank: int,
        ranks: int,
        timeout: float,
        device: torch.device | None = None,
        piece_bytes: int = 0,
    ) -> None:
        gpu = device.index if device is not None and device.type == "cuda" else CPU
        self.rank, self.ranks = rank, ranks
        self._native = _native.Communicator(address, rank, ranks, timeout, gpu, piece_bytes)

    def all_reduce(
        self,
        tensor: torch.Tensor,
        out: torch.Tensor,
        route: Route,
        reduction: Reduction = Reduction.SUM,
        *,
        produce: Callable[[int], None] | None = None,
        lost: torch.Tensor | None = None,
    ) -> None:
        """`produce(rows)` computes the tensor's first `rows` rows, as far as it has not yet.

        `lost` receives what this rank's lossy coding lost.
        """
        source = _view(tensor)
        self._native.all_reduce(
            source,
            source if out is tensor else _view(out),
            reduction,
            _options(route, source),
            produce,
            None if lost is None else _view(lost),
        )

    def reduce_scatter(
        self,
        tensors: Sequence[torch.Tensor],
        out: torch.Tensor,
        route: Route,
        reduction: Reduction = Reduction.SUM,
    ) -> None:
        target = _view(out)
        self._native.reduce_scatter(_views(tensors), target, reduction, _options(route, target))

    def all_gather(self, tensor: torch.Tensor, outs: Sequence[torch.Tensor], route: Route) -> None:
        source = _view(tensor)
        self._native.all_gather(source, _views(outs), _options(route, source))

    def all_to_all(
        self, tensors: Sequence[torch.Tensor], outs: Sequence[torch.Tensor], route: Route
    ) -> None:
        sources = _views(tensors)
        self._native.all_to_all(sources, _views(outs), _options(route, sources[0]))

    def broadcast(self, tensor: torch.Tensor, root: int, route: Route) -> None:
        view = _view(tensor)
        self._native.broadcast(view, root, _options(route, view))

    def send(self, tensor: torch.Tensor, to: int, route: Route) -> None:
        view = _view(tensor)
        self._native.send(view, to, _options(route, view))

    def receive(self, tensor: torch.Tensor, source: int, route: Route) -> None:
        view = _view(tensor)
        self._native.receive(view, source, _options(route, view))

    def check(self) -> None:
        """Raises the cause if the communicator has failed. It does not wait for the GPU."""
        self._native.check()

    def abort(self, reason: str) -> None:
        self._native.abort(reason)

    def counts(self) -> dict[str, int]:
        """`direct_calls`, `raw_calls`, `lossless_calls`, `lossy_calls` and `tensor_bytes`."""
        return self._native.counts()


_view = _torch.view_in_place


def _views(tensors: Sequence[torch.Tensor]) -> list[_native.View]:
    return [_view(tensor) for tensor in tensors]


def _options(route: Route, view: _native.View) -> _native.CollectiveOptions:
    stream = _torch.current_stream(view.device)
    return _native.CollectiveOptions(route.codec, stream, route.path, route.blocking)
