"""Runs a model in micro-batches, if that gives the same result as the whole batch."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._native import Error
from ._nested import leaves_of, map_leaves, parts_of, with_parts
from ._signatures import Signatures, settings_of, signature_of
from ._trial import may_cut

_STATELESS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Tensor)


class Pipeline:
    """Each micro-batch has streams of its own, and follows the one before it through the stages."""

    def __init__(self, model: torch.nn.Module, devices: Sequence[torch.device], count: int) -> None:
        self._model, self._devices, self._count = model, devices, count
        gpus = sorted({device.index for device in devices if device.type == "cuda"})
        self._streams = [[torch.cuda.Stream(gpu) for gpu in gpus] for _ in range(count)]
        self._left: dict[int, torch.Event] = {}
        self._may_cut: Signatures[bool] = Signatures()

    def enter(self, stage: int) -> None:
        if stage in self._left:
            torch.cuda.current_stream(self._devices[stage]).wait_event(self._left.pop(stage))

    def leave(self, stage: int) -> None:
        if self._count > 1 and self._devices[stage].type == "cuda":
            self._left[stage] = torch.cuda.current_stream(self._devices[stage]).record_event()

    def run(
        self,
        forward: Callable[..., Any],
        arguments: tuple[Any, Any],
        trial: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> Any:
        """Calls `forward`, in micro-batches if that is safe.

        The first call with each signature is tested for that, in the context that `trial` returns.
        """

        def whole(given: tuple[Any, Any]) -> Any:
            return forward(*given[0], **given[1])

        leaves = leaves_of(arguments) if self._count > 1 else []
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        batch = next((len(tensor) for tensor in tensors if tensor.dim()), 0)
        # A stateful argument, such as a KV cache, belongs to the whole batch and cannot be cut.
        if batch < 2 or not all(isinstance(leaf, _STATELESS) for leaf in leaves):
            return whole(arguments)

        def is_batched(leaf: Any) -> bool:
            return isinstance(leaf, torch.Tensor) and leaf.dim() > 0 and len(leaf) == batch

        in_parts = functools.partial(self._in_parts, whole, is_batched, min(self._count, batch))
        signature = (
            signature_of(arguments),
            batch,
            # Lengths matter in two cases: an axis of length 1 is broadcast, and an axis as long as
            # the batch may be mistaken for the batch axis.
            tuple((length == 1, length == batch) for tensor in tensors for length in tensor.shape),
            settings_of(self._model.modules()),
        )
        verdict = self._may_cut.get(signature)
        if verdict is None:
            with trial():
                verdict = may_cut(
                    self._model, self._devices, arguments, is_batched, whole, in_parts
                )
        output = in_parts(arguments) if verdict else whole(arguments)
        self._may_cut[signature] = verdict
        return output

    def _in_parts(
        self, run: Callable[[Any], Any], is_batched: Callable[[Any], bool], count: int, given: Any
    ) -> Any:
        def part(number: int, _: str, leaf: Any) -> Any:
            return leaf.tensor_split(count)[number] if is_batched(leaf) else leaf

        outputs = []
        try:
            for number, streams in enumerate(self._streams[:count]):
                own = map_leaves(functools.partial(part, number), given)
                with contextlib.ExitStack() as scopes:
                    for stream in streams:
                        stream.wait_stream(torch.cuda.current_stream(stream.device))
                        scopes.enter_context(torch.cuda.stream(stream))
                    if self._devices[0].type == "cuda":
                        scopes.enter_context(torch.cuda.device(self._devices[0]))
                    outputs.append(run(own))
        finally:
            for stream in itertools.chain(*self._streams[:count]):
                torch.cuda.current_stream(stream.device).wait_stream(stream)
        return _joined(outputs, "output")


def _joined(outputs: list[Any], path: str) -> Any:
    first = outputs[0]
    if parts_of(first) is not None:
        parts = [parts_of(output) or {} for output in outputs]
        return with_parts(
            first, {key: _joined([p[key] for p in parts], f"{path}.{key}") for key in parts[0]}
        )
    if isinstance(first, torch.Tensor):
        if first.dim():
            return torch.cat(outputs)
    elif isinstance(first, _STATELESS) and all(output == first for output in outputs):
        return first
    raise Error(
        f"micro-batches cannot be joined in {path}, which has no batch axis: compute a loss "
        "outside the model, and pass use_cache=False"
    )
