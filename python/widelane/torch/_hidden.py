"""Decides which of the tensors that cross devices a lossy codec may change."""

import collections
import dataclasses
import threading
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .._torch import LOSSY_DTYPES
from ._nested import tensors_in
from ._operators import storage_of
from ._provenance import Kind, Provenance
from ._signatures import Signatures, settings_of, signature_of
from ._split import stacks_of
from ._values import has_masked_values

_LEAST_LOSSY_ROWS = 16


@dataclasses.dataclass
class _Findings:
    """What one traced call showed, for each of its crossings."""

    is_hidden: dict[Hashable, list[bool]] = dataclasses.field(default_factory=dict)
    is_masked: dict[Hashable, bool] = dataclasses.field(default_factory=dict)
    is_complete: bool = False


@dataclasses.dataclass
class _Call:
    signature: Hashable
    findings: _Findings
    trace: Provenance | None
    inputs: list[torch.UntypedStorage | None]
    crossings: collections.Counter[Hashable]


class _Current(threading.local):
    call: _Call | None = None


class HiddenStates:
    """Finds out which crossing tensors are hidden states, by tracing the model's calls.

    Tracing costs tens of microseconds per operator, so each call signature is traced only once.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        # Only the modules outside the blocks decide what the blocks receive, so only their settings
        # go into the signature. Reading every module's would slow down each call.
        blocks = {id(module) for stack in stacks_of(model).values() for module in stack.modules()}
        self._callers = [model, *(module for module in model.modules() if id(module) not in blocks)]
        self._findings: Signatures[_Findings] = Signatures()
        #: For each crossing, the findings of the last call that made it.
        self._latest: dict[Hashable, _Findings] = {}
        self._current = _Current()

    def begin(self, module: torch.nn.Module, arguments: Any) -> None:
        """Starts a call of the model, or of a part of it that is called on its own."""
        signature = (id(module), settings_of(self._callers), signature_of(arguments))
        findings, trace = self._findings.get(signature), None
        tensors = tensors_in(arguments)
        if findings is None or not findings.is_complete:
            findings, trace = _Findings(), Provenance(self._model, tensors)
        inputs = [storage_of(tensor) for tensor in tensors]
        self._current.call = _Call(signature, findings, trace, inputs, collections.Counter())
        if trace is not None:
            TorchDispatchMode.__enter__(trace)

    def end(self, has_returned: bool) -> None:
        call, self._current.call = self._current.call, None
        if call is not None and call.trace is not None:
            TorchDispatchMode.__exit__(call.trace, None, None, None)
            call.findings.is_complete = has_returned
            self._findings[call.signature] = call.findings

    def may_change(self, crossing: Hashable, tensor: torch.Tensor, feeds_layer: bool) -> bool:
        """Whether a lossy codec may code this tensor.

        `feeds_layer` says that it is a layer's first input. It then qualifies if it is a
        projection, and need not be a proven hidden state.
        """
        if tensor.dtype not in LOSSY_DTYPES or tensor.dim() < 2:
            return False
        call, key = self._current.call, (crossing, tensor.dtype, tensor.dim())
        if call is None:
            # Gradient checkpointing repeats a block in the backward pass, after the model's call.
            findings = self._latest.get(key, _Findings())
            is_repeat = torch._C._current_graph_task_id() != -1
            is_hidden = is_repeat and all(findings.is_hidden.get(key, [False]))
        else:
            findings = self._latest[key] = call.findings
            is_hidden = _look_up(call, key, tensor, feeds_layer)
        if not is_hidden or tensor.numel() < max(_LEAST_LOSSY_ROWS * tensor.shape[-1], 1):
            return False
        if tensor.is_cpu or key not in findings.is_masked:
            findings.is_masked[key] = bool(has_masked_values(tensor))
        return not findings.is_masked[key]

    def note_copy(self, original: torch.Tensor, copy: torch.Tensor) -> None:
        call = self._current.call
        if call is not None and call.trace is not None:
            call.trace.note_copy(original, copy)


def _look_up(call: _Call, key: Hashable, tensor: torch.Tensor, feeds_layer: bool) -> bool:
    turn = call.crossings[key]
    call.crossings[key] += 1
    if call.trace is not None:
        least = Kind.PROJECTION if feeds_layer else Kind.HIDDEN
        call.findings.is_hidden.setdefault(key, []).append(call.trace.kind_of(tensor) >= least)
    verdicts = call.findings.is_hidden.get(key, [])
    if turn >= len(verdicts):
        # This call takes another path through the model, so the next one is traced.
        call.findings.is_complete = False
        return False
    if call.trace is None:
        storage = storage_of(tensor)
        if isinstance(tensor, torch.nn.Parameter) or any(storage is s for s in call.inputs):
            return False
    return verdicts[turn]
