"""A digest of each of a model's weights, wherever it is kept and however it is packed.

Hashing a model takes seconds, so digests are cached. But writes through `.data`, by fused
optimisers or under inference_mode change no version counter. So every call takes a quick checksum
of all the values, which costs about as much as decoding one token, and rehashes whatever has
changed.
"""

import functools
import hashlib
import math
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import torch

from .. import _native
from .._native import Error
from .._torch import memory_order
from ..torch._accelerate import accelerate_hooks
from ..torch._weights.tensor import CodedTensor
from ._model import Model, parameters_of

_PIECE_VALUES = 1 << 23
# A tensor without usable rows, such as packed 4-bit weights, is cut into rows if it has more 64-bit
# words than this.
_MOST_SINGLE_WORDS = 1 << 16


@dataclass(frozen=True)
class Weight:
    name: str
    digest: bytes
    #: The id() of a parameter or buffer, which tied weights share. None for other entries of a
    #: state dict, such as packed weights.
    registered: int | None


@dataclass(frozen=True)
class _Source:
    name: str
    #: Offloaded weights are read one at a time, when they are needed.
    read: Callable[[], Any]
    registered: int | None


#: For each weight's name: its checksums, and its digest for each dtype that it was rounded to.
_Known = dict[str, tuple[list[Any], dict[torch.dtype | None, bytes]]]
_known: "weakref.WeakKeyDictionary[torch.nn.Module, _Known]" = weakref.WeakKeyDictionary()


def weights_of(model: Model, rounded_to: torch.dtype | None = None) -> list[Weight]:
    """The weights' digests, in the model's order. They depend on values, not on dtype or device."""
    sources = list(_sources(model))
    before, now = _known.get(model, {}), {}
    with torch.no_grad():
        for source, sums in zip(sources, _checksums(sources), strict=True):
            known = before.get(source.name)
            now[source.name] = known if known and known[0] == sums else (sums, {})
    if stale := [source for source in sources if rounded_to not in now[source.name][1]]:
        with ThreadPoolExecutor(min(torch.get_num_threads(), 8)) as pool:
            digests = pool.map(lambda source: _digest(source.read(), rounded_to), stale)
            for source, digest in zip(stale, digests, strict=True):
                now[source.name][1][rounded_to] = digest
    _known[model] = now
    return [Weight(s.name, now[s.name][1][rounded_to], s.registered) for s in sources]


def meshes_of(model: Model) -> list[Any]:
    """The device meshes over which any of its weights are sharded."""
    found = (getattr(weight, "device_mesh", None) for weight in parameters_of(model))
    return list(dict.fromkeys(mesh for mesh in found if mesh is not None))


def lossy_wires_of(model: Model) -> list[str]:
    """The lossy codecs of the process groups over which it is sharded."""
    if "widelane.distributed" not in sys.modules:
        return []
    groups = (group for mesh in meshes_of(model) for group in mesh.get_all_groups())
    return sorted({spec for group in groups for spec in getattr(group, "lossy_codecs", ())})


def _sources(model: Model) -> Iterator[_Source]:
    offloaded: list[tuple[str, Any]] = []
    for path, module in model.named_modules():
        prefix = f"{path}." if path else ""
        maps = (getattr(hook, "weights_map", None) for hook in accelerate_hooks(module))
        offloaded += [(prefix, weights) for weights in maps if weights is not None]
        registered = module._parameters | module._buffers
        for name, tensor in registered.items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                yield _Source(prefix + name, _reader(prefix + name, tensor, offloaded), id(tensor))
        for name, value in _saved_entries(module).items():
            if name not in registered:
                yield _Source(prefix + name, _reader(prefix + name, value, offloaded), None)


def _saved_entries(module: torch.nn.Module) -> dict[str, Any]:
    """The state dict of a module that writes its own, as quantised layers do."""
    entries: dict[str, Any] = {}
    kind, plain = type(module), torch.nn.Module
    if (
        kind._save_to_state_dict is not plain._save_to_state_dict
        or kind.get_extra_state is not plain.get_extra_state
    ):
        module._save_to_state_dict(entries, "", True)
    return entries


def _reader(name: str, value: Any, offloaded: list[tuple[str, Any]]) -> Callable[[], Any]:
    if not (isinstance(value, torch.Tensor) and value.is_meta):
        return lambda: value
    for prefix, weights in reversed(offloaded):
        if name.startswith(prefix):
            return functools.partial(_read_offloaded, weights, name[len(prefix) :], value.dtype)
    raise Error(f"the model's identity needs its weights, and {name} is on the meta device")


def _read_offloaded(weights: Any, name: str, dtype: torch.dtype) -> Any:
    return weights[name].to(dtype)


def _parts(value: Any) -> Iterator[torch.Tensor | str]:
    """The dense tensors and the plain facts that make up an entry of a state dict."""
    if isinstance(value, (list, tuple)):
        for inner in value:
            yield from _parts(inner)
    elif isinstance(value, dict):
        yield from _parts(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, torch.ScriptObject):
        yield from _parts(value.__getstate__())
    elif not isinstance(value, torch.Tensor):
        yield str(value)
    elif isinstance(value, CodedTensor):
        yield value
    elif hasattr(value, "__tensor_flatten__"):
        yield f"{type(value).__name__} {list(value.shape)}"
        inner = (getattr(value, name) for name in value.__tensor_flatten__()[0])
        yield from _parts([tensor for tensor in inner if isinstance(tensor, torch.Tensor)])
    elif value.is_quantized:
        yield from _parts([value.int_repr(), value.dequantize()])
    elif value.layout != torch.strided:
        yield value.detach().to_dense()
    elif type(value) in (torch.Tensor, torch.nn.Parameter):
        yield value.detach()
    else:
        yield from _subclass_parts(value)


def _subclass_parts(tensor: torch.Tensor) -> Iterator[torch.Tensor | str]:
    """A subclass may have values of its own, tensors among its attributes, or both."""
    held = [value for _, value in sorted(vars(tensor).items()) if isinstance(value, torch.Tensor)]
    is_wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    if is_wrapper and not held:
        raise Error(f"the values of a weight of the class {type(tensor).__name__} cannot be read")
    if not is_wrapper:
        yield tensor.as_subclass(torch.Tensor).detach()
    yield from _parts([inner for inner in held if inner is not tensor])


def _checksums(sources: list[_Source]) -> list[list[Any]]:
    """A quick checksum of each source. A GPU's are fetched together, with one synchronisation."""
    found: list[list[Any]] = []
    queued: dict[torch.device, list[tuple[list[Any], torch.Tensor]]] = defaultdict(list)
    shared: dict[int, list[Any]] = {}
    for source in sources:
        if source.registered in shared:
            found.append(shared[source.registered])
            continue
        sums: list[Any] = []
        found.append(sums)
        if source.registered is not None:
            shared[source.registered] = sums
        for part in _parts(source.read()):
            if isinstance(part, str):
                sums.append(part)
                continue
            sums.append((part.shape, part.stride(), part.dtype))
            if isinstance(part, CodedTensor):
                # Every write to it is counted, so its values need not cross the link again.
                sums.append(part.revision())
            elif part.numel() and part.is_cpu:
                sums.append(_native.checksum(_bytes_of(part).numpy().data))
            elif part.numel():
                queued[part.device].append((sums, _checksum_on_device(part)))
    for waiting in queued.values():
        totals = torch.stack([total for _, total in waiting]).tolist()
        for (sums, _), total in zip(waiting, totals, strict=True):
            sums.append(total)
    return found


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    if not tensor.is_contiguous():
        tensor = tensor.permute(memory_order(tensor))
    return tensor.resolve_conj().resolve_neg().contiguous().view(-1).view(torch.uint8)


def _checksum_on_device(tensor: torch.Tensor) -> torch.Tensor:
    """Sums each row's 64-bit words, and then weights the sums by their position, modulo 2^64."""
    data = _bytes_of(tensor)
    if len(data) % 8 or data.storage_offset() % 8:
        data = torch.nn.functional.pad(data, (0, 8 - len(data) % 8))
    words = data.view(torch.int64)
    row = tensor.shape[-1] * tensor.itemsize // 8 if tensor.dim() > 1 else 0
    if row > 1 and len(words) % row == 0:
        words = words.view(-1, row).sum(1)
    elif len(words) > _MOST_SINGLE_WORDS:
        words = words.view(-1, math.gcd(len(words), 256)).sum(1)
    halves = words.view(torch.int32)
    odd = torch.arange(1, 2 * len(halves), 2, device=halves.device)
    return odd.mul_(halves).sum()


def _digest(value: Any, rounded_to: torch.dtype | None) -> bytes:
    digest = hashlib.sha256()
    for part in _parts(value):
        if isinstance(part, str):
            digest.update(part.encode())
            continue
        digest.update(repr(tuple(part.shape)).encode())
        values = part.plain("cpu") if isinstance(part, CodedTensor) else part
        for piece in values.reshape(-1).split(_PIECE_VALUES):
            canonical = _narrowest(piece, rounded_to).cpu()
            digest.update(str(canonical.dtype).encode())
            digest.update(_bytes_of(canonical).numpy().data)
    return digest.digest()


def _narrowest(values: torch.Tensor, rounded_to: torch.dtype | None) -> torch.Tensor:
    if not values.is_floating_point() or values.itemsize == 1:
        return values
    values = values.to(rounded_to or values.dtype)
    for dtype in (torch.bfloat16, torch.float32):
        narrow = values.to(dtype)
        if narrow is values or torch.equal(narrow.to(values.dtype), values):
            return narrow
    return values
