"""The adapter for torch. Each attribute of a tensor costs some 60 ns, so none is read twice."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from . import _memory, _native
from ._arguments import CPU, parse_stream
from ._native import Codec, Error, View

NAME = "torch"
#: Below this, an adapter's plain copy is over before a codec would start.
LEAST_CODED_BYTES = 64 << 10

_AUTO = Codec.parse("auto", -1)
_HOST = torch.device("cpu")


class OutOfMemoryError(_native.OutOfMemoryError, torch.OutOfMemoryError):
    """What Widelane raises once torch is in use, so that a handler for either type catches it."""


_native.raise_out_of_memory_as(OutOfMemoryError)
# Torch's allocator cannot be called before torch has initialised CUDA.
torch.cuda._lazy_call(_memory.offer_torch_allocator)


def _known_dtypes() -> dict[torch.dtype, int]:
    known = {}
    for dtype in {value for value in vars(torch).values() if isinstance(value, torch.dtype)}:
        try:
            known[dtype] = _native.parse_dtype(str(dtype).removeprefix("torch."))
        except Error:
            continue
    return known


_NUMBERS = _known_dtypes()
_DTYPES = {number: dtype for dtype, number in _NUMBERS.items()}
DTYPES = frozenset(_NUMBERS)
#: The dtypes that every lossy codec takes. The adapters leave all others exact.
LOSSY_DTYPES = tuple(_DTYPES[n] for n in sorted(_DTYPES) if _native.takes_every_lossy_codec(n))

# The public way builds a Stream object, which takes longer than a small transfer.
_raw_stream: Callable[[int], int] = getattr(
    torch._C,
    "_cuda_getCurrentRawStream",
    lambda device: torch.cuda.current_stream(device).cuda_stream,
)

# GPUs that have had a non-blocking plain copy, of which the library knows nothing.
_copying: set[int] = set()


@functools.cache
def torch_device(device: int) -> torch.device:
    return torch.device(_native.device_name(device))


def device_of(array: torch.Tensor) -> int:
    if array.layout is torch.strided and array.dtype in _NUMBERS and not array.is_nested:
        if array.is_cuda:
            return array.get_device()
        if array.is_cpu:
            return CPU
        raise Error(f"the tensor is on the {array.device.type} device, not the CPU or a CUDA GPU")
    if array.is_nested:
        raise Error("nested tensors are not supported: pass their parts, from .unbind()")
    if array.layout is not torch.strided:
        raise Error(f"{array.layout} tensors are not supported: call .to_dense() first")
    if array.is_quantized:
        raise Error("quantized tensors are not supported: pass .int_repr() or .dequantize()")
    raise Error(f"unsupported dtype {array.dtype}: view it as an integer type of the same size")


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether the codecs can read it, and a copy of its values is all there is to it."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return False
    try:
        device_of(tensor)
    except Error:
        return False
    return True


def current_stream(device: int) -> int:
    return 0 if device == CPU else _raw_stream(device)


def is_pinned(array: torch.Tensor) -> bool:
    return array.is_pinned()


def view(array: torch.Tensor, device: int, stream: int, may_copy: bool) -> View:
    if array.is_conj() or array.is_neg():
        if not may_copy:
            raise Error("a lazily conjugated or negated tensor needs .resolve_conj().resolve_neg()")
        array = array.detach().resolve_conj().resolve_neg()
    address = array.data_ptr()
    # A storage that was freed, as FSDP does, leaves its views at their offsets from null.
    if address in (0, array.storage_offset() * array.itemsize) and array.numel():
        raise Error(f"this {type(array).__name__} has no memory of its own to read or write")
    return View(address, _NUMBERS[array.dtype], array.shape, array.stride(), device, array, True)


def view_in_place(array: torch.Tensor) -> View:
    return view(array, device_of(array), 0, False)


def dtype_of(number: int) -> torch.dtype:
    if number not in _DTYPES:
        raise Error(f"torch {torch.__version__} has no {_native.dtype_name(number)}")
    return _DTYPES[number]


def number_of(dtype: torch.dtype) -> int:
    return _NUMBERS[dtype]


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Its axes, from the one with the largest stride to the one with the smallest."""
    return sorted(range(tensor.dim()), key=tensor.stride, reverse=True)


def empty(
    dtype: int, shape: tuple[int, ...], device: int, pinned: bool = False
) -> tuple[torch.Tensor, int]:
    # By keyword, torch parses the size a microsecond sooner.
    array = torch.empty(
        size=shape, dtype=dtype_of(dtype), device=torch_device(device), pin_memory=pinned
    )
    return array, array.data_ptr()


def note_use(array: torch.Tensor, stream: Any) -> None:
    if not array.is_cuda:
        return
    if stream is None:
        stream = torch.cuda.current_stream(array.device)
    elif not isinstance(stream, torch.Stream):
        stream = torch.cuda.ExternalStream(parse_stream(stream), array.device)
    array.record_stream(stream)


def move(array: torch.Tensor, target: int, codec: Codec, non_blocking: bool) -> torch.Tensor:
    source = device_of(array)
    if source == target and codec.is_auto:
        return array
    if array.requires_grad and torch.is_grad_enabled():
        tracked: torch.Tensor = _Move.apply(array, source, target, codec, non_blocking)  # type: ignore[no-untyped-call]
        return tracked
    return carry(array, source, target, codec, non_blocking)


def carry(
    array: torch.Tensor,
    source: int,
    target: int,
    codec: Codec,
    non_blocking: bool,
    watch: Callable[[_native.Transfer], None] | None = None,
) -> torch.Tensor:
    """Always a copy, of which autograd knows nothing. A non-blocking one is shown to `watch`."""
    if (source == CPU) != (target == CPU) and (codec.is_auto or codec.is_raw):
        # The CPU codes more slowly than the link carries, so nothing beats a plain copy.
        if non_blocking:
            _copying.add(max(source, target))
            # Torch would apply a lazy conjugation or negation before the values have arrived.
            array = array.resolve_conj().resolve_neg()
        if source == CPU:
            return array.to(torch_device(target), non_blocking=non_blocking)
        return torch.empty_like(array, device=_HOST, pin_memory=True).copy_(array, non_blocking)

    pinned = target == CPU and source != CPU
    result = torch.empty_like(array, device=torch_device(target), pin_memory=pinned)
    source_stream, target_stream = current_stream(source), current_stream(target)
    read, written = (
        view(array, source, source_stream, True),
        view(result, target, target_stream, False),
    )
    if non_blocking and watch is not None:
        transfer = _native.move_async(
            None, [read], [written], [codec], source_stream, target_stream
        )
        transfer.wait_on(target, target_stream)
        watch(transfer)
    else:
        _native.move(read, written, codec, source_stream, target_stream, non_blocking)
    if non_blocking and source != CPU:
        # The source may have been allocated on another stream, which would reuse it too early.
        note_use(array, None)
    return result


def copy_by_torch(array: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`.to()` for what the link does not carry.

    Between two GPUs it goes through the host, as torch would take a peer path that corrupts data.
    """
    if array.is_cuda and device.type == "cuda" and array.device != device:
        array = array.to(_HOST)
    return array.to(device)


def wait_for_copies() -> None:
    for device in tuple(_copying):
        torch.cuda.synchronize(device)


class _Move(torch.autograd.Function):
    """The gradient goes back exactly, whatever the codec did on the way out."""

    @staticmethod
    def forward(
        ctx: Any, array: torch.Tensor, source: int, target: int, codec: Codec, non_blocking: bool
    ) -> torch.Tensor:
        ctx.source = source
        return move(array, target, codec, non_blocking)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        if gradient.layout is not torch.strided:
            return copy_by_torch(gradient, torch_device(ctx.source)), None, None, None, None
        return move(gradient, ctx.source, _AUTO, False), None, None, None, None
