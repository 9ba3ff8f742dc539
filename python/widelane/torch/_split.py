"""Spreads a model's stack of blocks over devices, and feeds it in micro-batches."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from .._native import Error
from ._nested import leaves_of, map_leaves, parts_of, with_parts

_STACKS = (torch.nn.ModuleList, torch.nn.Sequential)
_STATELESS = (type(None), bool, int, float, str, torch.dtype, torch.device, torch.Tensor)
# A list with less of the weights than this is a part of the model's head or tail.
_LEAST_SHARE = 0.1


def weight_bytes(module: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())


def stages_of(model: torch.nn.Module, count: int) -> list[dict[str, torch.nn.Module]]:
    """The blocks by name, in `count` runs that bring each device about the same weights."""
    stacks: dict[str, torch.nn.Module] = {}
    for name, module in model.named_modules():
        inside = any(not outer or name.startswith(f"{outer}.") for outer in stacks)
        if isinstance(module, _STACKS) and len(module) > 1 and not inside:
            stacks[name] = module
    largest = max(map(weight_bytes, stacks.values()), default=0)
    blocks = [
        (f"{name}.{key}".lstrip("."), block)
        for name, stack in stacks.items()
        if weight_bytes(stack) >= _LEAST_SHARE * largest
        for key, block in stack.named_children()
    ]
    if len(blocks) < count:
        raise Error(
            f"{type(model).__name__} has {len(blocks)} blocks in a ModuleList or Sequential, "
            f"too few for {count} devices"
        )
    sizes = [weight_bytes(block) for _, block in blocks]
    total = weight_bytes(model)
    # The first device also has all that is not a block.
    before = list(itertools.accumulate(sizes, initial=max(total - sum(sizes), 0)))
    cuts = [0]
    for stage in range(1, count):
        allowed = range(cuts[-1] + 1, len(blocks) - (count - stage) + 1)
        cuts.append(min((abs(before[cut] - total * stage / count), cut) for cut in allowed)[1])
    return [dict(blocks[start:stop]) for start, stop in itertools.pairwise([*cuts, len(blocks)])]


def place(model: torch.nn.Module, homes: dict[int, torch.device]) -> dict[int, torch.device]:
    """`homes` has a device for the id of each module. Returns where they were."""
    owners: dict[int, tuple[str, torch.device]] = {}
    for name, module in model.named_modules():
        for parameter in module.parameters(recurse=False):
            if parameter.is_meta:
                raise Error(f"{name} is on the meta device, so it cannot be placed")
            home = homes.get(id(module), parameter.device)
            owner, there = owners.setdefault(id(parameter), (name, home))
            if there != home:
                raise Error(f"{owner} and {name} share a parameter, and would be on two devices")
    earlier = {}
    for module in model.modules():
        tensors = itertools.chain(module.parameters(recurse=False), module.buffers(recurse=False))
        if (first := next(tensors, None)) is not None and id(module) in homes:
            earlier[id(module)] = first.device
    for module in model.modules():
        if id(module) in earlier:
            module._apply(functools.partial(torch.Tensor.to, device=homes[id(module)]), False)
    return earlier


class Pipeline:
    """Each micro-batch has streams of its own, and follows the one before it through the stages."""

    def __init__(self, devices: Sequence[torch.device], count: int) -> None:
        self._devices, self._count = devices, count
        gpus = sorted({device.index for device in devices if device.type == "cuda"})
        self._streams = [[torch.cuda.Stream(gpu) for gpu in gpus] for _ in range(count)]
        self._left: dict[int, torch.Event] = {}

    def enter(self, stage: int) -> None:
        if stage in self._left:
            torch.cuda.current_stream(self._devices[stage]).wait_event(self._left.pop(stage))

    def leave(self, stage: int) -> None:
        if self._count > 1 and self._devices[stage].type == "cuda":
            self._left[stage] = torch.cuda.current_stream(self._devices[stage]).record_event()

    def run(self, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        leaves = leaves_of((args, kwargs)) if self._count > 1 else []
        batch = next((len(x) for x in leaves if isinstance(x, torch.Tensor) and x.dim()), 0)
        count = min(self._count, batch)
        # A KV cache, for one, belongs to the whole batch.
        if count < 2 or not all(isinstance(leaf, _STATELESS) for leaf in leaves):
            return forward(*args, **kwargs)

        def part(number: int, _: str, leaf: Any) -> Any:
            is_batched = isinstance(leaf, torch.Tensor) and leaf.dim() and len(leaf) == batch
            return leaf.tensor_split(count)[number] if is_batched else leaf

        outputs = []
        try:
            for number, streams in enumerate(self._streams[:count]):
                own_args, own_kwargs = map_leaves(functools.partial(part, number), (args, kwargs))
                with contextlib.ExitStack() as scopes:
                    for stream in streams:
                        stream.wait_stream(torch.cuda.current_stream(stream.device))
                        scopes.enter_context(torch.cuda.stream(stream))
                    if self._devices[0].type == "cuda":
                        scopes.enter_context(torch.cuda.device(self._devices[0]))
                    outputs.append(forward(*own_args, **own_kwargs))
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
