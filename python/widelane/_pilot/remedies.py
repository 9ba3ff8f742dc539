"""Applies the advice inside an unmodified program."""

import contextlib
import importlib
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._native import Error
from .._torch import LEAST_CODED_BYTES
from ..distributed import CompressionState, compression_hook
from ..torch import Attachment, attach, offload_activations
from .calls import Call, is_unhooked_ddp
from .kinds import CACHES
from .patches import around, when_imported

Context = contextlib.AbstractContextManager[None]
_AS_IT_IS = contextlib.nullcontext()


class Remedies:
    def __init__(self, wanted: list[dict[str, str]], aside: Callable[[], Context]) -> None:
        """`aside` returns a context in which module calls do not count as the program's outputs.

        The adapters call the model to examine it, and do so in that context.
        """
        self._aside = aside
        self._codecs = {remedy["kind"]: remedy["codec"] for remedy in wanted}
        self._places = {(remedy["kind"], remedy["place"]) for remedy in wanted}
        self._applied: set[str] = set()
        self._attachments: list[Attachment] = []
        self._met: weakref.WeakSet[torch.nn.Module] = weakref.WeakSet()
        if "activations" in self._codecs:
            around(torch.autograd.graph.save_on_cpu, "__enter__", self._enter_save_on_cpu)
            around(torch.autograd.graph.save_on_cpu, "__exit__", self._exit_save_on_cpu)
        self._cache_kinds = CACHES & self._codecs.keys()
        if self._cache_kinds or "attention" in self._codecs:
            when_imported(
                "transformers.generation.utils",
                lambda module: around(module.GenerationMixin, "generate", self._generate),
            )

    def findings(self) -> dict[str, Any]:
        if any(attachment.statistics for attachment in self._attachments):
            self._applied.add("split")
        return {"applied": sorted(self._applied)}

    def calling(self, module: torch.nn.Module, is_outermost: bool) -> Context:
        if "ddp" in self._codecs and is_unhooked_ddp(module):
            ddp: Any = module
            state = CompressionState(self._codecs["ddp"], ddp.process_group)
            ddp.register_comm_hook(state, compression_hook)
            self._applied.add("ddp")
        if is_outermost and "split" in self._codecs and module not in self._met:
            self._met.update(module.modules())
            try:
                self._attachments.append(attach(module, self._codecs["split"]))
            except Error as error:
                warnings.warn(f"widelane cannot attach: {error}", stacklevel=1)
        return _AS_IT_IS

    def communicate(self, call: Call) -> None:
        if (call.kind, call.place) in self._places and call.tensor.nbytes >= LEAST_CODED_BYTES:
            call.coded(self._codecs[call.kind])
            self._applied.add(call.kind)
        else:
            call.plain()

    def _enter_save_on_cpu(self, _: Any, hooks: Any) -> None:
        ours = offload_activations(self._codecs["activations"])
        vars(hooks).setdefault("widelane_contexts", []).append(ours)
        ours.__enter__()
        self._applied.add("activations")

    def _exit_save_on_cpu(self, _: Any, hooks: Any, /, *details: Any) -> None:
        hooks.widelane_contexts.pop().__exit__(*details)

    def _generate(self, original: Any, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        # From transformers 5.24 on, `generate` calls it `cache` and takes either name.
        name = "cache" if "cache" in kwargs else "past_key_values"
        given = kwargs.get(name)
        # A cache that already holds tokens is left alone, because the program relies on them.
        if given is None or not given.get_seq_length():
            try:
                with self._aside():
                    cache = self._cache_for(model, kwargs.get("attention_mask"))
                kwargs |= {name: cache, "cache_implementation": None}
            except Error as error:
                warnings.warn(f"widelane cannot offload the cache: {error}", stacklevel=1)
        return original(model, *args, **kwargs)

    def _cache_for(self, model: Any, mask: Any) -> Any:
        adapters = importlib.import_module("widelane.transformers")
        if "attention" not in self._codecs:
            codec = self._codecs[min(self._cache_kinds)]
            cache = adapters.OffloadedCache(model, codec, attention_mask=mask)
            self._applied |= self._cache_kinds
            return cache
        if not hasattr(model.get_decoder(), "widelane_attention"):
            adapters.offload_attention(model, codec=self._codecs["attention"])
        self._applied.add("attention")
        return None
