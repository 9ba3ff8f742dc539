"""vLLM's row-parallel layer, which sends a long input's first rows while it computes the rest."""

from typing import Any

import torch
from vllm.distributed import get_tp_group
from vllm.model_executor.custom_op import PluggableLayer, op_registry_oot
from vllm.model_executor.layers.linear import RowParallelLinear, UnquantizedLinearMethod
from vllm.model_executor.layers.utils import cuda_unquantized_gemm

from ...distributed._overlap import is_worth_slicing, summed_product


# An operator, so that a compiled graph chooses by the number of tokens each time it runs.
@torch.library.custom_op("widelane::summed_product", mutates_args=())
def _summed_product(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    communicator = get_tp_group().device_communicator
    if is_worth_slicing(x):
        route = communicator.route("all_reduce", x.dtype, len(x) * len(weight) * x.itemsize)
        if route is not None:
            return summed_product(communicator.ours, route, x, weight, bias)
    summed: torch.Tensor = communicator.all_reduce(torch.nn.functional.linear(x, weight, bias))
    return summed


@_summed_product.register_fake
def _(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    return x.new_empty(x.shape[0], weight.shape[0])


class OverlappingRowParallelLinear(RowParallelLinear):
    def forward(self, input_: Any) -> Any:
        if not self._is_plain_product(input_):
            return super().forward(input_)
        bias = None if self.tp_rank > 0 or self.skip_bias_add else self.bias
        output = _summed_product(input_, self.weight, bias)
        if not self.return_bias:
            return output
        return output, self.bias if self.skip_bias_add else None

    def _is_plain_product(self, x: Any) -> bool:
        """Whether vLLM's own layer would do just torch's product, and then the sum."""
        method = self.quant_method
        return bool(
            isinstance(x, torch.Tensor)
            and x.dim() == 2
            and self.input_is_parallel
            and self.reduce_results
            and self.tp_size > 1
            and type(method) is UnquantizedLinearMethod
            and method._gemm_impl is cuda_unquantized_gemm
            and not getattr(self, "use_skinny_gemm", False)
        )


def register() -> None:
    """Layers that are built from now on overlap, unless another plug-in has replaced the class."""
    if RowParallelLinear.__name__ not in op_registry_oot:
        PluggableLayer.register_oot(OverlappingRowParallelLinear, name=RowParallelLinear.__name__)
