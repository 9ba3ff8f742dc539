"""Runs a model for Widelane's own checks, and leaves no trace of it."""

import contextlib
import contextvars
import random
import threading
from collections.abc import Iterator
from typing import Any

import torch

from ._model import (
    Model,
    evaluating,
    hooks_of,
    input_device,
    listing_once,
    modules_of,
    parameters_of,
)

_is_checking = contextvars.ContextVar("is_checking", default=False)


def is_checking() -> bool:
    """Whether this thread is inside `undisturbed`."""
    return _is_checking.get()


@contextlib.contextmanager
def undisturbed(model: Model) -> Iterator[None]:
    """A context for passes that the user did not ask for: no dropout, gradients or compiling.

    On exit it restores the random generators, and the modules' attributes and buffers.
    """
    with (
        listing_once(model),
        torch.no_grad(),
        _without_compiling(),
        _generators_kept(model),
        evaluating(model),
    ):
        snapshots = [_Snapshot(module) for module in modules_of(model)]
        outer = _is_checking.set(True)
        try:
            yield
        finally:
            _is_checking.reset(outer)
            for snapshot in snapshots:
                snapshot.restore()


_lock, _switches, _users = threading.Lock(), contextlib.ExitStack(), set[object]()


@contextlib.contextmanager
def _without_compiling() -> Iterator[None]:
    """Turns off torch.compile and cuDNN's attention, which are slow to prepare for a new shape.

    Both switches are process-wide, so the last thread to leave restores them.
    """
    user, cuda = object(), torch.backends.cuda
    with _lock:
        if not _users:
            _switches.enter_context(torch.compiler.set_stance("force_eager"))
            if cuda.cudnn_sdp_enabled() and cuda.math_sdp_enabled():
                cuda.enable_cudnn_sdp(False)
                _switches.callback(cuda.enable_cudnn_sdp, True)
        _users.add(user)
    try:
        yield
    finally:
        with _lock:
            _users.remove(user)
            if not _users:
                _switches.close()


@contextlib.contextmanager
def _generators_kept(model: Model) -> Iterator[None]:
    """Restores the random generators on exit.

    That would make another thread repeat its draws, so it is skipped if there are other threads and
    the model has nothing that may draw (no hooks, and no module in training mode).
    """
    may_draw = hooks_of(model) or any(module.training for module in modules_of(model))
    if not may_draw and threading.active_count() > 1:
        yield
        return
    devices = {weight.device for weight in parameters_of(model)} | {input_device(model)}
    python_state = random.getstate()
    try:
        with torch.random.fork_rng([device for device in devices if device.type == "cuda"]):
            yield
    finally:
        random.setstate(python_state)


class _Snapshot:
    """A module's attributes and buffers, by reference."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._module, self._weights = module, self._layout(module)
        self._attributes, self._buffers = dict(vars(module)), dict(module._buffers)
        self._attributes.pop("training", None)

    def restore(self) -> None:
        module = self._module
        # Some quantised layers repack their weights in their first pass, and set a flag. Restoring
        # that flag would have them repack again.
        if self._layout(module) != self._weights:
            return
        for name in vars(module).keys() - self._attributes.keys():
            if isinstance(vars(module)[name], torch.Tensor):
                del vars(module)[name]
        vars(module).update(self._attributes)
        module._buffers.update(self._buffers)

    @staticmethod
    def _layout(module: torch.nn.Module) -> list[tuple[torch.device, Any]]:
        return [
            (tensor.device, (tensor.shape, tensor.dtype, tensor.is_meta or tensor.data_ptr()))
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None and name not in module._non_persistent_buffers_set
        ]
