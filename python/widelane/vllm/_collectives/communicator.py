"""vLLM's communicator for CUDA, whose tensor-parallel calls take our path where that is faster."""

import functools
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.distributed.device_communicators.cuda_communicator import CudaCommunicator
from vllm.logger import init_logger

from ... import _torch
from ..._wire import Wire
from ...distributed._communicator import Communicator, Route
from ...distributed._connect import share_memory
from ...distributed._contest import agreed_setting, contest, settle_table
from ...distributed._meeting import Meeting
from ...distributed._table import NCCL, Table, route_for
from . import active, wire_named_in

_log = init_logger("vllm.widelane")


class WidelaneCommunicator(CudaCommunicator):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.ours: Communicator | None = None
        self.wire, self.table = Wire(), Table({})
        # The platform leaves the entry out unless the worker will check our sums.
        named = wire_named_in(get_current_vllm_config_or_none())
        if named and self.unique_name.startswith("tp:") and self.world_size > 1:
            self._open(Wire.parse(named))

    def _open(self, wire: Wire) -> None:
        timeout = self.cpu_group._get_backend(torch.device("cpu")).options._timeout.total_seconds()
        store = self.cpu_group.get_group_store()
        meeting = Meeting(store, "vllm", self.rank_in_group, self.world_size, timeout)
        setting = agreed_setting(meeting, wire)
        ours = share_memory(meeting, self.device)
        if ours is None:
            _log.warning("NCCL carries all sums, as the ranks are more than 8 or share no memory")
            return
        all_reduce, all_gather = super().all_reduce, super().all_gather
        rivals = {
            "all_reduce": lambda source, _: all_reduce(source),
            "all_gather": lambda source, _: all_gather(source, 0),
        }
        measure = functools.partial(
            contest, meeting, ours, wire, rivals, self.device, in_graphs=True
        )
        self.table = settle_table(meeting, setting, self.device, measure, _log)
        if not self.table.is_all_nccl:
            self.ours, self.wire = ours, wire
            active.append(ours)

    def route(self, operation: str, dtype: torch.dtype, nbytes: int) -> Route | None:
        way = self.table.way_for(operation, nbytes)
        if self.ours is None or way == NCCL or dtype not in _torch.LOSSY_DTYPES:
            return None
        return route_for(way, self.wire, operation, nbytes)

    def all_reduce(self, input_: torch.Tensor) -> Any:
        route = self.route("all_reduce", input_.dtype, input_.nbytes)
        if route is None or self.ours is None:
            return super().all_reduce(input_)
        source = input_.contiguous()
        out = torch.empty_like(source)
        self.ours.all_reduce(source, out, route)
        return out

    def all_gather(self, input_: torch.Tensor, dim: int = -1) -> Any:
        route = self.route("all_gather", input_.dtype, input_.nbytes)
        if route is None or self.ours is None:
            return super().all_gather(input_, dim)
        stacked = input_.new_empty(self.world_size, *input_.shape)
        self.ours.all_gather(input_.contiguous(), stacked.unbind(), route)
        axis = dim % input_.dim()
        return stacked.movedim(0, axis).flatten(axis, axis + 1).contiguous()

    def destroy(self) -> None:
        if self.ours is not None:
            _log.info(
                "Widelane's collectives on rank %d: %s", self.rank_in_group, self.ours.counts()
            )
            active.remove(self.ours)
            self.ours = None
        super().destroy()
