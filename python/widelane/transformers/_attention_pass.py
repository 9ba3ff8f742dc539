"""One forward pass with attention on workers, and the checks on each of its attention calls.

Workers compute causal softmax attention, with padding and a sliding window, over exactly the keys
and values that a layer has cached. A call that asks for anything else is refused.
"""

import contextlib
import inspect
import threading
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from transformers import AttentionInterface, AttentionMaskInterface, masking_utils
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from .._native import Error
from .._torch import LOSSY_DTYPES
from ..attention._pool import WorkerPool
from ._attended import AttendedLayer, Waiter

_NAME = "widelane"
# Keywords of an attention call that `Pass.attend` handles, or that do not affect the result.
_UNDERSTOOD = {
    "scaling",
    "sliding_window",
    "is_causal",
    "position_ids",
    "cache_position",
    "use_cache",
    "deterministic",
    "kernel_options",
    "output_attentions",
    "output_hidden_states",
    "output_router_logits",
}
# How error messages describe unsupported keywords. Any other is refused under its own name.
_FEATURES = {
    "dropout": "dropout",
    "softcap": "soft caps",
    "s_aux": "sinks",
    "position_bias": "a position bias",
    "alibi": "ALiBi",
    "cu_seq_lens_q": "packed sequences",
}

#: A callback that receives the module, queries, keys and scale of each attention call.
Observer = Callable[[torch.nn.Module, torch.Tensor, torch.Tensor, float], None]


@dataclass(frozen=True)
class PassConfig:
    """What all the passes of one attached model have in common."""

    model_name: str
    pool: WorkerPool
    is_lossy: bool
    observer: Observer | None = None


@dataclass(frozen=True)
class _Mask:
    """Describes a mask, and is passed through the model in place of the [queries, keys] tensor."""

    #: Whether the mask is causal, apart from a window and padding. Another mask is refused only
    #: when it is used, because models may build one and not use it.
    is_causal: bool
    window: int | None
    #: [rows, columns] on the host, or None without padding.
    is_real: torch.Tensor | None


@dataclass(frozen=True)
class _Update:
    layer: AttendedLayer
    length_before: int
    keys: torch.Tensor
    values: torch.Tensor


class Pass:
    def __init__(self, pass_config: PassConfig, back_end: str, arguments: Collection[str]) -> None:
        """`back_end` names the model's own attention, and `arguments` its decoder's arguments."""
        self._pass_config, self._back_end, self._arguments = pass_config, back_end, arguments
        self._update: _Update | None = None
        self.wait: Waiter | None = None
        #: Once attention has run, the cache can no longer be restored to its state before the pass.
        self.has_attended = False

    def note_update(self, layer: AttendedLayer, keys: torch.Tensor, values: torch.Tensor) -> None:
        if layer.pool is not self._pass_config.pool:
            raise Error("this cache's keys and values are on the workers of another attachment")
        self.check_attended()
        self._update = _Update(layer, layer.get_seq_length(), keys, values)

    def check_attended(self) -> None:
        """Raises if a cache update was not followed by a call of `attend`.

        That layer computed attention itself, and so saw only the new tokens.
        """
        if self._update is not None:
            raise Error(
                f"{self._pass_config.model_name} does not use transformers' attention interface in "
                "every layer"
            )

    def undo_update(self) -> None:
        if self._update is not None:
            layer = self._update.layer
            layer.crop(self._update.length_before - layer.get_seq_length())
            if layer.get_seq_length() == 0:
                layer.reset()

    def mask(self, function: Any, padding: Any, columns: int, window: int | None) -> _Mask:
        causal: Any = masking_utils.causal_mask_function
        if window is not None:
            causal = masking_utils.sliding_window_causal_mask_function(window)
        if not _is_same_function(function, causal):
            return _Mask(False, None, None)
        if padding is not None:
            # transformers hides the columns that a short mask leaves out.
            padding = torch.nn.functional.pad(padding, (0, columns - padding.shape[1]))
        if padding is None or bool(padding.all()):
            return _Mask(True, window, None)
        return _Mask(True, window, padding.bool().cpu())

    def attend(
        self,
        module: torch.nn.Module,
        queries: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        mask: Any,
        options: dict[str, Any],
    ) -> torch.Tensor:
        self._check_options(module, options)
        layer = self._layer_of(queries, keys, values)
        mask = self._causal(mask, layer.get_seq_length() == queries.shape[2], queries.shape[2])
        window = mask.window
        if "flash" in self._back_end:
            # FlashAttention reads the window and packed sequences from keywords, not from the mask.
            window = options.get("sliding_window")
            if mask.is_real is None and _is_packed(options.get("position_ids")):
                raise self._refusal("packed sequences")
        if not self.has_attended and not layer.has_padding(mask.is_real):
            raise Error(
                "attention_mask has changed for tokens that are on the workers: it must go on "
                "hiding the same ones"
            )
        scale = options.get("scaling")
        if scale is None:
            scale = queries.shape[-1] ** -0.5
        if self._pass_config.observer is not None:
            self._pass_config.observer(module, queries, keys, scale)
        self._update, self.has_attended, layer.window = None, True, window
        return layer.attend(queries, mask.is_real, scale, self.wait)

    def _check_options(self, module: torch.nn.Module, options: dict[str, Any]) -> None:
        for name, value in options.items():
            if name in _UNDERSTOOD or value is None or (name == "dropout" and value == 0):
                continue
            if name in _FEATURES or not self._is_only_passed_on(name):
                raise self._refusal(_FEATURES.get(name, f"the argument {name!r}"))
        is_causal = options.get("is_causal")
        if is_causal is None:
            is_causal = getattr(module, "is_causal", True)
        # Eager attention follows its mask alone, and is the only one that returns its weights.
        if self._back_end != "eager" and not is_causal:
            raise self._refusal("queries that see later tokens (is_causal=False)")
        if self._back_end == "eager" and options.get("output_attentions"):
            raise self._refusal("to return its weights (output_attentions=True)")

    def _is_only_passed_on(self, name: str) -> bool:
        """Whether the decoder merely forwards this argument, and its attention ignores it."""
        own = AttentionInterface().get(self._back_end, sdpa_attention_forward)
        return name in self._arguments and name not in inspect.signature(own).parameters

    def _layer_of(
        self, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
    ) -> AttendedLayer:
        update = self._update
        if update is None:
            raise self._refusal("keys that layers share, that are used twice or are not cached")
        if not all(
            given is cached or torch.equal(given, cached)
            for given, cached in ((keys, update.keys), (values, update.values))
        ):
            raise self._refusal("keys or values that change after they are cached")
        if queries.shape[2] != keys.shape[2]:
            raise self._refusal("more or fewer queries than new keys")
        channels = keys.shape[3]
        is_unfit = channels > 512 or (self._pass_config.is_lossy and channels % 64)
        if is_unfit or keys.dtype not in LOSSY_DTYPES:
            raise Error(
                "workers take 16- or 32-bit heads of up to 512, under fixed a multiple of 64, "
                f"not {channels} of {keys.dtype}"
            )
        return update.layer

    def _causal(self, mask: Any, is_first_pass: bool, count: int) -> _Mask:
        if mask is None and (count == 1 or (is_first_pass and self._back_end != "eager")):
            # In exactly these cases, transformers' back ends are causal without a mask.
            return _Mask(True, None, None)
        if not isinstance(mask, _Mask):
            raise self._refusal("no mask, or one of the model's own making")
        if not mask.is_causal:
            raise self._refusal("a mask that is not plainly causal, as one that shows later tokens")
        return mask

    def _refusal(self, feature: str) -> Error:
        name = self._pass_config.model_name
        return Error(f"{name}'s attention has {feature}, which workers do not compute")


def _is_same_function(first: Any, second: Any) -> bool:
    """Compares two mask functions. They are closures, so their code and contents are compared."""
    if inspect.isfunction(first) and inspect.isfunction(second):
        contents = [
            tuple(cell.cell_contents for cell in function.__closure__ or ())
            for function in (first, second)
        ]
        return first.__code__ is second.__code__ and _is_same_function(*contents)
    if isinstance(first, tuple) and isinstance(second, tuple):
        return len(first) == len(second) and all(map(_is_same_function, first, second))
    return isinstance(first, int) and isinstance(second, int) and first == second


def _is_packed(positions: torch.Tensor | None) -> bool:
    if positions is None or positions.shape[:-1] != (1,) or positions.shape[1] == 1:
        return False
    return bool((positions.diff() != 1).any())


class _Thread(threading.local):
    current: Pass | None = None


_thread = _Thread()


@contextlib.contextmanager
def running(current: Pass | None) -> Iterator[None]:
    before, _thread.current = _thread.current, current
    try:
        yield
    finally:
        _thread.current = before


@contextlib.contextmanager
def rerouting(config: Any) -> Iterator[None]:
    """Routes attention calls and masks to this module, for all modules that use `config`."""
    before, config._attn_implementation_internal = config._attn_implementation_internal, _NAME
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def note_update(layer: AttendedLayer, keys: torch.Tensor, values: torch.Tensor) -> None:
    if _thread.current is None:
        raise Error(
            "this cache's keys and values are on workers, so it serves only the model that "
            "offload_attention is attached to, until that is detached"
        )
    _thread.current.note_update(layer, keys, values)


def _attention(
    module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any
) -> tuple[torch.Tensor, None]:
    if _thread.current is None:
        # This module shares the config, and runs outside the decoder's pass.
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    outputs = _thread.current.attend(module, query, key, value, attention_mask, options)
    return outputs.transpose(1, 2).contiguous(), None


def _mask(**arguments: Any) -> Any:
    if _thread.current is None:
        return masking_utils.sdpa_mask(**arguments)
    return _thread.current.mask(
        arguments["mask_function"],
        arguments.get("attention_mask"),
        arguments["kv_offset"] + arguments["kv_length"],
        arguments.get("local_size"),
    )


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, _mask)
