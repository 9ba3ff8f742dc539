"""KV caches as serving engines keep them: in blocks of tokens that lie anywhere in a pool."""

import operator
from collections.abc import Collection, Sequence
from typing import Any

from . import _frameworks, _native
from ._arguments import as_list, parse_codec, parse_integer
from ._errors import raises_error
from ._native import Codec, Error, View
from ._profile import ProfileLike, as_profile


class Pages:
    """The tokens from `first` up to `last` of one sequence, for `encode_async` and `decode_async`.

    `layers` has the keys and the values of each layer, as [blocks, heads, tokens in a block,
    channels] with any strides. Values may be None. `blocks` says which block holds the sequence's
    first tokens, which the next, and so on; a cache that is not paged is one block. The layers
    whose numbers are in `exact` stay lossless. `calibrated` needs a `profile`, and to encode, the
    `ids` of the range; its `positions` count up from `first` by default.
    """

    @raises_error
    def __init__(
        self,
        layers: Sequence[tuple[Any, Any]],
        blocks: Sequence[int] = (0,),
        first: int = 0,
        last: int | None = None,
        *,
        profile: "ProfileLike | None" = None,
        ids: Sequence[int] | None = None,
        positions: Sequence[int] | None = None,
        exact: Collection[int] = (),
    ) -> None:
        self._layers = [(keys, values) for keys, values in layers]
        if not self._layers:
            raise Error("Pages needs at least one layer")
        self._framework = _frameworks.of(self._layers[0][0], "the keys")
        self._device: int = self._framework.device_of(self._layers[0][0])
        self._exact, self._blocks = set(exact), _integers(blocks)
        shape = self._view(self._layers[0][0], 0, False).shape
        if len(shape) != 4:
            raise Error(f"keys must be [blocks, heads, tokens, channels], not {list(shape)}")
        held = len(self._blocks) * shape[2]
        self._first = parse_integer("first", first, 0, held)
        self._last = held if last is None else parse_integer("last", last, self._first, held)
        self._profile = None if profile is None else as_profile(profile)._loaded
        self._ids = [] if ids is None else _integers(ids)
        self._positions = _integers(
            range(self._first, self._last) if positions is None else positions
        )

    @property
    def tokens(self) -> int:
        """The length of the range."""
        return self._last - self._first

    def _encode(self, codec: Codec) -> _native.Transfer:
        pools, stream = self._pools(is_written=False)
        return _native.encode_pages_async(
            pools,
            pools,
            self._blocks,
            self._first,
            self._last,
            codec,
            self._profile,
            self._ids,
            self._positions,
            stream,
        )

    def _decode(self, coded: "PagedFrames") -> _native.Transfer:
        if coded.tokens != self.tokens:
            raise Error(f"the frames hold {coded.tokens} tokens, and the pages {self.tokens}")
        pools, stream = self._pools(is_written=True)
        codec = parse_codec(coded.codec, coded._channel_axis)
        return _native.decode_pages_async(
            (pools, coded),
            coded._frames,
            pools,
            self._blocks,
            self._first,
            self._last,
            codec,
            self._profile,
            stream,
        )

    def _pools(self, is_written: bool) -> tuple[_native.Pools, int]:
        stream = self._framework.current_stream(self._device)
        layers = [
            (
                number,
                self._view(keys, stream, is_written),
                None if values is None else self._view(values, stream, is_written),
                0,
                number in self._exact,
            )
            for number, (keys, values) in enumerate(self._layers)
        ]
        return _native.Pools(layers), stream

    def _view(self, array: Any, stream: int, is_written: bool) -> View:
        framework = _frameworks.of(array, "a layer's keys or values")
        view = framework.view(array, framework.device_of(array), stream, False)
        if is_written:
            _frameworks.note_write(array, view, framework)
        return view


class PagedFrames:
    """A range of a paged cache, coded, in host memory. It can be pickled."""

    def __init__(self, frames: list[Any], codec: str, tokens: int, channel_axis: int) -> None:
        """Users get one from `encode_async`."""
        self._frames, self._channel_axis = frames, channel_axis
        self.codec, self.tokens = codec, tokens

    @property
    def nbytes(self) -> int:
        """The size of all its frames."""
        return sum(frame.borrow().nbytes for frame in self._frames)

    def __getstate__(self) -> tuple[Any, ...]:
        frames = [(isinstance(f, _native.KvFrame), bytes(f.borrow())) for f in self._frames]
        return frames, self.codec, self.tokens, self._channel_axis

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        frames, self.codec, self.tokens, self._channel_axis = state
        self._frames = [
            (_native.view_kv_frame if is_kv else _native.Frame.view)(memoryview(data))
            for is_kv, data in frames
        ]


Pages.__module__ = PagedFrames.__module__ = "widelane"


def _integers(values: Any) -> list[int]:
    return list(map(operator.index, as_list(values)))
