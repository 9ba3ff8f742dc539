"""encode_into and decode_into, in the caller's memory."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from samples import Foreign, activations, assert_identical

import widelane as wl

CODECS = ["lossless", "raw", "fixed:4", "bounded:0.25"]
TOLERANCES = {"fixed:4": 3, "bounded:0.25": 0.25}


def make_batch(device, codec="lossless", **placement):
    """Tensors of several shapes and layouts, and all that a round trip of them needs."""
    placement = placement or {"device": device}
    tensors = [
        activations(device=device),
        activations((70, 33), torch.float32, device).T,
        activations((0, 8), device=device),
        activations((1, 128), torch.float16, device),
    ]
    outputs = [torch.zeros_like(t) for t in tensors]
    room = max(wl.workspace_bytes(tensors, codec), wl.workspace_bytes(outputs, codec))
    return SimpleNamespace(
        codec=codec,
        tensors=tensors,
        outputs=outputs,
        frames=[
            torch.zeros(wl.max_frame_bytes(t, codec), dtype=torch.uint8, **placement)
            for t in tensors
        ],
        sizes=torch.zeros(4, dtype=torch.int64, **placement),
        statuses=torch.zeros(4, dtype=torch.int32, **placement),
        workspace=torch.empty(room, dtype=torch.uint8, device=device),
    )


def encode(b, **options):
    wl.encode_into(b.tensors, b.frames, b.sizes, b.workspace, b.codec, **options)


def decode(b, **options):
    wl.decode_into(b.frames, b.outputs, b.statuses, b.workspace, b.codec, **options)


def assert_restored(b):
    wl.check(b.statuses)
    for t, frame, size, output in zip(b.tensors, b.frames, b.sizes, b.outputs, strict=True):
        assert_identical(output, wl.decode(frame[: int(size)].cpu().numpy()))
        torch.testing.assert_close(output, t, rtol=0, atol=TOLERANCES.get(b.codec, 0))


@pytest.mark.parametrize("codec", CODECS)
def test_round_trip(device, codec):
    b = make_batch(device, codec)
    encode(b)
    decode(b)
    assert_restored(b)


def test_an_empty_batch(device):
    b = make_batch(device)
    b.tensors = b.outputs = b.frames = []
    encode(b)
    decode(b)
    assert not b.sizes.any()
    assert not b.statuses.any()


def test_frames_and_results_in_pinned_memory(cuda):
    b = make_batch(cuda, pin_memory=True)
    encode(b)
    decode(b)
    torch.cuda.synchronize()
    assert_restored(b)


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_numpy_and_dlpack(wrap):
    array = activations((8, 30, 20), torch.float32).numpy()
    output = np.zeros_like(array)
    tensors, outputs = [wrap(array[::-1])], [wrap(output[::-1])]
    frames = [wrap(np.empty(wl.max_frame_bytes(tensors[0], channel_axis=1), np.uint8))]
    workspace = wrap(np.empty(wl.workspace_bytes(tensors, channel_axis=1), np.uint8))
    sizes, statuses = wrap(np.zeros(1, np.int64)), wrap(np.zeros(1, np.int32))
    wl.encode_into(tensors, frames, sizes, workspace, channel_axis=1)
    wl.decode_into(frames, outputs, statuses, workspace, channel_axis=1)
    wl.check(statuses)
    np.testing.assert_array_equal(output, array)


def test_damage_marks_one_tensor_until_it_is_cleared(device):
    b = make_batch(device)
    encode(b)
    middle = int(b.sizes[1]) // 2
    b.frames[1][middle] ^= 4
    decode(b)
    assert (b.statuses != 0).tolist() == [False, True, False, False]
    assert b.outputs[1].isnan().any()
    assert_identical(b.outputs[0], b.tensors[0])

    b.frames[1][middle] ^= 4
    decode(b)
    with pytest.raises(wl.FormatError, match="frame 1: "):
        wl.check(b.statuses)
    b.statuses.zero_()
    assert_restored(b)


def test_a_frame_of_another_codec_is_a_failure(device):
    b = make_batch(device, "raw")
    b.workspace = make_batch(device, "fixed:4").workspace.repeat(2)
    b.frames[0] = torch.frombuffer(bytearray(bytes(wl.encode(b.tensors[0]))), dtype=torch.uint8)
    b.frames[0] = b.frames[0].to(device)
    b.codec = "fixed:4"
    decode(b)
    with pytest.raises(wl.FormatError, match=r"frame 0: .*header"):
        wl.check(b.statuses)


@pytest.mark.parametrize("codec", CODECS)
def test_a_cuda_graph_replays_on_new_data(cuda, codec):
    b = make_batch(cuda, codec)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        encode(b)
        decode(b)
    for seed in (1, 2):
        for t in b.tensors:
            t.copy_(activations(t.shape, t.dtype, seed=seed))
        graph.replay()
        assert_restored(b)


@pytest.mark.parametrize("spell", [lambda s: s, lambda s: s.cuda_stream], ids=["object", "handle"])
def test_work_is_only_queued_and_on_the_given_stream(cuda, spell):
    b = make_batch(cuda)
    encode(b)  # The first launch of a kernel loads it, which may wait for the GPU.
    decode(b)
    stream = torch.cuda.Stream()
    fresh = activations(device=cuda, seed=1)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
        b.tensors[0].copy_(fresh)
    allocated = torch.cuda.memory_stats()["allocation.all.allocated"]
    encode(b, stream=spell(stream))
    decode(b, stream=spell(stream))
    assert not stream.query()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocated
    stream.synchronize()
    assert_identical(b.outputs[0], fresh)


def first(items, replacement):
    return [replacement, *items[1:]]


MISTAKES = [
    (encode, "tensors", lambda t: t[0], "tensors must be a list"),
    (encode, "tensors", lambda t: first(t, None), r"tensors\[0\] must be"),
    (encode, "tensors", lambda t: first(t, t[0]._neg_view()), r"tensors\[0\]: .*resolve_neg"),
    (encode, "frames", lambda f: f[:3], "4 tensors but 3 frames"),
    (encode, "frames", lambda f: first(f, f[0][:64]), "frame"),
    (encode, "frames", lambda f: first(f, f[0].view(torch.int8)), "must be uint8, not int8"),
    (encode, "frames", lambda f: first(f, f[0].repeat(2)[::2]), r"frames\[0\] must be contiguous"),
    (encode, "sizes", lambda s: s.int(), "sizes must be int64, not int32"),
    (encode, "sizes", lambda s: s[:3], "sizes has 3 elements"),
    (encode, "sizes", lambda s: s[:1].expand(4), "sizes must be contiguous"),
    (encode, "workspace", lambda w: w[:0], "workspace"),
    (encode, "workspace", lambda w: None, "workspace must be"),
    (encode, "codec", lambda c: "auto", "auto"),
    (decode, "statuses", lambda s: s.long(), "statuses must be int32, not int64"),
    (decode, "statuses", lambda s: s[:0], "statuses has 0 elements"),
    (decode, "outputs", lambda t: [t[0], t[1][:1].expand(33, -1), *t[2:]], "overlap|stride"),
]


@pytest.mark.parametrize(("call", "field", "spoil", "message"), MISTAKES)
def test_mistakes_are_named(device, call, field, spoil, message):
    b = make_batch(device)
    setattr(b, field, spoil(getattr(b, field)))
    with pytest.raises(wl.Error, match=message):
        call(b)


@pytest.mark.parametrize("wrap", [np.asarray, Foreign])
def test_read_only_memory_is_never_written(cpu, wrap):
    b = make_batch(cpu)
    encode(b)
    b.frames = [wrap(np.frombuffer(frame.numpy().tobytes(), np.uint8)) for frame in b.frames]
    decode(b)
    assert_identical(b.outputs[0], b.tensors[0])
    with pytest.raises(wl.Error, match=r"frames\[0\] is read-only"):
        encode(b)
    b.outputs[1] = wrap(np.frombuffer(bytes(33 * 70 * 4), np.float32).reshape(33, 70))
    with pytest.raises(wl.Error, match=r"tensors\[1\] is read-only"):
        decode(b)


def test_an_array_that_needs_a_copy_is_refused():
    with pytest.raises(wl.Error, match="native byte order"):
        wl.workspace_bytes([np.zeros(4, ">f4")])


def test_memory_that_the_device_cannot_reach_is_refused(cuda, cpu):
    b = make_batch(cuda)
    b.sizes = b.sizes.cpu()
    with pytest.raises(wl.Error, match="sizes is on cpu, but must be on cuda:0 or in pinned"):
        encode(b)
    b.tensors[1] = b.tensors[1].cpu().pin_memory()
    with pytest.raises(wl.Error, match=r"tensors\[1\] is on cpu"):
        encode(b)
    b = make_batch(cpu)
    b.workspace = b.workspace.to(cuda)
    with pytest.raises(wl.Error, match="workspace is on cuda:0, but must be on cpu"):
        encode(b)
