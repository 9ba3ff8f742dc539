"""Agreement among ranks that each have a scheduler of their own, as under torchrun.

Such ranks must schedule alike, or their collectives would pair up different requests.
"""

from typing import Any, TypeVar

import torch.distributed
from vllm.distributed import parallel_state

_Value = TypeVar("_Value")


def is_in_lockstep(parallel: Any) -> bool:
    ranks: int = parallel.tensor_parallel_size * parallel.pipeline_parallel_size
    return parallel.distributed_executor_backend == "external_launcher" and ranks > 1


def gather(value: _Value) -> list[_Value]:
    """Every rank's value. All ranks of the model must call it at the same point."""
    values = [value]
    for group in (parallel_state.get_tp_group(), parallel_state.get_pp_group()):
        if group.world_size > 1:
            gathered: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(gathered, values, group.cpu_group)
            values = [each for some in gathered for each in some]
    return values
