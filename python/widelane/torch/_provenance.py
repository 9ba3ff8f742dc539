"""Tells a model's hidden states from its other tensors by how each was computed.

Masks, rotary tables, position biases and time steps are never multiplied by weights. Router logits
and embeddings of time or position are, so the result of such a product counts only as a projection
at first. It becomes a hidden state when it is added to a tensor that it was computed from (a
residual connection), or passes through a norm or an activation function. The result of any operator
not named here is unknown.
"""

import enum
import itertools
import weakref
from typing import NamedTuple

import torch

from ._operators import Operator, OperatorMode, storage_of


class Kind(enum.IntEnum):
    #: A weight, a buffer, or a tensor that is computed from those and from constants alone.
    FIXED = 0
    UNKNOWN = 1
    PROJECTION = 2
    HIDDEN = 3


def _names(words: str) -> frozenset[str]:
    return frozenset(words.split())


_PRODUCTS = _names(
    "mm addmm bmm baddbmm _addmm_activation _grouped_mm _scaled_mm convolution _convolution "
    "embedding _embedding_bag mkldnn_rnn_layer _cudnn_rnn _native_multi_head_attention"
)
_ACTIVATIONS = _names(
    "relu gelu silu mish elu celu leaky_relu hardtanh hardswish _prelu_kernel glu"
)
_NORMS = ("layer_norm", "group_norm", "batch_norm", "rms_norm")
# The result takes the highest kind among the operands that are as large as it.
_ARITHMETIC = _names("add sub mul addcmul lerp where")
# The result has the kind of the first operand.
_PRESERVING = _names(
    "_to_copy clone neg div tanh clamp clamp_min clamp_max masked_fill masked_scatter nan_to_num "
    "native_dropout constant_pad_nd roll flip repeat index index_select gather pixel_shuffle "
    "pixel_unshuffle"
)
_RESAMPLING = ("pool", "upsample")
# The results of these only weight other values, so they drop their ancestors: a later sum with
# their input is not a residual connection.
_GATES = _names("_softmax _safe_softmax _log_softmax sigmoid softplus exp topk sort")


class _Origin(NamedTuple):
    kind: Kind
    dtype: torch.dtype
    #: Each tensor gets one bit. `ancestors` is the set of bits of all that it was computed from.
    bit: int = 0
    ancestors: int = 0
    #: The ancestors that went through a product on the way to this tensor.
    projected: int = 0


class Provenance(OperatorMode):
    """While it is entered, it notes the kind of every tensor that torch computes."""

    def __init__(self, model: torch.nn.Module, inputs: list[torch.Tensor]) -> None:
        super().__init__()
        self._origins: weakref.WeakKeyDictionary[torch.UntypedStorage, _Origin]
        self._origins = weakref.WeakKeyDictionary()
        self._bits = (1 << place for place in itertools.count())
        for tensor in itertools.chain(model.parameters(), model.buffers()):
            self._note(tensor, Kind.FIXED)
        for tensor in inputs:
            self._origin_of(tensor)
        self._has_compiled_parts = any(map(_is_compiled, model.modules()))

    def kind_of(self, tensor: torch.Tensor) -> Kind:
        """The tensor's kind. A compiled block is opaque, so its outputs count as projections."""
        storage = storage_of(tensor)
        is_unseen = storage is not None and storage not in self._origins
        if self._has_compiled_parts and is_unseen:
            return Kind.PROJECTION
        return self._origin_of(tensor).kind

    def note_copy(self, original: torch.Tensor, copy: torch.Tensor) -> None:
        """Gives a copy its original's kind. The link fills the copy without any torch operator."""
        if (storage := storage_of(copy)) is not None:
            self._origins[storage] = self._origin_of(original)

    def after(self, operator: Operator, outputs: list[torch.Tensor]) -> None:
        origins = [self._origin_of(tensor) for tensor in operator.inputs]
        ancestors = projected = 0
        if operator.name not in _GATES:
            for origin in origins:
                ancestors |= origin.bit | origin.ancestors
                projected |= origin.projected
        if operator.name in _PRODUCTS or "attention" in operator.name:
            projected = ancestors
        # Memory that is merely allocated may be filled by a kernel that torch does not see.
        is_fixed = "empty" not in operator.name and not any(origin.kind for origin in origins)
        for number, output in enumerate(outputs):
            kind = Kind.UNKNOWN
            if is_fixed:
                kind = Kind.FIXED
            elif number == 0 and origins and output.is_floating_point():
                kind = max(_kind_after(operator, origins, output), kind)
            if any(output is tensor for tensor in operator.written) and _is_part(output):
                rest = self._origin_of(output).kind
                kind = max(min(kind, rest), min(max(kind, rest), Kind.UNKNOWN))
            self._note(output, kind, ancestors, projected)

    def _note(self, tensor: torch.Tensor, kind: Kind, *history: int) -> _Origin:
        origin = _Origin(kind, tensor.dtype, next(self._bits) if kind else 0, *history)
        if (storage := storage_of(tensor)) is not None:
            self._origins[storage] = origin
        return origin

    def _origin_of(self, tensor: torch.Tensor) -> _Origin:
        if isinstance(tensor, torch.nn.Parameter):
            return _Origin(Kind.FIXED, tensor.dtype)
        storage = storage_of(tensor)
        if storage is None or storage not in self._origins:
            is_weight = isinstance(tensor._base, torch.nn.Parameter)
            return self._note(tensor, Kind.FIXED if is_weight else Kind.UNKNOWN)
        origin = self._origins[storage]
        if origin.dtype != tensor.dtype:
            return origin._replace(kind=min(origin.kind, Kind.UNKNOWN))
        return origin


def _is_compiled(module: torch.nn.Module) -> bool:
    is_wrapper = hasattr(module.forward, "_torchdynamo_orig_callable")
    return is_wrapper or module._compiled_call_impl is not None


def _is_part(tensor: torch.Tensor) -> bool:
    storage = storage_of(tensor)
    return storage is not None and tensor.nbytes < storage.nbytes()


def _kind_after(operator: Operator, origins: list[_Origin], output: torch.Tensor) -> Kind:
    name, kinds = operator.name, [origin.kind for origin in origins]
    if name in _PRODUCTS:
        if name in ("addmm", "baddbmm"):
            kinds = kinds[1:]
        # Attention's probabilities times its values are a projection, but its scores are not.
        mixes_values = kinds[0] == Kind.UNKNOWN and kinds[-1] >= Kind.PROJECTION
        return Kind.PROJECTION if Kind.FIXED in kinds or mixes_values else Kind.UNKNOWN
    if name.startswith(("_scaled_dot_product", "flex_attention")):
        return min(kinds[2], Kind.PROJECTION)
    if name == "_transformer_encoder_layer_fwd":
        return Kind.HIDDEN
    if name in _ACTIVATIONS or any(norm in name for norm in _NORMS):
        return Kind.HIDDEN if kinds[0] >= Kind.PROJECTION else Kind.UNKNOWN
    if name in _ARITHMETIC:
        sizes = (tensor.numel() for tensor in operator.inputs)
        whole = [o for o, size in zip(origins, sizes, strict=True) if size == output.numel()]
        if name in ("add", "addcmul") and any(
            branch.kind == Kind.PROJECTION and branch.projected & skip.bit
            for branch, skip in itertools.permutations(whole, 2)
        ):
            return Kind.HIDDEN
        return max((origin.kind for origin in whole), default=Kind.UNKNOWN)
    if name in _PRESERVING or any(word in name for word in _RESAMPLING):
        return kinds[0]
    if name in ("cat", "stack"):
        return min(kinds)
    if name == "copy":
        return kinds[1]
    return Kind.UNKNOWN
