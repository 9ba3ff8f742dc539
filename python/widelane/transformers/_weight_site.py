"""Tries a codec on the weights that `offload_weights` would let it change."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .._native import Error
from ..torch._weights import frames
from ..torch._weights.attach import parse_weight_codec
from ..torch._weights.inventory import choose_forms, components_of, entries_of
from ..torch._weights.tensor import CodedTensor
from ._baselines import BASELINES
from ._model import Model, predict
from ._sites import Outcome, Trial, stored_dtype


class WeightSite:
    """Each matrix is coded as it is used, so the model is never changed or held twice."""

    def __init__(self, model: Model) -> None:
        self.model = model
        components = components_of(model)
        entries = entries_of(components)
        for entry in entries:
            if isinstance(entry.tensor, CodedTensor) or entry.tensor.is_meta:
                raise Error(f"judging weights needs them in memory, and {entry.name} is offloaded")
        choose_forms(components, entries)
        self.matrices = {id(entry.tensor) for entry in entries if entry.is_matrix}
        if not self.matrices:
            raise Error("the model has no matrices of floats that a lossy codec would change")

    def prepare(self, prefix: torch.Tensor, tail: torch.Tensor) -> Trial:
        def trial(codec: str) -> Outcome:
            with _Damaging(self.matrices, codec, stored_dtype(self.model)) as mode:
                predicted = predict(self.model, torch.cat([prefix, tail]), None)
            nbytes, values = map(sum, zip(*mode.sizes.values(), strict=True))
            return Outcome(predicted, nbytes, values)

        return trial


class _Damaging(TorchDispatchMode):
    def __init__(self, matrices: set[int], codec: str, dtype: torch.dtype) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._matrices, self._codec, self._dtype = matrices, codec, dtype
        #: The bytes and the values of each matrix that has been used.
        self.sizes: dict[int, tuple[int, int]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map_only(torch.Tensor, self._damaged, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _damaged(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self._matrices:
            return tensor
        stored = tensor.detach().to(self._dtype)
        if self._codec in BASELINES:
            left, size = BASELINES[self._codec](stored)
        else:
            left, size = frames.round_trip(stored, parse_weight_codec(self._codec))
        self.sizes[id(tensor)] = size, tensor.numel()
        return left.to(tensor.dtype)
