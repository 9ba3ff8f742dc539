"""A coded tensor."""

from typing import Any

from . import _native
from ._arguments import CPU, parse_buffer
from ._errors import raises_error


class Frame:
    """One coded tensor that describes itself, on the host or a GPU. `bytes(frame)` is portable.

    `encode` makes frames. `Frame(data)` reads the header of one in any buffer, without a copy.
    """

    __slots__ = ("__weakref__", "_coded", "_framework", "_origin")

    _coded: _native.Frame
    # The kind of array that was encoded and its device, which decode restores by default.
    _framework: str | None
    _origin: int

    @raises_error
    def __init__(self, data: Any) -> None:
        self._coded = _native.Frame.view(parse_buffer("a frame's data", data))
        self._framework = None
        self._origin = CPU

    @classmethod
    def _of(cls, coded: _native.Frame, framework: str, origin: int) -> "Frame":
        frame = object.__new__(cls)
        frame._coded, frame._framework, frame._origin = coded, framework, origin
        return frame

    @property
    def nbytes(self) -> int:
        """The frame's size."""
        return self._coded.nbytes

    @property
    def ratio(self) -> float:
        """The tensor's bytes over the frame's."""
        return self._coded.ratio

    @property
    def shape(self) -> tuple[int, ...]:
        """The tensor's shape."""
        return self._coded.shape

    @property
    def dtype(self) -> str:
        """The tensor's dtype as torch names it, such as "bfloat16"."""
        return _native.dtype_name(self._coded.dtype)

    @property
    def codec(self) -> str:
        """The codec that wrote the frame, which is never "auto"."""
        return self._coded.codec

    @property
    def device(self) -> str:
        """Where the frame's bytes are: "cpu" or "cuda:N"."""
        return _native.device_name(self._coded.device)

    @raises_error
    def __bytes__(self) -> bytes:
        return self._coded.to_bytes()

    def __reduce__(self) -> tuple[Any, ...]:
        remembered = {"_framework": self._framework, "_origin": self._origin}
        return Frame, (bytes(self),), (None, remembered)

    def __repr__(self) -> str:
        return (
            f"<widelane.Frame {self.codec} {self.dtype}{list(self.shape)} on {self.device}: "
            f"{self.nbytes} bytes, {self.ratio:.2f}x>"
        )


# Pickles name the public path, so they outlive any rearrangement of the private modules.
Frame.__module__ = "widelane"
