"""Counts and times the tensors that a program moves, and keeps samples of them.

It synchronises around each transfer, so the observed run is slower than a normal one.
"""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import GradBucket
from torch.overrides import TorchFunctionMode

from .._torch import LEAST_CODED_BYTES, LOSSY_DTYPES
from ..torch._split import weight_bytes
from ..torch._watcher import destination
from .attention import queries_per_head, try_attention
from .calls import Call, is_unhooked_ddp
from .kinds import CACHES
from .patches import around, when_imported
from .trials import sample_of, try_codec

_MOST_SAMPLES, _MOST_SITES = 4, 256


def synchronize_gpus() -> None:
    if torch.cuda.is_initialized():
        for device in range(torch.cuda.device_count()):
            if torch._C._cuda_hasPrimaryContext(device):  # type: ignore[attr-defined]
                torch.cuda.synchronize(device)


@dataclass
class _Site:
    calls: int = 0
    bytes: int = 0
    seconds: float = 0
    #: The same totals, for only the tensors that are large enough to code.
    large_calls: int = 0
    large_bytes: int = 0
    large_seconds: float = 0
    #: The peak size of a KV cache.
    held_bytes: int = 0
    samples: list[tuple[torch.Tensor, torch.device]] = field(default_factory=list)

    def add(self, tensor: torch.Tensor, seconds: float, is_worth_sampling: bool = True) -> None:
        self.calls += 1
        self.bytes += tensor.nbytes
        self.seconds += seconds
        if tensor.nbytes < LEAST_CODED_BYTES:
            return
        self.large_calls += 1
        self.large_bytes += tensor.nbytes
        self.large_seconds += seconds
        # Sample the 1st, 2nd, 4th, 8th tensor and so on, and keep the last few samples.
        if is_worth_sampling and self.large_calls.bit_count() == 1:
            self.samples = [*self.samples[1 - _MOST_SAMPLES :], (sample_of(tensor), tensor.device)]


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.modules: list[torch.nn.Module] = []
        #: If set, every copy counts as this kind of traffic. "pilot" marks the observer's own
        #: copies, which are not counted.
        self.claim = ""


class Observer(TorchFunctionMode):
    def __init__(self, codecs: list[str]) -> None:
        super().__init__()
        self._codecs, self._thread = codecs, _ThreadState()
        self._sites: dict[tuple[str, str], _Site] = {}
        self._names: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._weight_bytes = self._group = 0
        #: The cache updates after each layer's first, and the bytes of KV that they attended over.
        self._steps = self._attended_bytes = 0
        self._all_reduce = dist.all_reduce
        self._held: weakref.WeakKeyDictionary[Any, dict[int, int]] = weakref.WeakKeyDictionary()
        around(torch.autograd.graph.save_on_cpu, "__init__", self._save_on_cpu)
        when_imported("transformers.cache_utils", lambda m: around(m.Cache, "update", self._update))
        TorchFunctionMode.__enter__(self)

    def findings(self) -> dict[str, Any]:
        with self._claiming("pilot"):
            sites = [
                vars(site)
                | {"kind": kind, "place": place, "samples": len(site.samples)}
                | {"trials": {c: try_codec(c, site.samples, kind) for c in self._codecs}}
                | {"attention": self._attention_seconds(site) if kind in CACHES else {}}
                for (kind, place), site in self._sites.items()
            ]
        return {"sites": sites, "weight_bytes": self._weight_bytes}

    def _attention_seconds(self, site: _Site) -> dict[str, float]:
        """Estimates, for each codec, how long attention on workers would take over the run."""
        return {
            codec: self._steps * trial["call_seconds"]
            + self._attended_bytes * trial["byte_seconds"]
            for codec in self._codecs
            if (trial := try_attention(codec, site.samples, self._group))
        }

    @contextlib.contextmanager
    def calling(self, module: torch.nn.Module, is_outermost: bool) -> Iterator[None]:
        if is_outermost and module not in self._names:
            for name, part in module.named_modules(prefix=type(module).__name__):
                self._names[part] = name
            self._weight_bytes = max(self._weight_bytes, weight_bytes(module))
            with self._claiming("pilot"):
                self._group = self._group or queries_per_head(module)
        if is_unhooked_ddp(module):
            ddp: Any = module
            ddp.register_comm_hook(ddp.process_group, self._average)
        self._thread.modules.append(module)
        try:
            yield
        finally:
            self._thread.modules.pop()

    def communicate(self, call: Call) -> None:
        is_receiving = call.kind == "send" and call.result is not None
        self._timed(call.kind, call.place, call.plain, call.tensor, not is_receiving)

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, thread = kwargs or {}, self._thread
        tensor, target = args[0] if args else None, destination(function, args, kwargs)
        if function is torch.Tensor.copy_ and len(args) > 1 and isinstance(args[1], torch.Tensor):
            tensor, target = args[1], args[0].device if args[0].device != args[1].device else None
        if target is None or tensor is None or thread.claim == "pilot" or not _has_values(tensor):
            return function(*args, **kwargs)
        place = f"{tensor.device} to {target}"
        kind = thread.claim or "copy"
        if thread.claim:
            place = "host and GPU"
        elif thread.modules and tensor.device.type == target.type:
            kind = "copy" if function is torch.Tensor.copy_ else "split"
            module = thread.modules[-1]
            place = f"{self._names.get(module, type(module).__name__)}, {place}"
        return self._timed(kind, place, lambda: function(*args, **kwargs), tensor, kind != "copy")

    def _site(self, kind: str, place: str) -> _Site:
        if (kind, place) not in self._sites and len(self._sites) >= _MOST_SITES:
            place = "elsewhere"
        return self._sites.setdefault((kind, place), _Site())

    @contextlib.contextmanager
    def _claiming(self, kind: str) -> Iterator[None]:
        earlier, self._thread.claim = self._thread.claim, kind
        try:
            yield
        finally:
            self._thread.claim = earlier

    def _timed(
        self, kind: str, place: str, move: Callable[[], Any], tensor: torch.Tensor, sample: bool
    ) -> Any:
        with self._claiming("pilot"):
            synchronize_gpus()
            start = time.perf_counter()
            result = move()
            synchronize_gpus()
            self._site(kind, place).add(tensor, time.perf_counter() - start, sample)
        return result

    def _average(self, group: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
        buffer = bucket.buffer().div_(dist.get_world_size(group))
        self._timed("ddp", "all ranks", lambda: self._all_reduce(buffer, group=group), buffer, True)
        future: torch.futures.Future[torch.Tensor] = torch.futures.Future()
        future.set_result(buffer)
        return future

    def _save_on_cpu(self, original: Any, hooks: Any, /, *args: Any, **kwargs: Any) -> None:
        original(hooks, *args, **kwargs)
        for name in ("pack_hook", "unpack_hook"):
            around(hooks, name, self._saving)

    def _saving(self, hook: Callable[[Any], Any], value: Any) -> Any:
        is_packing = isinstance(value, torch.Tensor)
        tensor = value if is_packing else value[1]
        move = functools.partial(hook, value)
        sample = is_packing and _has_values(tensor)
        return self._timed("activations", "save_on_cpu", move, tensor, sample)

    def _update(self, original: Any, cache: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self._thread.claim == "pilot":
            return original(cache, *args, **kwargs)
        is_offloaded = getattr(cache, "offloading", False)
        with self._claiming("offloaded_cache" if is_offloaded else self._thread.claim):
            whole = original(cache, *args, **kwargs)
        if args and whole[0].shape != args[0].shape:
            self._steps += 1
            self._attended_bytes += sum(tensor.nbytes for tensor in whole)
        if is_offloaded:
            return whole
        if all(tensor.dtype in LOSSY_DTYPES for tensor in whole):
            site = self._site("cache", f"resident on {whole[0].device.type}")
            with self._claiming("pilot"):
                # Alternate the order of keys and values, or every sample would be of values.
                for tensor in whole[:: 1 if len(site.samples) % 2 else -1]:
                    site.add(tensor, 0)
            layers = self._held.setdefault(cache, {})
            layers[args[2] if len(args) > 2 else kwargs["layer_idx"]] = sum(t.nbytes for t in whole)
            site.held_bytes = max(site.held_bytes, sum(layers.values()))
        return whole


def _has_values(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_meta and not tensor.is_nested
