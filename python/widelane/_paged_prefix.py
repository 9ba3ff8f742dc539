"""What a serving engine hands to a store: keys, and the blocks that hold a sequence's KV."""

import array
import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

from . import _frameworks, _native
from ._arguments import CPU, as_list, parse_integer
from ._errors import raises_error, wrong_type
from ._native import Error, View

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Prefix:
    """All that a sequence's KV depends on, besides the store's codec. It can be pickled."""

    #: A hash of the weights, and of the settings that shape KV.
    model: str
    #: The token ids. An `array.array("q")` is the quickest to pass.
    tokens: Sequence[int]
    _: KW_ONLY
    #: The name that `stats` shows and `clear` takes. It is not part of the key.
    model_name: str = ""
    #: The dtype, the parallel rank, and anything else that makes KV of another form.
    layout: str = ""
    adapter: str = ""
    tenant: str = ""
    #: Each token's position, unless they count up from 0.
    positions: Sequence[int] = ()
    #: What enters the model besides a token, such as a picture, as (token's index, digest).
    media: Sequence[tuple[int, str]] = ()
    #: Whether it ends in a state, such as a recurrent one. It is then found only whole.
    has_state: bool = False
    #: A promise that saved prefixes have a multiple of so many tokens, which shortens a lookup.
    block_tokens: int = 1
    #: Replaces the store's `chunk_tokens`.
    chunk_tokens: int | None = None


@dataclass(frozen=True)
class PagedLayer:
    """A layer's pool of blocks: [blocks, heads, tokens in a block, channels], with any strides."""

    #: Its number in the model, by which a profile knows it.
    number: int
    keys: Any
    #: None if the layer has one tensor only.
    values: Any = None
    _: KW_ONLY
    #: Which of a sequence's block tables it follows.
    group: int = 0
    #: The first head that this tensor-parallel rank holds.
    first_head: int = 0
    #: Keeps it lossless under any codec.
    is_exact: bool = False


class PagedCache:
    """The layers that are stored together. Make it once, and use it for every sequence.

    `null_block` is what block tables hold in place of a freed block: a load skips those tokens, and
    a save refuses them. With `widens_float8`, `fixed:2` to `fixed:5` also code float8 layers.
    """

    @raises_error
    def __init__(
        self,
        layers: Sequence[PagedLayer],
        *,
        null_block: int | None = None,
        widens_float8: bool = False,
    ) -> None:
        self._is_writable, described = True, []
        for layer in layers:
            if not isinstance(layer, PagedLayer):
                raise wrong_type("a layer", "a PagedLayer", layer)
            keys = _view_of(layer.keys)
            values = None if layer.values is None else _view_of(layer.values)
            described.append((layer.number, keys, values, layer.first_head, bool(layer.is_exact)))
            self._is_writable &= keys.writable and (values is None or values.writable)
        self._first_array = layers[0].keys if described else None
        self._pools = _native.Pools(described)
        self._pools.null_block, self._pools.widens_float8 = null_block, bool(widens_float8)
        for index, layer in enumerate(layers):
            self._pools.set_group(index, parse_integer("a layer's group", layer.group, 0, 1 << 16))


_NO_LAYERS = PagedCache([])


@dataclass(frozen=True)
class PagedPrefix:
    """One part of a save or a load: a prefix, and where its KV lies."""

    prefix: Prefix
    #: None for a prefix that has a state only.
    cache: PagedCache | None = None
    #: A block table for each group. It lists the blocks from that of the prefix's first token on.
    blocks: Sequence[Sequence[int]] = ()
    _: KW_ONLY
    #: The tokens that a load writes. By default `last` is the prefix's end.
    first: int = 0
    last: int | None = None
    #: The tensors of a prefix that `has_state`. They are always stored exactly.
    state: Sequence[Any] = ()
    #: Whether a load adds its tokens to the metrics. Of parts with the same tokens, count one.
    is_counted: bool = True


class Hit:
    """The longest stored start of a prefix. It holds on to its chunks that are in memory."""

    def __init__(self, found: _native.Hit) -> None:
        """Users get one from `Store.find`."""
        self._found = found

    @property
    def tokens(self) -> int:
        """How many tokens it covers."""
        return self._found.tokens


class PrefillSpeed:
    """How long a model takes to compute tokens, as a guess that observations replace.

    After `doubling_tokens`, attention makes a token take twice `seconds_a_token`.
    """

    @raises_error
    def __init__(self, seconds_a_token: float, doubling_tokens: float = math.inf) -> None:
        self._speed = _native.PrefillSpeed(seconds_a_token, doubling_tokens)

    @raises_error
    def observe(self, first: int, last: int, seconds: float) -> None:
        """Records how long the tokens from `first` up to `last` took."""
        self._speed.observe(first, last, seconds)


class Queued(Generic[_Result]):
    """A save or a load that a store's own threads carry out. It runs on if this is dropped."""

    def __init__(self, running: _native.Transfer, outcome: Callable[[], _Result]) -> None:
        """Users get one from `Store.save_async` or `Store.load_async`."""
        self._running, self._outcome = running, outcome

    def done(self) -> bool:
        """Whether it has ended, well or badly. It never waits."""
        return self._running.done()

    @raises_error
    def result(self) -> _Result:
        """Waits for the end. It raises for wrong arguments; a tier's fault is only a miss."""
        self._running.result()
        return self._outcome()


def native_prefix(prefix: Prefix) -> _native.Prefix:
    if not isinstance(prefix, Prefix):
        raise wrong_type("a prefix", "a widelane.engine.Prefix", prefix)
    ids = prefix.tokens
    if not (isinstance(ids, array.array) and ids.typecode == "q"):
        ids = array.array("q", as_list(ids))
    names = prefix.model, prefix.model_name, prefix.layout, prefix.adapter, prefix.tenant
    content = memoryview(ids), as_list(prefix.positions), list(prefix.media)
    key = _native.Prefix(*names, *content, bool(prefix.has_state), prefix.block_tokens)
    if prefix.chunk_tokens is not None:
        key.chunk_tokens = parse_integer("chunk_tokens", prefix.chunk_tokens, 16, 65536)
    return key


def native_parts(parts: Sequence[PagedPrefix], is_written: bool) -> tuple[list[Any], int]:
    """The parts as the library takes them, and the stream that is current for their arrays."""
    described, arrays = [], []
    for part in parts:
        if not isinstance(part, PagedPrefix):
            raise wrong_type("a part", "a widelane.engine.PagedPrefix", part)
        key, cache = native_prefix(part.prefix), part.cache or _NO_LAYERS
        state = [_view_of(tensor) for tensor in part.state]
        if cache._first_array is None and not state:
            raise Error("a part needs a cache with layers, a state, or both")
        if is_written and not (cache._is_writable and all(view.writable for view in state)):
            raise Error("the arrays to load into are read-only")
        if any(isinstance(table, int) for table in part.blocks):
            raise Error("blocks is a list of block tables, one for each group: pass [table]")
        tables = [as_list(table) for table in part.blocks]
        tokens = part.first, len(part.prefix.tokens) if part.last is None else part.last
        described.append((key, cache._pools, tables, tokens, state, bool(part.is_counted)))
        arrays.append(part.state[0] if cache._first_array is None else cache._first_array)
    if not arrays:
        return [], 0
    framework = _frameworks.of(arrays[0])
    return described, framework.current_stream(framework.device_of(arrays[0]))


def _view_of(tensor: Any) -> View:
    framework = _frameworks.of(tensor, "a layer's keys, values or state")
    device = framework.device_of(tensor)
    stream = 0 if device == CPU else framework.current_stream(device)
    return framework.view(tensor, device, stream, False)
