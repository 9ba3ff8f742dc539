"""KV caches kept by prefix, in tiers."""

import contextlib
import functools
import logging
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec

from . import _native, _store_exit
from ._answer import Answer
from ._arguments import parse_codec, parse_integer, parse_seconds, parse_size
from ._errors import raises_error, wrong_type
from ._paged_prefix import (
    Hit,
    PagedPrefix,
    PrefillSpeed,
    Prefix,
    Queued,
    native_parts,
    native_prefix,
)
from ._profile import Profile, ProfileLike, as_profile

_log = logging.getLogger("widelane")
_Parameters = ParamSpec("_Parameters")


def hiding_passwords(function: Callable[_Parameters, None]) -> Callable[_Parameters, None]:
    """Removes passwords from a function's errors.

    A pool's URL may be passed as the wrong argument, and the error would then quote it.
    """

    @functools.wraps(function)
    def guarded(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> None:
        try:
            return function(*args, **kwargs)
        except _native.Error as error:
            message = str(error).encode(errors="backslashreplace").decode()
            if (hidden := _native.hide_passwords(message)) == message:
                raise
            replacement = type(error)(hidden)
        # Raised outside the `except`, so that the original error, with the URL, is not chained to
        # it.
        raise replacement

    return guarded


class Store:
    """Keeps KV compressed, near the GPU while it is hot. Any thread may use it.

    Each tier is "gpu:SIZE", "ram:SIZE", "disk:DIR", "disk:DIR:SIZE", or a pool's URL such as
    "valkey://HOST:PORT". The default is 2 GiB of RAM, and a folder in the user's cache. A tier's
    fault is a miss, which is counted, and logged to the logger "widelane". With
    `mirrors_memory_tiers`, the "gpu" and "ram" tiers only track what other processes hold.
    """

    @hiding_passwords
    @raises_error
    def __init__(
        self,
        tiers: Sequence[str] | str | None = None,
        codec: str = "lossless",
        *,
        profile: "ProfileLike | None" = None,
        chunk_tokens: int = 256,
        write_buffer: int | str = "1GiB",
        timeout: float | str = 2,
        mirrors_memory_tiers: bool = False,
    ) -> None:
        specs = [tiers] if isinstance(tiers, str) else list(tiers or ())
        for spec in specs:
            if not isinstance(spec, str):
                raise wrong_type("a tier", 'a string such as "ram:2GiB"', spec)
        self._codec = parse_codec(codec, -1)
        self._profile = None if profile is None else as_profile(profile)
        self._chunk_tokens = parse_integer("chunk_tokens", chunk_tokens, 16, 65536)
        self._store = _native.Store(
            specs,
            self._codec,
            None if self._profile is None else self._profile._loaded,
            self._chunk_tokens,
            parse_size("write_buffer", write_buffer),
            parse_seconds("timeout", timeout),
            _open_engine,
            bool(mirrors_memory_tiers),
        )
        self._close = weakref.finalize(self, _close, self._store, os.getpid())
        _store_exit.watch(self._store)

    @property
    def codec(self) -> str:
        """The codec, such as "fixed:4"."""
        return self._codec.spec

    @property
    def is_lossy(self) -> bool:
        """Whether the codec changes values."""
        return self._codec.is_lossy

    @property
    def profile(self) -> Profile | None:
        """The profile, if one was given."""
        return self._profile

    @property
    def chunk_tokens(self) -> int:
        """The tokens in a chunk, unless a prefix has its own number."""
        return self._chunk_tokens

    @raises_error
    def find(self, prefix: Prefix, most: int | None = None, *, is_counted: bool = True) -> Hit:
        """The longest stored start of a prefix, up to `most` tokens."""
        key = native_prefix(prefix)
        most = len(prefix.tokens) if most is None else parse_integer("most", most, 0, 1 << 62)
        with self._logging(may_wait=False) as store:
            return Hit(store.find(key, most, is_counted))

    @raises_error
    def worth_fetching(self, hit: Hit, first: int, speed: PrefillSpeed) -> int:
        """For an engine that has `first` tokens: the token up to which fetching beats computing."""
        with self._logging(may_wait=False) as store:
            return store.worth_fetching(hit._found, first, speed._speed)

    @raises_error
    def save_async(self, parts: Sequence[PagedPrefix]) -> Queued[None]:
        """Queues the saving of each part's whole prefix, after the current stream's work.

        Nothing may write the parts' blocks or states until it is done. Saves end in order.
        """
        with self._logging(may_wait=False) as store:
            save = store.save_async(*native_parts(parts, is_written=False))
        return Queued(save, lambda: None)

    @raises_error
    def load_async(self, parts: Sequence[PagedPrefix]) -> Queued[int]:
        """Queues the loading of each part's range in turn, after the current stream's work.

        Its result is the number of tokens written, up to the first that was missing. Nothing may
        touch the parts' blocks or states until it is done.
        """
        with self._logging(may_wait=False) as store:
            load = store.load_async(*native_parts(parts, is_written=True))
        return Queued(load, load.tokens)

    @raises_error
    def take_tier_updates(self) -> bytes:
        """What has entered or left the memory tiers since the last call, and the tiers' speeds.

        Changes are tracked from the first call on, so make one before any save.
        """
        return self._store.take_tier_updates()

    @raises_error
    def apply_tier_updates(self, updates: bytes) -> None:
        """Applies another store's updates to this one, which `mirrors_memory_tiers`."""
        self._store.apply_tier_updates(updates)

    @raises_error
    def flush(self) -> bool:
        """Waits for earlier saves to reach every tier. Returns whether no write has failed."""
        with self._logging() as store:
            return store.flush()

    @raises_error
    def metrics(self) -> str:
        """This object's counters, in Prometheus's text format."""
        with self._logging(may_wait=False) as store:
            return store.metrics()

    @raises_error
    def stats(self, *, model: Any = None, tenant: str | None = None) -> Answer:
        """What each tier holds. `model` is a model, or the name or id that this shows."""
        with self._logging() as store:
            return Answer(store.stats(_names_for(model), tenant))

    @raises_error
    def verify(self, *, model: Any = None, tenant: str | None = None) -> Answer:
        """Reads every chunk, and removes those that are damaged."""
        with self._logging() as store:
            return Answer(store.verify(_names_for(model), tenant))

    @raises_error
    def clear(self, *, model: Any = None, tenant: str | None = None) -> Answer:
        """Removes every chunk, or one model's or tenant's, and nothing that is not Widelane's."""
        with self._logging() as store:
            return Answer(store.clear(_names_for(model), tenant))

    def close(self) -> None:
        """Finishes the writes under way, and frees the memory. So does the end of the program.

        Ctrl-C gives up the writes that are left.
        """
        self._close()

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, _: object, error: object, __: object) -> None:
        try:
            if isinstance(error, KeyboardInterrupt):
                self._store.finish_writes(_store_exit.GRACE_SECONDS)
        finally:
            self.close()

    @contextlib.contextmanager
    def _logging(self, may_wait: bool = True) -> Iterator[_native.Store]:
        """Logs the faults of a call. If it `may_wait`, it also ends writes that might be lost."""
        try:
            yield self._store
            if may_wait:
                _store_exit.finish_if_no_later_chance(self._store)
        finally:
            _log_faults(self._store)


Store.__module__ = "widelane"


def _log_faults(store: _native.Store) -> None:
    for message in store.take_faults():
        _log.warning("%s", message)


def _close(store: _native.Store, process: int) -> None:
    _store_exit.unwatch(store)
    if os.getpid() != process:
        return
    try:
        store.close()
    finally:
        _log_faults(store)


def _open_engine(spec: str, timeout: float) -> Any:
    if not spec.strip().lower().startswith("mooncake:"):
        return None
    from ._mooncake import Mooncake

    return Mooncake(spec.strip(), timeout)


def _names_for(model: Any) -> list[str]:
    """The names or fingerprints that select `model`. An empty list selects every model."""
    if model is None:
        return []
    if isinstance(model, str):
        return [model]
    from .transformers._identity import fingerprints
    from .transformers._model import check_model

    check_model(model)
    return fingerprints(model)
