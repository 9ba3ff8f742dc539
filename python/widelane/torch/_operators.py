"""A dispatch mode that shows a subclass each operator, with the tensors it reads and writes."""

import contextlib
import dataclasses
import functools
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from ._nested import tensors_in

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# These change no values, though their schemas do not mark them as views.
_INERT = (torch.ops.aten._unsafe_view.default, torch.ops.aten.record_stream.default)


def unobserved() -> contextlib.AbstractContextManager[None]:
    """Hides Widelane's own work on plain tensors from the modes that watch a model."""
    return torch._C._DisableTorchDispatch()


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """The tensor's storage, which all its views share, or None if it has none (a sparse tensor)."""
    try:
        return tensor.untyped_storage()
    except RuntimeError:
        return None


@dataclasses.dataclass
class Operator:
    """One call of an operator."""

    #: The name in `torch.ops.aten`, without the underscore of an in-place form such as "add_".
    name: str
    #: The arguments by their names in the schema, with defaults filled in.
    arguments: dict[str, Any]
    inputs: list[torch.Tensor]
    written: list[torch.Tensor]
    is_pointwise: bool = False


class OperatorMode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, torch would never compile a function that first ran under this mode."""
        return True

    def before(self, operator: Operator) -> None:
        """Called before each operator that computes something. Views are not reported."""

    def after(self, operator: Operator, outputs: list[torch.Tensor]) -> None:
        """`outputs` has what the operator returned, and what it wrote in place."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, torch._ops.OpOverload):
            operator = Operator(func.name(), {}, tensors_in((args, kwargs)), [])
        elif not types and _is_composite(func):
            # In inference mode a composite operator such as `linear` arrives undecomposed.
            # Decompose it, so that subclasses see the same operators in every mode.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        elif func.is_view or torch.Tag.inplace_view in func.tags or func in _INERT:
            return func(*args, **kwargs)
        else:
            operator = _describe(func, args, kwargs)
        self.before(operator)
        result = func(*args, **kwargs)
        self.after(operator, tensors_in(result) or operator.written)
        return result


@functools.cache
def _is_composite(func: Any) -> bool:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    if not torch._C._dispatch_has_kernel(func.name()) or not has_kernel(_COMPOSITE):
        return False
    return not any(map(has_kernel, ("CPU", "CUDA", "CompositeExplicitAutograd")))


@functools.cache
def _parameters_of(func: Any) -> tuple[dict[str, Any], list[str]]:
    """The default of each parameter, and the names of those that the operator writes."""
    parameters = func._schema.arguments
    return (
        {parameter.name: parameter.default_value for parameter in parameters},
        [p.name for p in parameters if p.alias_info is not None and p.alias_info.is_write],
    )


def _describe(func: Any, args: Any, kwargs: dict[str, Any]) -> Operator:
    defaults, written = _parameters_of(func)
    arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
    # The schemas of batch norm do not say that it updates its running statistics.
    if arguments.get("training") and "running_mean" in arguments:
        written = ["running_mean", "running_var"]
    return Operator(
        func.overloadpacket.__name__.removesuffix("_"),
        arguments,
        tensors_in([value for name, value in arguments.items() if name != "out"]),
        tensors_in([arguments[name] for name in written]),
        torch.Tag.pointwise in func.tags,
    )
