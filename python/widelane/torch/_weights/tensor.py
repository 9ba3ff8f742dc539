"""The tensor that stands in for a coded weight.

It has the weight's dtype, shape and device, and no memory. An operator that reads it gets the
weight decoded into new memory, and one that writes to it has the result coded again. A view of it
is such a tensor too. So what autograd saves and what users keep costs nothing, and aliases no
buffer.
"""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ..._compiler import only_inlined
from ..._native import Error
from . import calls, loans
from .frames import bytes_of
from .lookup import look_up
from .read_weight import read_weight
from .residency import WEIGHTS, Weight
from .selection import frames_chosen, frames_under

_aten = torch.ops.aten
_DETACH, _ALIAS, _TRANSPOSE = _aten.detach.default, _aten.alias.default, _aten.t.default
_EMBEDDING = _aten.embedding.default
_LINEAR = torch.nn.functional.linear
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_OWN_ATTRIBUTES = ("_key", "_weight", "_facts", "_fills_weight", "_loan", "_is_param")


class CodedTensor(torch.Tensor):
    #: The weight's number, as a tensor, so that all blocks of one kind share a compiled graph.
    _key: torch.Tensor
    #: None while a compiler is tracing.
    _weight: Weight | None
    #: The weight's size in bytes, and this tensor's offset, dtype and device. Compiled code asks
    #: for them three times in each call, which is slow where there is a __torch_function__.
    _facts: tuple[int, Any, torch.dtype, torch.device]
    #: Whether it is known to be the whole weight, perhaps transposed.
    _fills_weight = False
    _loan: loans.Loan

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, weight: Weight) -> "CodedTensor":
        form, device = weight.form, weight.residency.device
        key = _key_of(weight)
        tensor = _wrap(
            cls, key, weight, form.nbytes, form.shape, form.stride, 0, form.dtype, device
        )
        tensor._fills_weight = True
        return tensor

    def _view_as(
        self,
        kind: type["CodedTensor"],
        shape: Sequence[int],
        stride: Sequence[int],
        offset: Any,
        dtype: torch.dtype,
    ) -> "CodedTensor":
        known = (kind, self._key, self._weight, self._weight_bytes)
        if not torch.is_inference_mode_enabled() or self.is_inference():
            return _wrap(*known, shape, stride, offset, dtype, self.device)
        # A view shares the version counter of its base, which an inference tensor cannot.
        with torch.inference_mode(False):
            return _wrap(*known, shape, stride, offset, dtype, self.device)

    def _view_in(self, data: torch.Tensor, start: int = 0) -> torch.Tensor:
        """The same view of a weight whose bytes begin at `start` in `data`."""
        size = self.itemsize
        values = data[: len(data) // size * size].view(self.dtype)
        offset = values.storage_offset() + self.storage_offset() + start // size
        return values.as_strided(self.shape, self.stride(), offset)

    def _decoded(self, frames: Sequence[int] | None = None) -> torch.Tensor:
        weight = self._weight
        # A dispatch mode that is still active here is a tracer, which must see the decoding.
        if weight is None or torch._C._len_torch_dispatch_stack():
            # Without the last argument, a compiler would merge the reads of the two passes, and
            # keep the decoded weight between them.
            arguments = (self._weight_bytes, self.dtype, self.device, calls.is_in_backward())
            values: torch.Tensor = read_weight(self._key, *arguments)
            return values.as_strided(self.shape, self.stride(), self.storage_offset())
        if frames is None and self._fills_weight and weight.coded is not None:
            return weight.residency.read_whole(weight, self.shape, self.stride(), weight.form.dtype)
        span = frames_under(self, weight.form) if frames is None else None
        return self._view_in(*weight.residency.read(weight, span, frames))

    def plain(self, device: torch.device | str | None = None) -> torch.Tensor:
        """A verified copy that is an ordinary tensor."""
        assert self._weight is not None
        # Threads take turns, so that the GPU holds one weight for all of them.
        with self._weight.residency.lock:
            values = self._decoded()
            self._weight.residency.verify()
            is_own = self._weight.raw is None and values.nbytes == self._weight_bytes
            return values.to(device or self.device, copy=not is_own)

    def revision(self) -> object:
        """It compares equal to an earlier one only if the values have not changed since."""
        weight = self._weight
        assert weight is not None
        return (weight.number, weight.writes) if weight.coded is not None else object()

    @classmethod
    @only_inlined
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return _dispatch(func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["_key"], self._facts

    @classmethod
    def __tensor_unflatten__(cls, inner: Any, facts: Any, shape: Any, stride: Any) -> "CodedTensor":
        key, (size, offset, dtype, device) = inner["_key"], facts
        weight = WEIGHTS[int(key)] if type(key) is torch.Tensor and key.is_cpu else None
        return _wrap(cls, key, weight, size, shape, stride, offset, dtype, device)

    # What follows would otherwise go round the dispatcher, to memory that does not exist.

    @property
    def data(self) -> torch.Tensor:
        unrelated: torch.Tensor = torch.Tensor.data.__get__(self)  # type: ignore[attr-defined]
        return unrelated

    @data.setter
    def data(self, value: Any) -> None:
        if (value.dtype, value.shape, value.device) != (self.dtype, self.shape, self.device):
            raise Error(
                f"the offloaded weight {self._name} cannot change its dtype, shape or device; "
                "call detach() on the handle of offload_weights first"
            )
        weight = self._weight
        if weight is None or not _is_whole(self):
            raise Error(f"a view of the offloaded weight {self._name} cannot be given other data")
        # Tensors that were taken from this one keep the old values, and may be assigned back.
        residency, given = weight.residency, getattr(value, "_weight", None)
        if (
            given is not None
            and given.residency is residency
            and value.stride() == self.stride()
            and _is_whole(value)
        ):
            self._key, self._weight = value._key, given
        else:
            _refuse_lossy_write(weight)
            values = torch.empty_strided(
                self.shape, self.stride(), dtype=self.dtype, device=self.device
            )
            values.copy_(value.plain() if isinstance(value, CodedTensor) else value.detach())
            self._weight = residency.successor(weight, bytes_of(values))
            self._key = _key_of(self._weight)
        del weight
        residency.keep_within_budget()

    def data_ptr(self) -> int:
        """The address of a decoded copy, for a custom kernel or a serialiser to read.

        The copy lasts as long as the `forward` or `backward` that asks. Otherwise it lasts as long
        as this tensor, until the model has next been called.
        """
        weight = self._weight
        if weight is None:
            return 0
        values = loans.lend_within_pass(self._decoded)
        if values is not None:
            return values.data_ptr()
        self._loan = loans.lend(weight.number, lambda: weight.residency.read_verified(weight))
        return self._loan.address + int(self.storage_offset()) * self.itemsize

    def untyped_storage(self) -> Any:
        """That of the key. Serialisers compare storages to find tied weights."""
        is_traced = self._weight is None or torch._guards.TracingContext.try_get() is not None
        return torch.Tensor.untyped_storage(self if is_traced else self._key)

    def numpy(self, *, force: bool = False) -> Any:
        array = self.plain().requires_grad_(self.requires_grad).numpy(force=force)
        array.flags.writeable = False
        return array

    def tolist(self) -> Any:
        return self.plain().tolist()

    def __dlpack__(self, **options: Any) -> Any:
        return self.plain().__dlpack__(**options)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self._like_self(self.plain())

    def __reduce_ex__(self, protocol: Any) -> Any:
        # A pickle holds all its tensors at once, for which the GPU may have no room.
        return self._like_self(self.plain("cpu")).__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"<offloaded weight {self._name}: {self.dtype}{list(self.shape)} on {self.device}>"

    @property
    def _weight_bytes(self) -> int:
        return self._facts[0]

    @property
    def _name(self) -> str:
        return "?" if self._weight is None else self._weight.name

    def _like_self(self, values: torch.Tensor) -> torch.Tensor:
        if isinstance(self, torch.nn.Parameter):
            return torch.nn.Parameter(values, self.requires_grad)
        return values.requires_grad_(self.requires_grad)


class LinearWeight(CodedTensor):
    """The weight of an nn.Linear. Where no gradient is recorded, its product skips the dispatcher.

    That takes two trips into Python, which on a fast GPU last longer than the decoding.
    """

    @classmethod
    @only_inlined
    def __torch_function__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            if len(types) == 1 or all(kind in (LinearWeight, torch.Tensor) for kind in types):
                if func is _LINEAR and not kwargs and not torch.compiler.is_dynamo_compiling():
                    args = _with_weight_decoded(*args)
                return func(*args, **(kwargs or {}))
            # Another subclass has its own idea of the function. It gets views, which have none.
            args, kwargs = tree_map_only(LinearWeight, lambda w: w.view_as(w), (args, kwargs or {}))
        return func(*args, **kwargs)


def _with_weight_decoded(inputs: torch.Tensor, weight: Any, *rest: Any) -> Sequence[Any]:
    held = weight._weight if type(weight) is LinearWeight and weight._fills_weight else None
    # A tracer would record the new tensor, and miss the decoding that fills it.
    is_traced = torch._C._len_torch_dispatch_stack() or torch._C._is_tracing()
    # torch.func would wrap it in a tensor that has no address.
    is_transformed = torch._C._are_functorch_transforms_active()
    if held is None or held.coded is None or is_traced or is_transformed:
        return inputs, weight, *rest
    form, is_trained = held.form, weight.requires_grad
    is_recorded = torch.is_grad_enabled() and (is_trained or inputs.requires_grad)
    # Autocast would keep a copy of each trained float32 tensor until its region ends.
    if is_recorded or (is_trained and form.dtype is torch.float32):
        return inputs, weight, *rest
    if is_trained and torch.is_inference_mode_enabled():
        # An inference tensor does not pass requires_grad to its views.
        with torch.inference_mode(False):
            values = held.residency.read_whole(held, form.shape, form.stride, form.dtype)
    else:
        values = held.residency.read_whole(held, form.shape, form.stride, form.dtype)
    if is_trained:
        values.requires_grad = True  # matmul chooses its kernel by it.
    return inputs, values, *rest


def _wrap(
    kind: type[CodedTensor],
    key: torch.Tensor,
    weight: Weight | None,
    weight_bytes: int,
    shape: Sequence[int],
    stride: Sequence[int],
    offset: Any,
    dtype: torch.dtype,
    device: torch.device,
) -> CodedTensor:
    tensor = torch.Tensor._make_wrapper_subclass(
        kind, shape, strides=stride, storage_offset=offset, dtype=dtype, device=device
    )
    tensor._key, tensor._weight, tensor._facts = key, weight, (weight_bytes, offset, dtype, device)
    return tensor


def _key_of(weight: Weight) -> torch.Tensor:
    with torch.inference_mode(False):
        return torch.tensor([weight.number], device="cpu")


def exchange(tensor: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """Gives `tensor` the contents of `other`, a leaf that is used up, and returns its old contents.

    The object stays the same, so ties, optimisers and lists of parameters all see the change.
    """
    is_parameter = isinstance(tensor, torch.nn.Parameter)
    gradient = tensor.grad
    if other.requires_grad != tensor.requires_grad:
        other.requires_grad_(tensor.requires_grad)
    torch._C._swap_tensor_impl(tensor, other)
    kinds = type(other), type(tensor)
    owned = [{n: vars(t).pop(n) for n in _OWN_ATTRIBUTES if n in vars(t)} for t in (other, tensor)]
    for each, kind, attributes in zip((tensor, other), kinds, owned, strict=True):
        plain_kind = torch.nn.Parameter if is_parameter else torch.Tensor
        each.__class__ = kind if issubclass(kind, CodedTensor) else plain_kind
        vars(each).update(attributes)
    if isinstance(tensor, CodedTensor) and is_parameter:
        vars(tensor)["_is_param"] = True
    if gradient is not None:
        tensor.grad = gradient.to(tensor.device)
    return other


class _Kind(enum.Enum):
    READ = enum.auto()
    VIEW = enum.auto()
    WRITE = enum.auto()
    #: It has no gradient, and calls other operators, to which autocast must still apply.
    FUSED = enum.auto()
    #: It is defined by other operators, and arrives whole only in inference mode.
    COMPOSITE = enum.auto()
    #: The same, and autograd has already taken its result for a view.
    COMPOSITE_VIEW = enum.auto()


@functools.cache
def _kind_of(operator: Any) -> _Kind:
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    if operator.namespace == "aten" and has_kernel(_COMPOSITE) and not has_kernel("CPU"):
        return _Kind.COMPOSITE_VIEW if has_kernel("ADInplaceOrView") else _Kind.COMPOSITE
    if operator.name() in (
        "aten::_transformer_encoder_layer_fwd",
        "aten::_native_multi_head_attention",
    ):
        return _Kind.FUSED
    if operator._schema.is_mutable:
        return _Kind.WRITE
    return _Kind.VIEW if operator.is_view else _Kind.READ


def _dispatch(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    kind = _kind_of(operator)
    if kind is _Kind.COMPOSITE:
        # matmul chooses its kernel by requires_grad, which only the upper layers pass to a view.
        with torch.overrides.enable_reentrant_dispatch():
            return operator._op_dk(_COMPOSITE, *args, **kwargs)
    if kind is _Kind.COMPOSITE_VIEW:
        return operator._op_dk(_COMPOSITE, *args, **kwargs)
    if kind is _Kind.FUSED:
        args = [_read(value, operator, args) for value in args]
        with torch.overrides.enable_reentrant_dispatch(), torch.no_grad():
            return operator(*args, **kwargs)
    if kind is _Kind.WRITE:
        return _write(operator, args, kwargs)
    if kind is _Kind.VIEW and isinstance(args[0], CodedTensor):
        views = _view(operator, args, kwargs)
        if views is not None:
            return views
    if operator is _EMBEDDING and (rows := _looked_up(*args)) is not None:
        return rows
    return operator(
        *[_read(value, operator, args) for value in args],
        **{name: _read(value, operator, args) for name, value in kwargs.items()},
    )


def _looked_up(table: Any, ids: Any, *_: Any) -> torch.Tensor | None:
    weight = table._weight if isinstance(table, CodedTensor) else None
    # A dispatch mode that is still active here is a tracer, which must see the operator itself.
    if weight is None or weight.coded is None or torch._C._len_torch_dispatch_stack():
        return None
    return look_up(weight, ids) if _is_whole(table) else None


def _read(value: Any, operator: Any, args: Sequence[Any]) -> Any:
    if isinstance(value, (list, tuple)):
        return [_read(item, operator, args) for item in value]
    if not isinstance(value, CodedTensor):
        return value
    weight = value._weight
    if weight is None or weight.coded is None or weight.form.frames == 1:
        return value._decoded()
    return value._decoded(frames_chosen(operator, args, value, weight.form))


def _view(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """A view without its values, or None if it has to be made from the decoded weight."""
    base: CodedTensor = args[0]
    is_same = operator is _DETACH or operator is _ALIAS
    if is_same or (operator is _TRANSPOSE and base.dim() == 2):
        shape, stride = base.shape, base.stride()
        if not is_same:
            shape, stride = shape[::-1], stride[::-1]
        # nn.Parameter demands that detach() keep the class.
        kind = type(base) if is_same else CodedTensor
        view = base._view_as(kind, shape, stride, base.storage_offset(), base.dtype)
        view._fills_weight = base._fills_weight
        return view
    if base._weight is None or operator in (_aten._conj.default, _aten._neg_view.default):
        return None
    blank = torch.empty(base._weight_bytes, dtype=torch.uint8, device="meta")
    return tree_map_only(
        torch.Tensor,
        lambda v: base._view_as(CodedTensor, v.shape, v.stride(), v.storage_offset(), v.dtype),
        operator(base._view_in(blank), *args[1:], **kwargs),
    )


def _write(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    written = [
        leaf
        for position, formal in enumerate(operator._schema.arguments)
        if formal.alias_info is not None and formal.alias_info.is_write
        for leaf in tree_leaves(args[position] if position < len(args) else kwargs.get(formal.name))
        if isinstance(leaf, CodedTensor)
    ]
    copies: dict[Weight, torch.Tensor] = {}
    for view in written:
        weight = view._weight
        if weight is None or torch.Tag.inplace_view in operator.tags:
            raise Error(f"{operator} cannot change the offloaded weight {view._name} in this way")
        _refuse_lossy_write(weight)
        is_replaced = operator is _aten.copy_.default and _is_whole(view) and weight.raw is None
        if is_replaced and getattr(args[1], "_weight", None) is not weight:
            copies[weight] = torch.empty(view.nbytes, dtype=torch.uint8, device=view.device)
        elif weight not in copies:
            copies[weight] = weight.residency.read_verified(weight)

    stand_ins: dict[int, tuple[torch.Tensor, CodedTensor]] = {}

    def unwrap(view: CodedTensor) -> torch.Tensor:
        if view._weight not in copies:
            return view.plain() if copies else view._decoded()
        values = view._view_in(copies[view._weight])
        stand_ins[id(values)] = values, view
        return values

    plain_args, plain_kwargs = tree_map_only(CodedTensor, unwrap, (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    for values, view in stand_ins.values():
        if values.shape != view.shape:
            raise Error(f"{operator} cannot resize the offloaded weight {view._name}")
    for weight, data in copies.items():
        if weight.coded is not None:
            weight.residency.write(weight, data)
    return tree_map_only(torch.Tensor, lambda t: stand_ins.get(id(t), (t, t))[1], result)


def _is_whole(view: Any) -> bool:
    form = view._weight.form
    geometry = (view.dtype, view.shape, view.stride(), view.storage_offset())
    return geometry == (form.dtype, form.shape, form.stride, 0)


def _refuse_lossy_write(weight: Weight) -> None:
    if weight.coded is not None and weight.coded.codec.is_lossy:
        raise Error(
            f"the weight {weight.name} is held in the lossy {weight.coded.codec.spec}, and each "
            "write would add to its error; write before offload_weights, or after detach()"
        )
