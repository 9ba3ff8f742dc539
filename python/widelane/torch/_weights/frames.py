"""How a weight is cut into frames, and the coding of those."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from ... import _native, _torch
from ..._arguments import CPU
from ..._batch import check
from ..._native import Codec, DecodePlan, View

#: The most of a weight that crosses the link in one copy and is decoded by one launch.
SEGMENT_BYTES = 128 << 20
#: Frames and buffers start at multiples of this, as torch's own allocations on a GPU do.
ALIGNMENT = 512
#: A tensor of at most this many vectors is no matrix: Mamba's state, or a convolution over time.
THIN_VECTORS = 16
RAW, LOSSLESS = Codec.parse("raw", -1), Codec.parse("lossless", -1)

_UINT8 = _native.parse_dtype("uint8")
# Whoever uses these views holds their memory.
_NO_OWNER = ()
# The size of a frame where few are read at a time. Each expert has its own, unless it is tiny.
_LOOKUP_FRAME_BYTES, _EXPERT_FRAME_BYTES = 4 << 20, 16 << 10
# The codecs work on tiles of 512 rows and 64 columns.
_TILE_ROWS, _TILE_COLUMNS = 512, 64


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The memory of a tensor that has no gaps."""
    return tensor.detach().permute(_torch.memory_order(tensor)).view(-1).view(torch.uint8)


class Form:
    """A weight's memory as rows, along its slowest axis. Each frame holds whole rows."""

    def __init__(self, like: torch.Tensor, is_lookup_table: bool = False) -> None:
        self.dtype, self.shape, self.stride = like.dtype, like.shape, like.stride()
        self.nbytes = like.nbytes
        sizes = [self.shape[axis] for axis in _torch.memory_order(like) if self.shape[axis] > 1]
        self.rows, self.row_bytes = sizes[0], self.nbytes // sizes[0]
        # A convolution's last axis is too short to be the channels.
        is_wide = len(sizes) > 1 and sizes[-1] >= _TILE_COLUMNS
        columns = sizes[-1] if is_wide else math.prod(sizes[1:])
        self._dtype_number = _torch.number_of(self.dtype)

        self.has_experts = like.dim() == 3 and min(self.shape[1:]) > THIN_VECTORS
        frame_bytes = SEGMENT_BYTES
        if is_lookup_table or self.has_experts:
            frame_bytes = _LOOKUP_FRAME_BYTES if is_lookup_table else _EXPERT_FRAME_BYTES
        most_rows = max(1, frame_bytes // self.row_bytes)
        if _TILE_ROWS <= most_rows < self.rows:
            most_rows -= most_rows % _TILE_ROWS
        self.frame_rows = min(most_rows, self.rows)
        self.frame_bytes = self.frame_rows * self.row_bytes
        self.frames = -(-self.rows // self.frame_rows)
        self.frames_per_segment = min(self.frames, max(1, SEGMENT_BYTES // self.frame_bytes))
        self.segments = self.batches(range(self.frames))
        #: Whether look_up() takes rows from it one segment at a time.
        self.is_read_in_segments = (
            is_lookup_table and len(self.segments) > 1 and self.stride == (self.shape[-1], 1)
        )
        starts = range(0, self.nbytes, self.frame_bytes)
        counts = (min(self.frame_bytes, self.nbytes - at) // self.dtype.itemsize for at in starts)
        self._frame_shapes = [(n // columns, columns) if columns > 1 else (n,) for n in counts]

    def batches(self, frames: Sequence[int]) -> list[Sequence[int]]:
        step = self.frames_per_segment
        return [frames[first : first + step] for first in range(0, len(frames), step)]

    def views(self, frames: Sequence[int], address: int, device: int) -> list[View]:
        """These frames' parts of a weight whose first byte is at `address`."""
        dtype, step, shapes = self._dtype_number, self.frame_bytes, self._frame_shapes
        return [
            View(address + i * step, dtype, shapes[i], (), device, _NO_OWNER, True) for i in frames
        ]

    def workspace_bytes(self, codec: Codec, device: int) -> int:
        """What coding any one batch of frames needs."""
        return _native.workspace_bytes(self.views(self.segments[0], ALIGNMENT, device), codec)

    def most_segment_bytes(self, codec: Codec) -> int:
        view = self.views([0], ALIGNMENT, CPU)[0]
        most = max(_native.max_frame_bytes(view, each) for each in (codec, RAW))
        return aligned(most) * self.frames_per_segment

    def tensor_in(self, data: torch.Tensor) -> torch.Tensor:
        # As a view, a parameter would keep `data` alive even after it has been moved.
        return data.view(self.dtype).as_strided(self.shape, self.stride).detach()


class Extent(NamedTuple):
    start: int
    end: int


@dataclass(frozen=True, eq=False)
class Coded:
    """A weight's frames, one after another in `data`."""

    codec: Codec
    data: torch.Tensor
    extents: list[Extent]


class Segment:
    """Consecutive frames of a weight, which cross the link in one copy and share a launch."""

    __slots__ = ("address", "data", "plan", "size")

    def __init__(
        self, form: Form, coded: Coded, frames: Sequence[int], statuses: View, device: int
    ) -> None:
        extents = [coded.extents[frame] for frame in frames]
        first, last = extents[0].start, extents[-1].end
        self.data, self.size = coded.data[first:last], last - first
        self.address = self.data.data_ptr()
        within = [Extent(start - first, end - first) for start, end in extents]
        #: It decodes `data`, or a copy of that, into a weight at any address.
        self.plan = plan_decoding(form, coded.codec, frames, within, statuses, device)


def plan_decoding(
    form: Form,
    codec: Codec,
    frames: Sequence[int],
    extents: Sequence[Extent],
    statuses: View,
    device: int,
) -> DecodePlan:
    """`extents` says where these frames lie, from the address that the plan will be given."""
    sources = [
        View(start, _UINT8, (end - start,), (), device, _NO_OWNER, True) for start, end in extents
    ]
    return DecodePlan(sources, form.views(frames, 0, device), statuses, codec)


def encode(form: Form, data: torch.Tensor, codec: Codec) -> Coded:
    """Codes a weight's bytes on their own device, and waits for that."""
    device = _torch.device_of(data)
    workspace = data.new_empty(form.workspace_bytes(codec, device))
    sizes = data.new_empty(form.frames_per_segment, dtype=torch.int64)
    room = form.most_segment_bytes(codec) // form.frames_per_segment
    packed = data.new_empty(room * form.frames)
    scratch = data.new_empty(room * form.frames_per_segment) if form.frames > 1 else packed
    extents: list[Extent] = []
    end = 0
    for batch in form.segments:
        slots = scratch.split(room)[: len(batch)]
        _native.encode_into(
            form.views(batch, data.data_ptr(), device),
            [_torch.view_in_place(slot) for slot in slots],
            _torch.view_in_place(sizes),
            _torch.view_in_place(workspace),
            codec,
            _torch.current_stream(device),
        )
        for slot, size in zip(slots, sizes.tolist(), strict=False):
            if size < 0:
                raise _native.Error("the GPU did not run the encoder's blocks, and it gave up")
            if scratch is not packed:
                packed[end : end + size] = slot[:size]
            extents.append(Extent(end, end + size))
            end += aligned(size)
    return Coded(codec, packed[:end], extents)


def round_trip(matrix: torch.Tensor, codec: Codec) -> tuple[torch.Tensor, int]:
    """A matrix as it would be after offloading, and the size of its frames."""
    form = Form(matrix)
    coded = encode(form, bytes_of(matrix), codec)
    return decode_whole(form, coded, matrix.device), len(coded.data)


def decode_whole(form: Form, coded: Coded, device: torch.device) -> torch.Tensor:
    """Decodes on this device, wherever the frames are, and waits to verify them."""
    coded = replace(coded, data=coded.data.to(device))
    data = coded.data.new_empty(form.nbytes)
    statuses = data.new_zeros(form.frames_per_segment, dtype=torch.int32)
    index = _torch.device_of(data)
    workspace = _torch.view_in_place(data.new_empty(form.workspace_bytes(coded.codec, index)))
    for frames in form.segments:
        segment = Segment(form, coded, frames, _torch.view_in_place(statuses), index)
        segment.plan.queue(
            segment.address, data.data_ptr(), workspace, _torch.current_stream(index)
        )
    check(statuses)
    return form.tensor_in(data)
