"""Tries a codec on the sums of tensor parallelism, in a model that is not really sharded."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode

from .._native import Error
from ._all_reduce import Sum, ThreadRanks, baseline_all_reduce
from ._baselines import SUM_BASELINES
from ._model import Model, predict
from ._row_parallel import row_parallel_layers
from ._sites import Outcome, Trial, stored_dtype

AllReduce = Callable[[Sequence[torch.Tensor]], Sum]


class SumSite:
    """Every row-parallel layer's sum is coded for every token, and every token is judged."""

    def __init__(self, model: Model, ranks: int) -> None:
        self.model, self.ranks = model, ranks
        self.layers = row_parallel_layers(model)

    def prepare(self, prefix: torch.Tensor, tail: torch.Tensor) -> Trial:
        ids = torch.cat([prefix, tail])

        def trial(codec: str) -> Outcome:
            if codec in SUM_BASELINES:
                shrink = SUM_BASELINES[codec]
                return self._run(ids, functools.partial(baseline_all_reduce, shrink=shrink))
            with contextlib.closing(ThreadRanks(self.ranks)) as ranks:
                return self._run(ids, functools.partial(ranks.all_reduce, spec=codec))

        return trial

    def _run(self, ids: torch.Tensor, all_reduce: AllReduce) -> Outcome:
        products = _SplitProducts(self.layers, self.ranks, stored_dtype(self.model), all_reduce)
        with torch.compiler.set_stance("force_eager"), products:
            predicted = predict(self.model, ids, None)
        if not products.values:
            raise Error("the model never calls the row-parallel layers of its tensor-parallel plan")
        return Outcome(predicted, products.nbytes, products.values)


class _SplitProducts(TorchFunctionMode):
    """While it is active, each of `layers` computes a partial product for each rank and sums them.

    Intercepting `linear` changes nothing in the model, and keeps its hooks and offloading at work.
    """

    def __init__(
        self, layers: list[torch.nn.Linear], ranks: int, dtype: torch.dtype, all_reduce: AllReduce
    ) -> None:
        super().__init__()
        self.layers, self.ranks, self.dtype, self.all_reduce = layers, ranks, dtype, all_reduce
        self.nbytes = self.values = 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        # Offloading replaces a layer's weight for each call, so the weights cannot be listed once.
        if func is linear and not kwargs and any(args[1] is own.weight for own in self.layers):
            return self._split_linear(*args)
        return func(*args, **(kwargs or {}))

    def _split_linear(
        self, states: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
    ) -> torch.Tensor:
        # The slices are as even as the features allow. Unlike an engine's, they may cut a head.
        inputs = states.flatten(0, -2).tensor_split(self.ranks, 1)
        weights = weight.tensor_split(self.ranks, 1)
        terms = [linear(x, w).to("cpu", self.dtype) for x, w in zip(inputs, weights, strict=True)]
        summed = self.all_reduce(terms)
        self.nbytes += summed.nbytes
        self.values += summed.values
        output = summed.total.to(states).view(*states.shape[:-1], -1)
        if bias is not None:
            output += bias
        return output
