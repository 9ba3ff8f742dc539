"""Compares attention on a worker with the model's own, before the model is attached."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .._arguments import parse_codec
from .._native import Error
from ..attention._pool import WorkerPool
from ._attention_decoder import WrappedDecoder
from ._attention_pass import PassConfig
from ._layers import is_latent
from ._model import Model, name_of, new_cache, prefill, takes, text_config, vocabulary_of
from ._undisturbed import undisturbed

# The tokens in each step of the trial. A prompt, a single token and a second prompt each take a
# different code path.
_STEPS = (8, 1, 3)
# The difference allowed, relative to the output's norm. It covers rounding in bfloat16.
_TOLERANCE = 0.05
# A model's code raises these when a mask or a cache is not what it expects.
_MISMATCHES = (
    AssertionError,
    AttributeError,
    LookupError,
    NotImplementedError,
    TypeError,
    ValueError,
)


def examine(model: Model, needs_strips: bool) -> tuple[int, int]:
    """Raises unless workers can compute this model's attention.

    Returns the smallest number of KV heads in any layer, and that layer's query heads per KV head.
    """
    _check_config(model)
    calls = _Calls()
    pool = WorkerPool(["cpu"], parse_codec("raw", -1), True, None, 60, None)
    with contextlib.closing(pool):
        pass_config = PassConfig(name_of(model), pool, needs_strips, calls.observe)
        _run_on_workers(model, pass_config, _STEPS[1:2])
        if not calls.heads:
            raise Error(f"{name_of(model)} does not use transformers' attention interface")
        with _hooked(calls.heads, calls.record):
            _run_alone(model, _STEPS)
        with _hooked(calls.heads, calls.compare):
            _run_on_workers(model, pass_config, _STEPS)
    if calls.worst > _TOLERANCE:
        raise Error(
            f"{name_of(model)}'s attention is not the causal softmax that workers compute: in a "
            f"trial, a layer's output differs by {calls.worst:.0%}"
        )
    return min(calls.heads.values())


def _check_config(model: Model) -> None:
    config, name = text_config(model), name_of(model)
    if hasattr(model.get_decoder(), "widelane_attention"):
        raise Error(f"{name}'s attention is offloaded already")
    kinds = set(getattr(config, "layer_types", None) or ())
    if others := kinds - {"full_attention", "sliding_attention"}:
        raise Error(f"{name} has {min(others)} layers, which workers do not compute")
    if is_latent(config):
        raise Error(f"{name} has latent attention (MLA), which workers do not compute")
    if any(type(layer).__name__ == "DummyLayer" for layer in new_cache(model).layers):
        raise Error(f"{name}'s layers share their keys, which workers do not compute")


def _run(model: Model, steps: tuple[int, ...]) -> None:
    cache, ids = new_cache(model), torch.arange(3, 3 + sum(steps)) % vocabulary_of(model)
    # Each run starts from the same random state, in case a hook or a router draws from it.
    with undisturbed(model):
        for count, end in zip(steps, itertools.accumulate(steps), strict=True):
            # Some models continue a cache only with these inputs, which `generate` gives them.
            inputs = {"attention_mask": torch.ones_like(ids[:end])}
            if takes(model, "position_ids"):
                inputs["position_ids"] = torch.arange(end - count, end)
            prefill(model, ids[end - count : end], cache, **inputs)


def _run_alone(model: Model, steps: tuple[int, ...]) -> None:
    try:
        _run(model, steps)
    except _MISMATCHES as cause:
        raise Error(
            f"{name_of(model)} cannot continue a DynamicCache from token ids alone, so its "
            "attention cannot be compared with that of workers"
        ) from cause


def _run_on_workers(model: Model, pass_config: PassConfig, steps: tuple[int, ...]) -> None:
    try:
        with WrappedDecoder(model, pass_config, (), 0, False).installed():
            _run(model, steps)
    except _MISMATCHES as cause:
        # If the model fails without workers too, that failure is the one to report.
        _run_alone(model, steps)
        raise Error(
            f"{name_of(model)} works on its mask or cache outside transformers' attention "
            "interface, and workers cannot follow it there"
        ) from cause


class _Calls:
    """Compares each attention module's output with and without workers.

    After a comparison, the output is replaced by the one without workers. Every module thus gets
    equal inputs in both runs, and rounding errors do not build up over layers.
    """

    def __init__(self) -> None:
        #: For each attention module, its number of KV heads and its query heads per KV head.
        self.heads: dict[torch.nn.Module, tuple[int, int]] = {}
        #: The largest relative difference beyond the noise of rounded scores.
        self.worst = 0.0
        self._noise = 0.0
        self._outputs: dict[Any, list[torch.Tensor]] = collections.defaultdict(list)

    def observe(
        self, module: torch.nn.Module, queries: torch.Tensor, keys: torch.Tensor, scale: float
    ) -> None:
        self.heads[module] = keys.shape[1], queries.shape[1] // keys.shape[1]
        # Eager attention rounds its scores. The softmax weights change by about that rounding
        # error, which grows with the largest score.
        grouped = queries.float().unflatten(1, (keys.shape[1], -1))
        largest = float((grouped @ keys.float()[:, :, None].mT).abs().max()) * scale
        self._noise = largest * torch.finfo(queries.dtype).eps

    def record(self, module: torch.nn.Module, _: Any, output: Any) -> None:
        self._outputs[module].append(_states_in(output).clone())

    def compare(self, module: torch.nn.Module, _: Any, output: Any) -> None:
        found, wanted = _states_in(output), self._outputs[module].pop(0)
        if (norm := float(wanted.float().norm())) > 0:
            difference = float((found.float() - wanted.float()).norm()) / norm
            self.worst = max(self.worst, difference - self._noise)
        found.copy_(wanted)


def _states_in(output: Any) -> torch.Tensor:
    states: torch.Tensor = output if isinstance(output, torch.Tensor) else output[0]
    return states


@contextlib.contextmanager
def _hooked(modules: Iterable[torch.nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    with contextlib.ExitStack() as handles:
        for module in modules:
            handles.enter_context(module.register_forward_hook(hook))
        yield
