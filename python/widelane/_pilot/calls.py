"""Intercepts the calls of torch.distributed that widelane.distributed could make instead."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from .. import distributed as ours
from .patches import around


@dataclass
class Call:
    kind: str
    #: Names the call's site. It is the same on every rank that takes part.
    place: str
    tensor: torch.Tensor
    #: What the call fills, if anything.
    result: Any
    plain: Callable[[], object]
    #: Makes the call through widelane.distributed, with the given codec.
    coded: Callable[[str], None]


def intercept(handle: Callable[[Call], None]) -> None:
    for name in ("send", "recv", "all_reduce", "all_gather"):
        signature = inspect.signature(getattr(dist, name))
        around(dist, name, functools.partial(_intercepted, handle, name, signature))


def _intercepted(
    handle: Callable[[Call], None],
    name: str,
    signature: inspect.Signature,
    original: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    given = signature.bind(*args, **kwargs).arguments
    tensor, peer = given["tensor"], given.get("dst", given.get("src"))
    is_pair = name in ("send", "recv")
    if (
        given.get("async_op")
        or given.get("tag")
        or given.get("op", dist.ReduceOp.SUM) != dist.ReduceOp.SUM
        or (is_pair and peer is None)
    ):
        return original(*args, **kwargs)
    ends = [dist.get_rank(), peer][:: 1 if name == "send" else -1]
    leading = {"all_reduce": [tensor], "all_gather": [given.get("tensor_list"), tensor]}
    handle(
        Call(
            kind="send" if is_pair else name,
            place=f"rank {ends[0]} to {ends[1]}" if is_pair else "all ranks",
            tensor=tensor,
            result=None if name == "send" else given.get("tensor_list", tensor),
            plain=functools.partial(original, *args, **kwargs),
            coded=functools.partial(
                getattr(ours, name), *leading.get(name, [tensor, peer]), group=given.get("group")
            ),
        )
    )
    return peer if name == "recv" else None


def is_unhooked_ddp(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.parallel.DistributedDataParallel) and not module._comm_hooks
