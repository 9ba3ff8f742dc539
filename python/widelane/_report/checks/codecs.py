"""Each codec's kernels on a device, against the CPU's implementation."""

from collections.abc import Iterator

import torch

from ..._frame import Frame
from ..._link import decode, encode
from ..results import fixed_error_limit, require
from .measuring import require_close, require_same_bits, scaled, speed, usable

_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_BOUND = 0.01


def lossless_floats(name: str) -> str:
    return _lossless(usable(name), *_FLOATS)


def lossless_float8(name: str) -> str:
    return _lossless(usable(name), torch.float8_e4m3fn, torch.float8_e5m2)


def lossless_integers(name: str) -> str:
    dtypes = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool)
    return _lossless(usable(name), *dtypes)


def fixed(name: str) -> str:
    device, parts = usable(name), []
    for bits in range(2, 9):
        # Every rate runs on bfloat16, and one rate on the other dtypes.
        for dtype in _FLOATS if bits == 4 else _FLOATS[:1]:
            codec = f"fixed:{bits}"
            for sample in _samples(dtype, device):
                what = f"{codec} of {_name_of(dtype)}"
                # A GPU may round differently when it encodes, so the frames need not be equal.
                for frame in (encode(sample.to(device), codec, "cpu"), encode(sample, codec)):
                    restored = _decode_on_both(frame, device, what)
                    error = require_close(restored, sample, fixed_error_limit(codec), what)
            if bits % 2 == 0 and dtype == torch.bfloat16:
                parts.append(f"{codec} {_speeds(sample, codec, device)} (error {error:.1%})")
    return _sentence(parts)


def bounded(name: str) -> str:
    device, parts = usable(name), []
    for dtype, bound in ((torch.float32, _BOUND), (torch.bfloat16, _BOUND), (torch.int16, 2)):
        codec, what = f"bounded:{bound}", f"bounded of {_name_of(dtype)}"
        for sample in _samples(dtype, device):
            restored = _decode_on_both(_encode_on_both(sample, codec, device, what), device, what)
            largest = float((restored.double() - sample.double()).abs().max())
            require(largest <= bound, f"{what} moved a value by {largest:.3g}, more than {bound}")
        parts.append(f"{_name_of(dtype)} {_speeds(sample, codec, device)}")
    return _sentence(parts)


def _lossless(device: torch.device, *dtypes: torch.dtype) -> str:
    parts = []
    for dtype in dtypes:
        what = f"lossless of {_name_of(dtype)}"
        for sample in _samples(dtype, device):
            if dtype in _FLOATS:
                sample[0, 5, :3] = torch.tensor([torch.nan, -torch.inf, -0.0])
            frame = _encode_on_both(sample, "lossless", device, what)
            require_same_bits(_decode_on_both(frame, device, what), sample, what)
        parts.append(f"{_name_of(dtype)} {_speeds(sample, 'lossless', device)}")
    return _sentence(parts)


def _samples(dtype: torch.dtype, device: torch.device) -> Iterator[torch.Tensor]:
    """Two tensors on the CPU: a small one that ends in partial tiles, and then a large one."""
    for shape in ((3, 333, 192), (scaled(16, device), 4096, 128)):
        values = torch.randn(shape)
        if dtype == torch.bool:
            yield values > 1
        elif dtype.is_floating_point:
            yield values.to(dtype)
        else:
            yield (60 + 12 * values).clamp(0, 127).to(dtype)


def _encode_on_both(sample: torch.Tensor, codec: str, device: torch.device, what: str) -> Frame:
    frame = encode(sample.to(device), codec, "cpu")
    is_same = bytes(frame) == bytes(encode(sample, codec))
    require(is_same, f"the frame of {what} differs from the CPU's")
    return frame


def _decode_on_both(frame: Frame, device: torch.device, what: str) -> torch.Tensor:
    wanted: torch.Tensor = decode(frame, "cpu")
    require_same_bits(decode(frame, device), wanted, f"{what}, compared with the CPU's decoding")
    return wanted


def _speeds(sample: torch.Tensor, codec: str, device: torch.device) -> str:
    tensor = sample.to(device)
    frame = encode(tensor, codec)
    encoding = speed(tensor.nbytes, lambda: encode(tensor, codec), device)
    return f"{encoding} and {speed(tensor.nbytes, lambda: decode(frame), device)}"


def _sentence(speeds: list[str]) -> str:
    return f"GB/s to encode and decode, from Python: {', '.join(speeds)}"


def _name_of(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
