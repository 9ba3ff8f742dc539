"""Transfers that run while the caller, and its streams, get on with other work."""

import sys
from collections.abc import Callable
from typing import Any

from . import _frameworks, _native
from ._arguments import CPU, Device, parse_codec, parse_device, parse_stream
from ._errors import raises_error
from ._frame import Frame
from ._link import as_frame, destination_of
from ._native import Codec, Error, View
from ._pages import PagedFrames, Pages


class Transfer:
    """The handle of a queued transfer, which runs on if the handle or its tensors are dropped."""

    __slots__ = ("_finish", "_gpu", "_output", "_running")

    def __init__(
        self,
        running: _native.Transfer,
        gpu: int,
        output: Any = None,
        finish: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        """Users get one from `encode_async`, `decode_async` or `move_async`."""
        self._running, self._gpu, self._output, self._finish = running, gpu, output, finish

    def done(self) -> bool:
        """Whether it has ended, well or badly. It never waits."""
        return self._running.done()

    @raises_error
    def wait_on(self, stream: Any = None) -> Any:
        """Has a stream, by default torch's current one, wait for the end. The caller goes on.

        Returns the tensors that the transfer writes, for use on that stream. An encoding has none.
        """
        if self._gpu == CPU:
            self._running.wait_on(CPU, 0)
        elif stream is None:
            torch = sys.modules.get("torch")
            framework = _frameworks.named(
                "torch" if torch and torch.cuda.is_initialized() else "dlpack"
            )
            self._running.wait_on(self._gpu, framework.current_stream(self._gpu))
        else:
            gpu = getattr(stream, "device_index", self._gpu)
            self._running.wait_on(gpu, parse_stream(stream))
        if self._finish is not None:
            return None
        for array in self._output if isinstance(self._output, list) else [self._output]:
            if not isinstance(array, Pages):
                _frameworks.of(array).note_use(array, stream)
        return self._output

    @raises_error
    def result(self) -> Any:
        """Waits, and returns the frames or the tensors. It raises this transfer's own error."""
        frames = self._running.result()
        if self._output is None and self._finish is not None:
            self._output = self._finish(frames)
        return self._output


Transfer.__module__ = "widelane"


@raises_error
def encode_async(
    t: Any, codec: Any = "lossless", device: "Device | None" = None, *, channel_axis: int = -1
) -> Transfer:
    """Queues `encode` of a tensor, of a list of them with one codec or a list, or of `Pages`.

    Work that is queued on the current stream afterwards may overwrite the source.
    """
    if isinstance(t, Pages):
        if device is not None and parse_device(device) != CPU:
            raise Error('the frames of a paged cache land on the host: pass device="cpu"')
        parsed = parse_codec(codec, channel_axis)
        return Transfer(
            t._encode(parsed),
            t._device,
            None,
            lambda frames: PagedFrames(frames, parsed.spec, t.tokens, channel_axis),
        )
    is_list = isinstance(t, (list, tuple))
    views, names, source, stream = _views_of(t if is_list else (t,), is_written=False)
    target = source if device is None else parse_device(device)
    running = _native.encode_async(views, views, _codecs_of(codec, channel_axis), target, stream)

    def finish(made: list[_native.Frame]) -> Any:
        frames = [Frame._of(each, name, source) for each, name in zip(made, names, strict=True)]
        return frames if is_list else frames[0]

    return Transfer(running, source if target == CPU else target, None, finish)


@raises_error
def decode_async(
    frame: Any, out: Any = None, device: "Device | None" = None, framework: str | None = None
) -> Transfer:
    """Queues `decode` of a frame, of a list of them, or of `PagedFrames`.

    `out` is the tensor, list of tensors or `Pages` to write, which nothing may touch before
    `wait_on` or `result`. Without it, `device` and `framework` are as for `decode`.
    """
    if out is not None and (device is not None or framework is not None):
        raise Error("pass either out, or device and framework")
    if type(frame) is Frame and out is None:
        adapter, target = destination_of(frame, device, framework)
        coded = frame._coded
        out, address = adapter.empty(coded.dtype, coded.shape, target)
        stream = adapter.current_stream(target)
        running = _native.decode_packed_async((coded, out), [coded], address, target, stream)
        return Transfer(running, target, out)
    if isinstance(frame, PagedFrames) or isinstance(out, Pages):
        if not (isinstance(frame, PagedFrames) and isinstance(out, Pages)):
            raise Error("PagedFrames are decoded into Pages: pass both, the latter as out")
        return Transfer(out._decode(frame), out._device, out)

    is_list = isinstance(frame, (list, tuple))
    frames = list(map(as_frame, frame)) if is_list else [as_frame(frame)]
    if out is None:
        places = [(f._coded, *destination_of(f, device, framework)) for f in frames]
        outs = [adapter.empty(c.dtype, c.shape, target)[0] for c, adapter, target in places]
    elif is_list != isinstance(out, (list, tuple)):
        raise Error("out must be a list for a list of frames, and a tensor for one frame")
    else:
        outs = list(out) if is_list else [out]
    views, _, target, stream = _views_of(outs, is_written=True)
    sources = [f._coded for f in frames]
    running = _native.decode_async((sources, views), sources, views, stream)
    return Transfer(running, target, outs if is_list else outs[0])


@raises_error
def move_async(t: Any, device: Device, codec: Any = "auto", *, channel_axis: int = -1) -> Transfer:
    """Queues `move` of a tensor, or of a list of them with one codec or a list.

    The results are new, contiguous and outside autograd. Work that is queued on the current stream
    afterwards may overwrite the source.
    """
    is_list = isinstance(t, (list, tuple))
    arrays = t if is_list else (t,)
    sources, _, source, source_stream = _views_of(arrays, is_written=False)
    target = parse_device(device)
    outs = []
    for array, view in zip(arrays, sources, strict=True):
        adapter = _frameworks.of(array)
        if adapter.NAME == "numpy" and target != CPU:
            adapter = _frameworks.default(True)
        outs.append(adapter.empty(view.dtype, view.shape, target, source != CPU == target)[0])
    targets, _, _, stream = _views_of(outs, is_written=True)
    codecs = _codecs_of(codec, channel_axis)
    running = _native.move_async(
        (sources, targets), sources, targets, codecs, source_stream, stream
    )
    return Transfer(running, source if target == CPU else target, outs if is_list else outs[0])


def _views_of(arrays: Any, is_written: bool) -> tuple[list[View], list[str], int, int]:
    """Their views and frameworks' names, their device, and the stream current for the first."""
    views: list[View] = []
    names = []
    device, stream = CPU, 0
    for array in arrays:
        framework = _frameworks.of(array)
        own = framework.device_of(array)
        if not views:
            device, stream = own, framework.current_stream(own)
        elif own != device:
            both = " and ".join(map(_native.device_name, (device, own)))
            raise Error(f"the tensors of one transfer must share a device; got {both}")
        views.append(framework.view(array, device, stream, not is_written))
        names.append(framework.NAME)
        if is_written:
            _frameworks.note_write(array, views[-1], framework)
    return views, names, device, stream


def _codecs_of(codec: Any, channel_axis: int) -> list[Codec]:
    if isinstance(codec, (list, tuple)):
        return [parse_codec(spec, channel_axis) for spec in codec]
    return [parse_codec(codec, channel_axis)]
