"""Records recurrent states in the middle of a pass, by running their modules in pieces.

A mixer is the innermost module that is given the cache and writes a recurrent state to it: a Mamba
layer, a gated delta net, or a short convolution. It leaves only its last state in the cache. So its
input is cut at the checkpoints, and its outputs are joined again. The rest of the model reads the
prompt in one pass, whatever its other inputs and outputs are.

Nothing tells `load_prefix` when its cache will be used, or whether it ever will be, so it cannot
leave hooks on the model. Instead `__call__` of the mixers' classes is wrapped, once. The wrapper
has no state, and a call without a `CheckpointedCache` passes straight through.
"""

import functools
import itertools
import logging
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ._behaviour import Behaviour, sample_ids
from ._checkpoints import CheckpointedCache, Part
from ._distance import state_error
from ._layers import Layer, put_together, take_apart, with_own_states
from ._model import Model, modules_of, name_of, new_cache, run
from ._rope_deltas import write_rope_deltas
from ._spacing import Cuts

_log = logging.getLogger("widelane")
# The trial has pieces of a single token, and pieces that are shorter than a convolution.
_TRIAL_TOKENS, _TRIAL_CUTS = 21, [1, 3, 13, 19, 20]
# Pieces round differently from a whole call. So few tokens cost little to run both ways, and a
# question on a hit then gives the same bits as it would on the cache that was saved.
_SHORT_PASS_TOKENS = 256

_lock = threading.Lock()
_cuts: "weakref.WeakKeyDictionary[Behaviour, Cuts | None]" = weakref.WeakKeyDictionary()
# The states that a mixer writes, for each of its calls in a pass.
_groups: "weakref.WeakKeyDictionary[torch.nn.Module, list[tuple[Part, ...]]]" = (
    weakref.WeakKeyDictionary()
)


def prepare_mixers(model: Model, behaviour: Behaviour) -> Cuts | None:
    """Finds the model's mixers, once, and returns where they can be cut, if anywhere.

    Call it inside `undisturbed`.
    """
    if behaviour not in _cuts:
        found, cuts = _tried(model, behaviour)
        groups: dict[torch.nn.Module, list[tuple[Part, ...]]] = {}
        for call, parts in found:
            groups.setdefault(call.module, []).append(parts)
        with _lock:
            _groups.update(groups)
            for kind in map(type, groups):
                if not hasattr(kind.__call__, "records_checkpoints"):
                    kind.__call__ = _wrapped(kind.__call__)  # type: ignore[method-assign]
        _cuts[behaviour] = cuts
    return _cuts[behaviour]


@dataclass(frozen=True)
class _Call:
    """One call of a mixer. Its tensors are [batch, tokens, ...]."""

    module: torch.nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @functools.cached_property
    def tensors(self) -> list[torch.Tensor]:
        return _tensors_in((self.args, self.kwargs))

    @property
    def is_by_token(self) -> bool:
        """False if an argument describes the pass in another way, as packed sequences do."""
        lengths = {tensor.shape[1:2] for tensor in self.tensors}
        return len(lengths) == 1 and () not in lengths

    def mapped(self, kind: type, change: Callable[[Any], Any]) -> "_Call":
        args, kwargs = tree_map_only(kind, change, (self.args, self.kwargs))
        return replace(self, args=args, kwargs=kwargs)

    def pieces(
        self, plain: Callable[..., Any], ends: list[int], cache: Any, layer: int
    ) -> Iterator[Any]:
        """Runs the tokens up to each of `ends` in turn, and yields the outputs."""

        def has_previous_state(layer_idx: int | None = None, state_idx: int | None = None) -> Any:
            # By default a cache answers for its last layer, which has not read the earlier pieces.
            asked = layer if layer_idx is None else layer_idx
            return type(cache).has_previous_state(cache, asked, state_idx)

        for first, last in itertools.pairwise([0, *ends]):
            piece = self.mapped(torch.Tensor, functools.partial(_columns, first, last))
            cache.has_previous_state = has_previous_state
            try:
                output = plain(self.module, *piece.args, **piece.kwargs)
            finally:
                del cache.has_previous_state
            yield output


#: A call in the trial, and the states that it wrote.
_Mixer = tuple[_Call, tuple[Part, ...]]


def _tensors_in(tree: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _columns(first: int, last: int, tensor: torch.Tensor) -> torch.Tensor:
    return tensor[:, first:last].contiguous()


def _joined(outputs: list[Any]) -> Any:
    def join(*leaves: Any) -> Any:
        return torch.cat(leaves, 1) if isinstance(leaves[0], torch.Tensor) else leaves[-1]

    return tree_map(join, *outputs)


def _wrapped(plain: Callable[..., Any]) -> Any:
    @functools.wraps(plain)
    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        for given in (*args, *kwargs.values()):
            if isinstance(given, CheckpointedCache):
                if not torch.compiler.is_compiling() and module in _groups:
                    made = _Call(module, args, kwargs)
                    if made.is_by_token:
                        return _recorded(plain, made, given)
                given.widelane_recorder.counts = None
        return plain(module, *args, **kwargs)

    vars(call)["records_checkpoints"] = True
    return call


def _recorded(plain: Callable[..., Any], call: _Call, cache: CheckpointedCache) -> Any:
    """Makes the call, and records the mixer's states at the checkpoints among its tokens."""
    recorder, (rows, tokens) = cache.widelane_recorder, call.tensors[0].shape[:2]
    parts, start = recorder.advance(_groups[call.module], tokens) or ((), 0)
    cuts = recorder.cuts.among([point - start for point in recorder.wanted(rows)], tokens)
    if not (parts and cuts):
        return plain(call.module, *call.args, **call.kwargs)
    indices = {index for index, _ in parts}

    def run_to(ends: list[int]) -> list[Any]:
        outputs = []
        for end, output in zip(ends, call.pieces(plain, ends, cache, min(indices)), strict=True):
            outputs.append(output)
            if end in cuts:
                cache.record_states(start + end, parts)
        return outputs

    if not _needs_one_piece(call, [cache.layers[index] for index in indices]):
        return _joined(run_to(sorted({*cuts, tokens})))
    with torch.no_grad(), _on_copies(cache, indices):
        run_to(cuts)
    return plain(call.module, *call.args, **call.kwargs)


def _needs_one_piece(call: _Call, layers: list[Any]) -> bool:
    """Whether the model's own result must come from a whole call, so that the pieces are extra.

    A piece overwrites the state that autograd has saved, a layer that records its past for assisted
    generation rolls back by calls, and a hook may act on certain columns.
    """
    return (
        call.tensors[0].shape[1] <= _SHORT_PASS_TOKENS
        or torch.is_grad_enabled()
        or any(layer.record_past for layer in layers)
        or any(inner._forward_hooks or inner._forward_pre_hooks for inner in call.module.modules())
    )


@contextmanager
def _on_copies(cache: CheckpointedCache, indices: set[int]) -> Iterator[None]:
    """Lets mixers write to copies of those layers for a while."""
    originals = {index: cache.layers[index] for index in indices}
    try:
        for index, layer in originals.items():
            cache.layers[index] = with_own_states(layer)
        yield
    finally:
        for index, layer in originals.items():
            cache.layers[index] = layer


def _tried(model: Model, behaviour: Behaviour) -> tuple[list[_Mixer], Cuts | None]:
    """Returns the mixers and where they can be cut. If that is nowhere, it returns no mixers."""
    cause = "its recurrent layers give other results in pieces"
    try:
        found = _mixers_of(model)
        for way in Cuts if behaviour.continues_in_bulk else [Cuts.BEFORE_THE_LAST_TOKEN]:
            cuts = way.among(_TRIAL_CUTS, _TRIAL_TOKENS)
            if all(_agrees(model, *mixer, cuts, behaviour) for mixer in found):
                return found, way
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # A module may refuse an unusual call in any way.
        cause = f"its recurrent layers cannot be run in pieces: {error}"
    _log.warning("%s records no checkpoints, since %s", name_of(model), cause)
    return [], None


def _mixers_of(model: Model) -> list[_Mixer]:
    """Watches a short pass. Returns each call of a mixer."""
    cache, found = new_cache(model), []
    written: dict[Part, torch.Tensor] = {}

    def watch(module: torch.nn.Module, args: Any, *rest: Any) -> None:
        # Another thread's pass may catch the hook half removed, and then passes no keywords.
        kwargs = rest[0] if len(rest) == 2 else {}
        if not any(given is cache for given in (*args, *kwargs.values())):
            return
        # Inner modules return first, so a state that is new here is this module's own.
        if new := {p: t.clone() for p, t in _states_of(cache).items() if p not in written}:
            written.update(new)
            found.append((_Call(module, args, kwargs).mapped(torch.Tensor, torch.clone), (*new,)))

    with ExitStack() as hooks:
        for module in modules_of(model):
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_hook(watch, with_kwargs=True))
        write_rope_deltas(model, None)
        run(model, sample_ids(model, _TRIAL_TOKENS), cache)
    for part, state in _states_of(cache).items():
        if not torch.equal(state, written[part]):
            raise ValueError(f"several modules write the state of layer {part[0]}")
    return found


def _states_of(cache: Any) -> dict[Part, torch.Tensor]:
    return {
        (index, name): tensor
        for index, layer in enumerate(take_apart(cache))
        for name, tensor in layer.tensors.items()
        if not layer.is_by_token(name)
    }


def _agrees(
    model: Model, call: _Call, parts: tuple[Part, ...], cuts: list[int], behaviour: Behaviour
) -> bool:
    """Whether a mixer alone gives the same output and states in pieces as it does whole.

    Comparing whole models would not do: rounding can send a token to another expert, and that
    changes the states of all later layers.
    """
    if not call.is_by_token or call.tensors[0].shape[1] != _TRIAL_TOKENS:
        return False
    # A model that loops adds layers to its cache, so a new cache of its config may have too few.
    blanks = [
        Layer(layer.kind, window=layer.window, states=[(False, None)] * len(layer.states))
        for layer in behaviour.layers
    ]
    results = []
    for ends in ([_TRIAL_TOKENS], [*cuts, _TRIAL_TOKENS]):
        cache = put_together(blanks, model)
        alone = call.mapped(type(cache), lambda _, cache=cache: cache)  # type: ignore[misc]
        output = _joined([*alone.pieces(type(call.module).__call__, ends, cache, parts[0][0])])
        states = _states_of(cache)
        if (*states,) != parts or any(layer.held for layer in take_apart(cache)):
            return False
        results.append(_tensors_in([output, states]))
    return all(
        whole.shape == joined.shape and float(state_error(whole, joined)) <= behaviour.tolerance
        for whole, joined in zip(*results, strict=True)
    )
