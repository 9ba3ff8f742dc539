"""A communication hook for DistributedDataParallel."""

import warnings
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket, _resolve_process_group

from .._arguments import parse_codec
from .._errors import raises_error
from .._native import Error
from ._collectives import sum_among
from ._peers import Peers

#: A parameter's shape and a sample of its values. A checkpoint's weights bring them back, whereas
#: DDP tells a hook no names and changes the order of its buckets.
Fingerprint: TypeAlias = tuple[tuple[int, ...], tuple[float, ...]]
_SAMPLED_VALUES = 32


class CompressionState:
    """For `model.register_comm_hook(CompressionState("fixed:4"), compression_hook)`.

    With `error_feedback`, what a lossy codec lost is added to the next step's gradients. That keeps
    one more copy of them on each rank. Each rank saves its own state, together with the weights.
    """

    @raises_error
    def __init__(
        self, codec: str = "lossless", group: Any = None, *, error_feedback: bool = False
    ) -> None:
        self._feeds_back = error_feedback and parse_codec(codec, -1).is_lossy
        self._codec, self._group = parse_codec(codec, -1).spec, group
        # Each parameter's coding error. It is not kept by bucket, because DDP rebuilds its buckets.
        self._lost: dict[torch.Tensor, torch.Tensor] = {}
        # What a checkpoint has brought and no step has claimed yet: the errors, the rank that they
        # belong to, and the group's name and ranks.
        self._saved: list[tuple[Fingerprint, torch.Tensor]] = []
        self._saved_rank: int | None = None
        self._saved_group: tuple[str, list[int]] | None = None

    def __getstate__(self) -> dict[str, Any]:
        group = self._saved_group
        if self._group is not None:
            group = self._group.group_name, dist.get_process_group_ranks(self._group)
        is_live = self._lost and dist.is_initialized()
        return {
            "_codec": self._codec,
            "_feeds_back": self._feeds_back,
            "_saved": self._saved + _by_fingerprint(self._lost),
            "_saved_rank": dist.get_rank() if is_live else self._saved_rank,
            "_saved_group": group,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._codec, self._feeds_back = state["_codec"], state["_feeds_back"]
        self._group, self._lost = None, {}
        # The first release's checkpoints hold copies of the parameters as keys.
        self._saved = state.get("_saved") or _by_fingerprint(state.get("_lost", {}))
        self._saved_rank, self._saved_group = state.get("_saved_rank"), state.get("_saved_group")

    def _peers(self) -> Peers:
        if self._saved_group is not None:
            self._group, self._saved_group = _find_group(*self._saved_group), None
        return Peers.of(self._group, purpose="gradients")

    def _claim_saved(self, bucket: GradBucket) -> None:
        if self._saved_rank in (None, dist.get_rank()):
            for parameter in bucket.parameters():
                own = _fingerprint(parameter)
                index = next((i for i, (key, _) in enumerate(self._saved) if key == own), None)
                if index is not None:
                    self._lost[parameter] = self._saved.pop(index)[1].to(bucket.buffer())
        if self._saved and bucket.is_last():
            warnings.warn(
                f"the error feedback of {len(self._saved)} parameters starts afresh on rank "
                f"{dist.get_rank()}: it was saved by another rank, or with other weights",
                stacklevel=1,
            )
            self._saved = []

    def _average(self, peers: Peers, buffer: torch.Tensor, parameters: list[torch.Tensor]) -> None:
        buffer.div_(len(peers.members))
        if not self._feeds_back:
            sum_among(peers, buffer, self._codec, None)
            return
        sizes = [parameter.numel() for parameter in parameters]
        # These stay alive until the sum has ended, as a checkpoint's belong to another stream.
        earlier = [self._lost.pop(parameter, None) for parameter in parameters]
        for error, part in zip(earlier, buffer.split(sizes), strict=True):
            if error is not None:
                part.add_(error)
        lost = torch.zeros_like(buffer)
        sum_among(peers, buffer, self._codec, lost)
        # After an overflow, drop the error, so that infinities do not carry into later steps.
        lost.masked_fill_(~buffer.isfinite().all(), 0)
        self._lost.update(zip(parameters, lost.split(sizes), strict=True))


torch.serialization.add_safe_globals([CompressionState])


def compression_hook(
    state: CompressionState, bucket: GradBucket
) -> torch.futures.Future[torch.Tensor]:
    """Averages a bucket's gradients on another thread, while the backward pass goes on."""
    peers, buffer, parameters = state._peers(), bucket.buffer(), bucket.parameters()
    if state._saved:
        state._claim_saved(bucket)
    work = peers.worker.submit(
        lambda: state._average(peers, buffer, parameters), buffer.device, buffer
    )
    return work.get_future()


def _fingerprint(parameter: torch.Tensor) -> Fingerprint:
    values = parameter.detach().flatten()
    sample = values[:: max(len(values) // _SAMPLED_VALUES, 1)]
    return tuple(parameter.shape), tuple(sample.real.tolist())


def _by_fingerprint(
    lost: dict[torch.Tensor, torch.Tensor],
) -> list[tuple[Fingerprint, torch.Tensor]]:
    return [(_fingerprint(parameter), error) for parameter, error in lost.items()]


def _find_group(name: str, ranks: list[int]) -> Any:
    """Any group of those ranks will do, since the hook uses only its store and its timeout."""
    if ranks == list(range(dist.get_world_size())):
        return None
    try:
        group = _resolve_process_group(name)  # type: ignore[arg-type]
    except RuntimeError:
        group = None
    if group is None or dist.get_process_group_ranks(group) != ranks:
        raise Error(
            f"this CompressionState was saved with a group of the ranks {ranks}: make the "
            "program's groups in the same order as the run that saved it did"
        )
    return group
