"""Workers in other processes, as ranks of torch.distributed. Nothing that is sent is pickled."""

import datetime
import math
import struct
from typing import Any

import torch
import torch.distributed as dist

from .._arguments import Device, parse_device
from .._errors import raises_error
from .._native import Codec, Error
from ._worker import Answer, Call, LocalWorker

_MAGIC = b"WLA1"
_OPEN, _CALL, _CLOSE = range(3)
# A request's header: the magic; the kind of request; the codec's bits (_OPEN) or the dtype (_CALL);
# the numbers of edits, reaches, heads, tokens, queries per head and channels; the scale.
_REQUEST = struct.Struct("<4sBB6If")
# A reply's header: the bytes of KV held, and the length of the error message that follows, if any.
_REPLY = struct.Struct("<qI")
# A request names a dtype by its position here, so this order is part of the protocol.
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_TAG = 0x574C
_MOST_BYTES = 1 << 34
_FOR_EVER = 10 * 365 * 86400


class _Wire:
    def __init__(self, peer: int, group: Any) -> None:
        if not dist.is_initialized():
            raise Error(
                "there is no process group: call torch.distributed.init_process_group first"
            )
        if peer == dist.get_rank() or peer not in dist.get_process_group_ranks(
            group or dist.group.WORLD
        ):
            raise Error(f"rank {peer} is not another rank of the group")
        if "cpu:" not in dist.get_backend_config(group):
            raise Error('workers need a group that carries host tensors, such as one of "gloo"')
        self._peer, self._group = peer, group
        self.bytes = 0

    def send(self, seconds: float, head: bytes, *parts: torch.Tensor) -> None:
        messages = [torch.frombuffer(bytearray(head), dtype=torch.uint8)]
        if parts:
            messages.append(torch.cat([part.reshape(-1).view(torch.uint8) for part in parts]))
        works = [dist.isend(m, self._peer, self._group, _TAG) for m in messages if len(m)]
        for work in works:
            _wait(work, seconds)
        self.bytes += sum(map(len, messages))

    def receive(
        self, seconds: float, *parts: tuple[torch.dtype, tuple[int, ...]]
    ) -> list[torch.Tensor]:
        """Receives tensors packed in one message. Put the widest dtypes first, for alignment."""
        sizes = [dtype.itemsize * math.prod(shape) for dtype, shape in parts]
        if sum(sizes) > _MOST_BYTES:
            raise Error("a message is larger than 16 GiB")
        message = torch.empty(sum(sizes), dtype=torch.uint8, device="cpu")
        if len(message):
            _wait(dist.irecv(message, self._peer, self._group, _TAG), seconds)
        self.bytes += len(message)
        pieces = zip(message.split(sizes), parts, strict=True)
        return [piece.view(dtype).view(shape) for piece, (dtype, shape) in pieces]

    def receive_bytes(self, seconds: float, count: int) -> bytes:
        return self.receive(seconds, (torch.uint8, (count,)))[0].numpy().tobytes()


def _wait(work: Any, seconds: float) -> None:
    work.wait(datetime.timedelta(seconds=seconds))


class RankWorker:
    def __init__(self, rank: int, group: Any, codec: Codec, timeout: float) -> None:
        self.wire, self._timeout = _Wire(rank, group), timeout
        self._bits: int | None = codec.bits
        self.held_bytes = 0

    def answer(self, call: Call) -> Answer:
        if self._bits is not None:
            self.wire.send(self._timeout, _REQUEST.pack(_MAGIC, _OPEN, self._bits, *[0] * 7))
            self._bits = None
        given = [tensor for tensor in (call.tokens, call.queries) if tensor is not None]
        dtype, heads, channels = (
            (given[0].dtype, *given[0].shape[1::2]) if given else (_DTYPES[0], 0, 0)
        )
        tokens, each = (0 if t is None else t.shape[2] for t in (call.tokens, call.queries))
        sizes = len(call.edits), len(call.reaches), heads, tokens, each, channels
        numbers = torch.tensor(
            [n for row in (*call.edits, *call.reaches) for n in row],
            dtype=torch.int64,
            device="cpu",
        )
        self.wire.send(
            self._timeout,
            _REQUEST.pack(_MAGIC, _CALL, _DTYPES.index(dtype), *sizes, call.scale),
            numbers,
            *given,
        )

        self.held_bytes, error_size = _REPLY.unpack(
            self.wire.receive_bytes(self._timeout, _REPLY.size)
        )
        if error_size:
            raise Error(self.wire.receive_bytes(self._timeout, error_size).decode(errors="replace"))
        if call.queries is None:
            return None
        shape = tuple(call.queries.shape)
        log_sum_exps, outputs = self.wire.receive(
            self._timeout, (torch.float32, shape[:-1]), (dtype, shape)
        )
        return outputs, log_sum_exps

    def close(self) -> None:
        self.wire.send(self._timeout, _REQUEST.pack(_MAGIC, _CLOSE, *[0] * 8))


@raises_error
def serve(
    main: int = 0, *, device: Device = "cpu", capacity: int | str | None = None, group: Any = None
) -> None:
    """Makes this rank a worker of the rank `main`, until that detaches.

    It keeps up to `capacity` of KV on `device`: bytes, or a size such as "64GiB". The default is
    half of the host's memory, or nine tenths of what is free on a GPU.
    """
    place = parse_device(device)
    wire, worker = _Wire(main, group), LocalWorker(Codec.parse("raw", -1), capacity, place)
    while True:
        magic, kind, variant, *sizes, scale = _REQUEST.unpack(
            wire.receive_bytes(_FOR_EVER, _REQUEST.size)
        )
        if magic != _MAGIC:
            raise Error(f"rank {main} does not speak this version of Widelane's protocol")
        if kind == _CLOSE:
            return
        if kind == _OPEN:
            worker = LocalWorker(
                Codec.parse(f"fixed:{variant}" if variant else "raw", -1), capacity, place
            )
            continue
        call = _receive_call(wire, _DTYPES[variant], sizes, scale)
        try:
            answer = worker.answer(call)
        except (Error, MemoryError) as error:
            error_bytes = torch.frombuffer(
                bytearray(str(error).encode() or b"?"), dtype=torch.uint8
            )
            wire.send(_FOR_EVER, _REPLY.pack(worker.held_bytes, len(error_bytes)), error_bytes)
        else:
            wire.send(_FOR_EVER, _REPLY.pack(worker.held_bytes, 0), *reversed(answer or ()))


def _receive_call(wire: _Wire, dtype: torch.dtype, sizes: list[int], scale: float) -> Call:
    edits, reaches, heads, tokens, each, channels = sizes
    listed, reached, kv, queries = wire.receive(
        _FOR_EVER,
        (torch.int64, (edits, 3)),
        (torch.int64, (reaches, 2)),
        (dtype, (2, heads, tokens, channels)),
        (dtype, (reaches, heads, each, channels)),
    )
    return Call(
        list(map(tuple, listed.tolist())),
        kv,
        list(map(tuple, reached.tolist())),
        queries if reaches else None,
        scale,
    )
