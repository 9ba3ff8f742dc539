"""Codes a live stream of pictures, one packet for each picture."""

import threading
from typing import Any

from . import _frameworks, _native
from ._arguments import CPU, Device, parse_buffer, parse_device, parse_integer
from ._errors import raises_error

_UINT8 = _native.parse_dtype("uint8")


class VideoEncoder:
    """Codes a stream of pictures as HEVC, each predicted from those before.

    `qp` is 0 to 51, and six more double the error. Every `key_interval`th picture is a key picture,
    at which a decoder can start or recover; with 0, only the first is.
    """

    @raises_error
    def __init__(self, qp: int = 22, key_interval: int = 60) -> None:
        self._encoder = _native.VideoEncoder(
            parse_integer("qp", qp, 0, 51), parse_integer("key_interval", key_interval, 0, 1 << 62)
        )
        self._lock = threading.Lock()

    @raises_error
    def encode(self, picture: Any, *, key: bool = False) -> bytes:
        """Takes uint8 [H, W, 3], [3, H, W] or [H, W], on the CPU or a GPU. Returns its packet."""
        framework = _frameworks.of(picture, "the picture")
        device = framework.device_of(picture)
        stream = framework.current_stream(device)
        with self._lock:
            return self._encoder.encode(
                framework.view(picture, device, stream, True), bool(key), stream
            )


class VideoDecoder:
    """Restores a VideoEncoder's packets on `device`. `framework` is as for `decode`."""

    @raises_error
    def __init__(self, device: Device = "cpu", framework: str | None = None) -> None:
        self._device = parse_device(device)
        self._framework = _frameworks.choose(framework, self._device != CPU)
        self._decoder = _native.VideoDecoder()
        self._lock = threading.Lock()

    @raises_error
    def decode(self, packet: Any) -> Any:
        """Returns the picture, or None from a lost packet until the next key picture.

        A damaged packet raises FormatError, and then counts as lost.
        """
        data = parse_buffer("a packet", packet)
        shape = tuple(_native.VideoDecoder.shape_of(data))
        array, address = self._framework.empty(_UINT8, shape, self._device)
        view = _native.View(address, _UINT8, shape, (), self._device, array, True)
        with self._lock:
            restored = self._decoder.decode(
                data, view, self._framework.current_stream(self._device)
            )
        return array if restored else None
