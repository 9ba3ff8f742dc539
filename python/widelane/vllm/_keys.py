"""The keys of an engine's requests."""

import json
import math
from typing import Any

import vllm

from . import _released_keys
from ._adapters import Adapter
from ._checkpoint import hash_of
from ._identity import draft_of, identity_of
from ._kinds import RECURRENT
from ._options import options_of
from ._packing import has_plain_dtype, is_packed_by_spec, kernel_of, other_backends
from ._sequence import Key
from ._settings import Settings


class Keys:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.identity = identity_of(settings.config)
        self._released_identity = _released_keys.identity_of(settings)
        self._released_layout = _released_keys.layout_of(settings)
        #: Empty while the weights in memory are the checkpoint's.
        self.weights_version = ""
        #: How many later tokens a draft model reads to make the KV of a position.
        self.lookahead = _lookahead_of(settings.config)
        self.set_backends(set())

    def set_backends(self, backends: set[str]) -> None:
        """Records the workers' attention back ends that are not known to have plain pages."""
        settings, config = self._settings, self._settings.config
        backends = backends | other_backends(config, settings.attention_specs)
        parallel, specs = config.parallel_config, settings.specs.values()
        forms = sorted({hash_of([type(spec).__name__, options_of(spec)]) for spec in specs})
        self._layout = [
            "vllm",
            hash_of([sorted(settings.specs), forms]),
            config.cache_config.cache_dtype,
            parallel.tensor_parallel_size,
            parallel.pipeline_parallel_size,
        ]
        block = min(settings.block_sizes)
        is_packed = settings.is_packed or any(
            is_packed_by_spec(config, spec) for spec in settings.attention_specs.values()
        )
        # Back ends may differ in how they apply fp8's scales, so each has chunks of its own.
        if is_packed or backends or not has_plain_dtype(config):
            kernel = kernel_of(config, block), settings.block_sizes
            chosen = str(config.attention_config.backend), sorted(backends)
            self._layout += [vllm.__version__, config.cache_config.kv_cache_layout, kernel, chosen]
        # A spec gives a state's shape, but not what its axes mean.
        if settings.kinds[-1].name == RECURRENT:
            self._layout += [vllm.__version__, options_of(config.mamba_config)]
        if backends or (is_packed and not _released_keys.was_packed(settings)):
            self._released_identity = None
        #: A hit ends at a multiple of so many tokens. A packed page can only be stored whole.
        self.unit = (
            math.lcm(*settings.block_sizes) if is_packed or backends else settings.hit_alignment
        )
        self._shards = parallel.tensor_parallel_size
        if _is_replicated(settings) and not backends:
            self._shards = 1

    @property
    def finest_unit(self) -> int:
        """What is stored of any kind of layer ends at a multiple of so many tokens."""
        return math.gcd(self.unit, *self._settings.block_sizes)

    def of(self, request: Any, adapter: Adapter) -> Key:
        variant = json.dumps([adapter.digest, self.weights_version])
        return Key(
            self.identity,
            self._settings.name,
            self._layout,
            self._shards,
            variant,
            request.cache_salt or "",
        )

    def released(self, request: Any, adapter: Adapter) -> Key | None:
        """The key under which the first release saved this request, if such chunks are sound."""
        if self._released_identity is None or adapter.released is None or self.weights_version:
            return None
        variant, tenant = json.dumps([adapter.released, ""]), request.cache_salt or ""
        return Key(
            self._released_identity,
            self._settings.name,
            self._released_layout,
            self._shards,
            variant,
            tenant,
        )

    def marks_of(self, request: Any, count: int) -> list[tuple[int, str]]:
        """What the first `count` tokens' KV depends on besides their ids, as (token, text)."""
        media = [(each.mm_position.offset, each.identifier) for each in request.mm_features or ()]
        if not (ahead := self.lookahead):
            return media
        marks = [(max(offset - ahead, 0), f"{offset}:{name}") for offset, name in media]
        # A chunk may end after any block. With a draft model, its last KV depends on the tokens
        # that follow.
        size, ids = self.finest_unit, request.all_token_ids
        ends = range(size, count + 1, size)
        return marks + [(end - 1, str(list(ids[end : end + ahead]))) for end in ends]


def _lookahead_of(config: Any) -> int:
    if not (draft := draft_of(config)):
        return 0
    is_shifted = "eagle" in draft.method or "mtp" in draft.method
    return max(int(getattr(config, "num_hash_lookahead_tokens", 0)), int(is_shifted))


def _is_replicated(settings: Settings) -> bool:
    """Whether every tensor-parallel rank holds the same KV, as under latent attention."""
    # The scheduler may see only the first stage's layers, and a draft model is on the last.
    models = [settings.config.model_config]
    if draft := draft_of(settings.config):
        models.append(draft.draft_model_config)
    kinds = {type(spec).__name__ for spec in settings.specs.values()}
    return kinds == {"MLAAttentionSpec"} and all(model and model.use_mla for model in models)
