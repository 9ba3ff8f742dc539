"""A prompt's cache into a store, and the longest stored prefix of a prompt out of one."""

import contextlib
import warnings
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._errors import raises_error, wrong_type
from .._native import Error
from .._store import Store
from ._dump import LOSSY_MARK
from ._form import Form, form_of
from ._groups import forgetless_cache
from ._layers import Layer, put_together, take_apart
from ._model import Model, check_model, evaluating, name_of, new_cache, prefill
from ._rope import steady_positions
from ._scope import scope_of


@raises_error
def save_prefix(
    store: Store,
    model: Model,
    token_ids: Any,
    cache: Any,
    *,
    scope: Any = None,
    attention_mask: Any = None,
    position_ids: Any = None,
) -> None:
    """Stores the cache that `model` computed for `token_ids`, [1, tokens], as far as it is new.

    `scope` is a dict with any of "tenant", "adapter" and "media", or a tenant's name. Disks and
    pools are written in the background: `store.flush()` waits for them.
    """
    request = _Request(store, model, token_ids, scope, attention_mask, position_ids)
    layers = take_apart(cache)
    batches = {tensor.shape[0] for layer in layers for tensor in layer.tensors.values()}
    seen = max((layer.seen for layer in layers), default=0) or len(request.ids) * len(batches)
    # `generate` returns a last token that the cache has not seen.
    if batches - {1} or len(request.ids) > seen + 1:
        raise Error(
            f"token_ids has {len(request.ids)} tokens, and the cache holds a batch of "
            f"{max(batches, default=0)} with {seen}"
        )
    tokens = min(seen, len(request.ids))
    if tokens == 0 or not request.is_steady(seen):
        return
    request.form.check(layers, model)
    if foreign := set(getattr(cache, LOSSY_MARK, ())) - {store._codec.spec}:
        warnings.warn(
            f"the cache is not saved: it has been through {', '.join(sorted(foreign))}, and the "
            f"store's readers ask for {store._codec.spec}",
            stacklevel=3,
        )
        return
    has_state = request.form.is_recurrent or any(
        layer.tensors["keys"].shape[2] < seen for layer in layers if layer.seen
    )
    if has_state and tokens < seen:
        raise Error(
            f"this cache has a sliding or recurrent state, so it needs all its {seen} tokens"
        )
    for layer, own in zip(layers, request.form.layers, strict=True):
        if has_state and own.window:
            _keep_window(layer, own.window)
    _gather(layers)
    pools, stream, state = request.form.views(layers, has_state)
    with store._logging() as native:
        native.save(request.prefix(tokens, has_state), pools, [0], stream, state)


@raises_error
def load_prefix(
    store: Store,
    model: Model,
    token_ids: Any,
    *,
    scope: Any = None,
    attention_mask: Any = None,
    position_ids: Any = None,
    policy: str = "auto",
) -> tuple[Any, int]:
    """Returns a cache for the first tokens of `token_ids`, [1, tokens], and how many they are.

    At least one token is left for the model. With the policy "auto", some or all of a stored prefix
    is recomputed where that is quicker than fetching it; with "fetch", none is.
    """
    if policy not in ("auto", "fetch"):
        raise Error(f'policy is "auto" or "fetch", not {policy!r}')
    request = _Request(store, model, token_ids, scope, attention_mask, position_ids)
    form, count = request.form, len(request.ids)
    if not request.is_steady(count):
        return new_cache(model), 0
    ways = [False] * (not form.is_recurrent) + [True] * (form.is_recurrent or form.slides)
    with store._logging() as native:
        hits = {way: native.find(request.prefix(count, way), count - 1) for way in ways}
        has_state, hit = max(hits.items(), key=lambda item: item[1].tokens)
        if hit.tokens == 0:
            return new_cache(model), 0
        layers = form.empty(hit.tokens, has_state)
        _gather(layers)
        pools, stream, state = form.views(layers, has_state)
        front = _Front(request, has_state)
        # The model cannot be run on media that it is not given.
        speed = form.speed if policy == "auto" and not request.scope.media else None
        tokens, computed = native.load(
            hit, (0, hit.tokens), pools, [0], stream, state, speed, front.compute
        )
    if tokens == 0:
        return new_cache(model), 0
    if has_state and tokens == computed:
        return front.cache, tokens
    front.copy_into(layers, computed)
    cache = put_together(_finished(layers, form, tokens))
    setattr(cache, LOSSY_MARK, (store._codec.spec,) * (store._codec.is_lossy and tokens > computed))
    return cache, tokens


class _Request:
    def __init__(
        self, store: Store, model: Model, token_ids: Any, scope: Any, mask: Any, positions: Any
    ) -> None:
        if not isinstance(store, Store):
            raise wrong_type("store", "a widelane.Store", store)
        check_model(model)
        self.model, self.ids = model, _one_row("token_ids", token_ids)
        vocabulary = model.get_input_embeddings().weight.shape[0]
        if len(wrong := self.ids[(self.ids < 0) | (self.ids >= vocabulary)]):
            raise Error(f"the token id {int(wrong[0])} is not from 0 to {vocabulary - 1}")
        if mask is not None and not bool(torch.as_tensor(mask).all()):
            raise Error("a prefix has no padding: leave out the tokens that attention_mask hides")
        self.positions = None if positions is None else _one_row("position_ids", positions)
        if self.positions is not None and len(self.positions) != len(self.ids):
            raise Error("position_ids must have the shape of token_ids")
        self.scope = scope_of(scope, model, self.ids)
        self.form = form_of(model)
        if store._profile:
            store._profile._check_model(self.form.fingerprint, name_of(model))

    def is_steady(self, tokens: int) -> bool:
        """Past some length, dynamic RoPE gives even the first tokens other keys."""
        last = tokens if self.positions is None or not tokens else int(self.positions.max()) + 1
        return last <= steady_positions(self.model)

    def prefix(self, tokens: int, has_state: bool) -> _native.Prefix:
        return _native.Prefix(
            self.form.fingerprint,
            name_of(self.model),
            self.form.layout,
            self.scope.adapter,
            self.scope.tenant,
            self.ids[:tokens].numpy().data,
            [] if self.positions is None else self.positions[:tokens].tolist(),
            self.scope.media,
            has_state,
            1,
        )


class _Overtaken(Exception):
    pass


class _Front:
    """The first tokens, computed while the store fetches the last."""

    def __init__(self, request: _Request, has_state: bool) -> None:
        self._request, self._has_state = request, has_state
        self.cache: Any = None

    def compute(self, first: int, last: int, is_overtaken: Callable[[], bool]) -> float:
        request = self._request
        if self.cache is None:
            self.cache = (new_cache if self._has_state else forgetless_cache)(request.model)
        update, share = self.cache.update, 0.0

        def watched(keys: Any, values: Any, layer: int, *args: Any, **kwargs: Any) -> Any:
            nonlocal share
            share = layer / len(request.form.layers)
            if is_overtaken():
                raise _Overtaken
            return update(keys, values, layer, *args, **kwargs)

        given = request.positions
        inputs = {} if given is None else {"position_ids": given[first:last]}
        self.cache.update = watched
        with contextlib.suppress(_Overtaken), evaluating(request.model):
            prefill(request.model, request.ids[first:last], self.cache, **inputs)
            if (weight := request.model.get_input_embeddings().weight).is_cuda:
                torch.cuda.current_stream(weight.device).synchronize()
            share = 1.0
        del self.cache.update
        return share

    def copy_into(self, layers: list[Layer], tokens: int) -> None:
        for index, computed in enumerate(take_apart(self.cache) if tokens else ()):
            for name, tensor in computed.tensors.items():
                if self._request.form.is_paged(index, name, self._has_state):
                    layers[index].tensors[name][:, :, :tokens] = tensor[:, :, :tokens]


def _one_row(name: str, value: Any) -> torch.Tensor:
    try:
        tensor = torch.as_tensor(value).cpu()
    except (TypeError, ValueError, RuntimeError):
        raise wrong_type(name, "a [1, tokens] tensor", value) from None
    if (
        tensor.shape[:-1] not in ((), (1,))
        or tensor.dim() == 0
        or (tensor.is_floating_point() and tensor.numel())
    ):
        raise Error(
            f"{name} must be a batch of one, as [1, tokens] integers, "
            f"not {tensor.dtype} {list(tensor.shape)}"
        )
    return tensor.reshape(-1).long().contiguous()


def _gather(layers: list[Layer]) -> None:
    """A store works on one device. The layers of a model that is spread out meet on the host."""
    if len({tensor.device for layer in layers for tensor in layer.tensors.values()}) > 1:
        for layer in layers:
            layer.tensors = {name: tensor.cpu() for name, tensor in layer.tensors.items()}


def _keep_window(layer: Layer, window: int) -> None:
    for name in ("keys", "values"):
        tensor = layer.tensors[name]
        layer.tensors[name] = tensor[:, :, max(tensor.shape[2] - window + 1, 0) :]


def _finished(layers: list[Layer], form: Form, tokens: int) -> list[Layer]:
    for layer, own in zip(layers, form.layers, strict=True):
        if layer.seen:
            layer.seen = tokens
            layer.tensors |= {
                name: layer.tensors[name][:, :, :tokens] for name in ("keys", "values")
            }
        if layer.window:
            _keep_window(layer, layer.window)
        layer.tensors = {name: t.to(own.tensors[name].device) for name, t in layer.tensors.items()}
    return layers
