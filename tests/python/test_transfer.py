"""Queued transfers, as Python programs use them."""

import ctypes
import gc
import pickle
import subprocess
import threading
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from samples import Foreign, activations, assert_identical, random_bits, relative_error
from tiny_models import cache_of, make_model, profile_of, random_ids

import widelane as wl
from widelane import _fetch

SHAPE = (8, 4096, 128)


def delay():
    """Keeps the current stream busy for about half a second."""
    torch.cuda._sleep(1_000_000_000)


def mixed(device):
    tensors = [
        random_bits((777,), torch.uint8, device),
        activations(device=device),
        activations((70, 90), torch.float32, device).T,
        torch.arange(5000, device=device),
        activations((0, 64), torch.float16, device),
    ]
    return tensors, ["raw", "lossless", "fixed:6", "auto", "lossless"]


def through(tensors, codecs):
    return [wl.decode(wl.encode(t, codec)) for t, codec in zip(tensors, codecs, strict=True)]


def damaged(t):
    data = bytearray(bytes(wl.encode(t)))
    data[len(data) // 2] ^= 1
    return data


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


@pytest.mark.parametrize("codec", ["raw", "lossless", "fixed:4", "bounded:0.05"])
def test_it_gives_what_the_blocking_calls_give(codec, device, target):
    t = activations(device=device)
    transfer = wl.encode_async(t, codec, device=target)
    frame = transfer.result()
    assert transfer.done()
    assert transfer.result() is frame
    assert frame.device == str(target)
    assert bytes(frame) == bytes(wl.encode(t, codec))
    expected = wl.decode(frame)
    assert_identical(wl.decode_async(frame).result(), expected)
    assert_identical(wl.move_async(t, target, codec).result(), expected.to(target))


def test_a_list_of_mixed_dtypes_and_codecs(device, target):
    tensors, codecs = mixed(device)
    frames = wl.encode_async(tensors, codecs, device=target).result()
    restored = wl.decode_async(frames).result()
    moved = wl.move_async(tensors, target, codecs).result()
    for expected, one, other in zip(through(tensors, codecs), restored, moved, strict=True):
        assert_identical(one, expected)
        assert_identical(other, expected.to(target))
    assert wl.encode_async([]).result() == wl.decode_async([]).result() == []


def test_out_may_be_strided_or_misaligned(device):
    t = activations((300, 64), device=device)
    data = bytes(wl.encode(t))
    for out in (t.new_zeros(64, 300).T, t.new_zeros(t.numel() + 1)[1:].view_as(t)):
        assert wl.decode_async(data, out=out).result() is out
        assert torch.equal(out, t)


def test_autograd_notices_that_out_was_overwritten(device):
    x = torch.randn(64, device=device, requires_grad=True)
    factor = torch.randn_like(x)
    loss = (x * factor).sum()
    wl.decode_async(wl.encode(factor + 1), out=factor).result()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        assert torch.equal(wl.decode_async(wl.encode(factor), out=factor * 0).result(), factor)


def test_other_frameworks(device):
    array = np.arange(6000, dtype=np.float32).reshape(60, 100)
    frame = wl.encode_async(array).result()
    assert np.array_equal(wl.decode_async(frame).result(), array)
    assert np.array_equal(torch.as_tensor(wl.move_async(array, device).result()).cpu(), array)
    t = activations(device=device)
    frame = wl.encode_async(Foreign(t), device="cpu").result()
    assert torch.equal(torch.from_dlpack(wl.decode_async(frame).result()), t)


def test_bad_arguments_are_refused_by_the_call(device):
    t = activations(device=device)
    frame = wl.encode(t)
    for words, call in {
        "2 tensors were given with 3 codecs": lambda: wl.encode_async([t, t], ["raw"] * 3),
        "not int64": lambda: wl.encode_async([t, t.long()], "fixed:4"),
        "calibrated": lambda: wl.encode_async(t, "calibrated:1.5"),
        "the output is float32": lambda: wl.decode_async(frame, out=t.float()),
        "1 tensors were given with 2 frames": lambda: wl.decode_async([frame] * 2, out=[t]),
        "out must be a list": lambda: wl.decode_async([frame], out=t),
        "read-only": lambda: wl.decode_async(frame, out=np.frombuffer(bytes(8), np.uint8)),
        "either out": lambda: wl.decode_async(frame, out=t, device="cpu"),
        "PagedFrames": lambda: wl.decode_async(frame, out=wl.Pages([(t[None], None)])),
    }.items():
        with pytest.raises(wl.Error, match=words):
            call()


def test_a_failure_is_its_transfers_alone(device):
    t = activations(device=device)
    bad = wl.decode_async(damaged(t), device=device)
    wl.decode_async(damaged(t), device=device)
    good = wl.decode_async(wl.encode(t, device="cpu"))
    assert_identical(good.result(), t)
    wl.synchronize()
    assert bad.done()
    for _ in range(2):
        with pytest.raises(wl.FormatError, match="checksum"):
            bad.result()


def test_an_adapters_last_failed_prefetch_is_raised_and_reaches_no_other(device):
    t, codec = activations(device=device), _fetch.offload_codec("lossless")
    sound, spoilt = _fetch.to_host(t, codec), _fetch.to_host(t, codec)
    ctypes.c_uint8.from_address(spoilt.address + spoilt.nbytes // 2).value ^= 1

    def fetch(frame):
        return _fetch.fetch_decoded([frame], t.nbytes, device, _fetch.FailureWatch()).take()

    def fetch_both():
        fetch(spoilt)
        assert torch.equal(fetch(sound).view(t.dtype).view_as(t), t)
        wl.synchronize()

    with pytest.raises(wl.FormatError, match="checksum"):
        fetch_both()
    wl.synchronize()


def pool_of(device, seed):
    return [
        tuple(
            activations((12, 2, 16, 64), device=device, seed=seed + 2 * layer + side)
            for side in (0, 1)
        )
        for layer in range(3)
    ]


@pytest.mark.parametrize("codec", ["raw", "lossless", "fixed:8", "bounded:0.01"])
def test_pages_land_only_in_their_blocks(codec, device, target):
    source, restored = pool_of(device, 0), pool_of(target, 10)
    pages = wl.Pages(source, [7, 2, 11], 0, 40, exact=[1])
    frames = pickle.loads(pickle.dumps(wl.encode_async(pages, codec, device="cpu").result()))
    assert (frames.codec, frames.tokens) == (codec, 40)
    wl.decode_async(frames, out=wl.Pages(restored, [0, 1, 2], 0, 40, exact=[1])).result()
    for layer, pairs in enumerate(zip(source, restored, pool_of(target, 10), strict=True)):
        for pool, *others in zip(*pairs, strict=True):
            sent, arrived, before = (
                t.transpose(0, 1).flatten(1, 2).cpu() for t in (pool[[7, 2, 11]], *others)
            )
            is_exact = layer == 1 or codec in ("raw", "lossless")
            assert relative_error(arrived[:, :40], sent[:, :40]) <= (0 if is_exact else 0.02)
            assert torch.equal(arrived[:, 40:], before[:, 40:])


def test_calibrated_pages(device):
    ids, profile = random_ids(1, 300), profile_of("qwen3")
    cache = cache_of(make_model("qwen3").to(device), ids)
    source = [(layer.keys.clone(), layer.values.clone()) for layer in cache.layers]
    transfer = wl.encode_async(wl.Pages(source, profile=profile, ids=ids[0]), "calibrated:4")
    for pair in source:
        for t in pair:
            t.zero_()
    frames = pickle.loads(pickle.dumps(transfer.result()))
    assert frames.nbytes < sum(t.nbytes for pair in source for t in pair) / 4
    wl.decode_async(frames, out=wl.Pages(source, profile=profile)).result()
    for (keys, values), layer in zip(source, cache.layers, strict=True):
        assert relative_error(keys, layer.keys) < 0.15
        assert relative_error(values, layer.values) < 0.15
    with pytest.raises(wl.Error, match="needs a profile"):
        wl.encode_async(wl.Pages(source), "calibrated:4")


@pytest.mark.parametrize(("scale", "most_bits"), [(1.3, 6), (1000, 11)])
def test_calibrated_pages_that_the_profile_does_not_fit_take_bits_and_no_damage(
    scale, most_bits, device
):
    """The first are coded a second time, and the others by `fixed`."""
    ids, profile = random_ids(1, 300), profile_of("qwen3")
    layers = cache_of(make_model("qwen3").to(device), ids).layers

    def coded(factor):
        source = [(layer.keys.clone(), layer.values * factor) for layer in layers]
        transfer = wl.encode_async(wl.Pages(source, profile=profile, ids=ids[0]), "calibrated:1.5")
        for _, values in source:
            values.zero_()
        frames = transfer.result()
        wl.decode_async(frames, out=wl.Pages(source, profile=profile)).result()
        errors = [relative_error(k, x.keys) for (k, _), x in zip(source, layers, strict=True)]
        assert relative_error(source[-1][1], layers[-1].values * factor) < 0.4
        return 8 * frames.nbytes / sum(2 * keys.numel() for keys, _ in source), max(errors)

    (usual_bits, usual_error), (bits, error) = coded(1), coded(scale)
    assert usual_bits + 1 < bits < most_bits
    assert error < usual_error


@pytest.mark.parametrize("codec", ["auto", "raw", "lossless", "fixed:4"])
def test_the_caller_never_waits_and_may_overwrite_the_source(codec, cuda):
    t = activations(SHAPE, device=cuda)
    frame = wl.encode(t, codec, device="cpu")
    expected, source, other = wl.decode(frame), t.clone(), torch.cuda.Stream()

    def queue_all():
        source.copy_(t)
        transfers = [
            wl.encode_async(source, codec, device="cpu"),
            wl.move_async(source, "cpu", codec),
            wl.move_async(source, cuda, codec),
            wl.decode_async(frame),
        ]
        source.zero_()
        with torch.cuda.stream(other):
            return transfers, [transfer.wait_on().clone() for transfer in transfers[2:]]

    queue_all()  # CUDA waits for the device when it first loads a kernel.
    wl.synchronize()
    torch.cuda.synchronize()
    gc.collect()
    delay()
    late = torch.cuda.current_stream().record_event()
    transfers, clones = queue_all()
    assert not any(transfer.done() for transfer in transfers)
    assert not late.query()
    other.synchronize()
    results = [wl.decode(transfers[0].result()), transfers[1].result().cuda(), *clones]
    assert all(torch.equal(result, expected) for result in results)


def test_a_handle_and_its_tensors_may_be_dropped(cuda):
    t = activations(SHAPE, device=cuda)
    frame = wl.encode(t, device="cpu")
    torch.cuda.synchronize()
    before, side = torch.cuda.memory_allocated(), torch.cuda.Stream()
    source = t.clone()
    kept = weakref.ref(source)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        delay()
        encoding = wl.encode_async(source, device="cpu")
        wl.decode_async(frame)
        wl.encode_async(t, device="cpu")
        bystanders = [torch.ones_like(t) for _ in range(3)]
    del source
    bystanders += [torch.ones_like(t) for _ in range(3)]
    assert bytes(encoding.result()) == bytes(frame)
    torch.cuda.synchronize()
    assert all(bool((each == 1).all()) for each in bystanders)
    del bystanders
    assert eventually(lambda: kept() is None and torch.cuda.memory_allocated() == before)


def test_threads_queue_side_by_side(cuda):
    failures = []

    def work(seed):
        with torch.cuda.stream(torch.cuda.Stream()):
            tensors = [activations((4, 999, 128), device=cuda, seed=seed + i) for i in range(10)]
            sent = [wl.encode_async(t, device="cpu") for t in tensors]
            back = [wl.decode_async(transfer.result()) for transfer in sent]
            failures.append(not all(map(torch.equal, (b.wait_on() for b in back), tensors)))

    threads = [threading.Thread(target=work, args=(100 * i,)) for i in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert failures == [False] * 4


def test_a_graph_can_be_captured_while_a_transfer_ends(cuda):
    t = activations(SHAPE, device=cuda)
    expected = bytes(wl.encode(t))
    with torch.cuda.stream(torch.cuda.Stream()):
        t.sum()
        graph, x = torch.cuda.CUDAGraph(), torch.zeros(4, device=cuda).add_(0)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            delay()
            transfer = wl.encode_async(t, device="cpu")
        graph.capture_begin()
        x.add_(1)
        time.sleep(1.5)
        graph.capture_end()
    graph.replay()
    assert bytes(transfer.result()) == expected
    assert x.tolist() == [1] * 4


def test_staging_is_torchs_and_so_is_the_error_without_it(cuda, run_python):
    run_python("""
        import pytest, torch, widelane as wl
        t = torch.randn(32 << 20, device="cuda").bfloat16()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        frame = wl.encode_async(t, device="cpu").result()
        assert torch.cuda.max_memory_allocated() >= before + t.nbytes
        assert torch.cuda.memory_allocated() == before

        torch.cuda.empty_cache()
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(torch.cuda.memory_reserved() / total)
        for call in (lambda: wl.encode(t, device="cpu"), lambda: wl.decode_async(frame)):
            with pytest.raises(torch.OutOfMemoryError) as caught:
                call()
            assert isinstance(caught.value, wl.OutOfMemoryError)
            assert isinstance(caught.value, wl.Error)
        torch.cuda.set_per_process_memory_fraction(1.0)
        assert torch.equal(wl.decode(wl.encode(t, device="cpu")), t)
    """)


def test_torchs_lack_of_memory_keeps_its_type(monkeypatch):
    def refuse(*_, **__):
        raise torch.OutOfMemoryError("no room")

    frame = wl.encode(activations())
    monkeypatch.setattr(torch, "empty", refuse)
    with pytest.raises(torch.OutOfMemoryError, match="no room") as caught:
        wl.decode(frame)
    assert isinstance(caught.value, wl.OutOfMemoryError)


def test_the_pinned_pool_can_be_reserved_and_capped(cuda, run_python):
    run_python("""
        import pytest, torch, widelane as wl
        t = torch.randn(4 << 20, device="cuda").bfloat16()
        wl.reserve_pinned("64MiB")
        reserved = wl.pinned_memory().reserved
        frames = [wl.encode_async(t, device="cpu").result() for _ in range(8)]
        assert wl.pinned_memory().reserved == reserved >= 64 << 20
        assert wl.pinned_memory().in_use >= sum(frame.nbytes for frame in frames)
        del frames
        wl.set_pinned_limit("1MiB")
        with pytest.raises(wl.OutOfMemoryError, match="WIDELANE_PINNED_LIMIT"):
            wl.encode_async(t, device="cpu").result()
    """)


def test_a_process_may_fork_and_exit_with_transfers_under_way(cuda, run_python):
    run_python("""
        import os, numpy, torch, widelane as wl
        t = torch.randn(4 << 20, device="cuda")
        frame = wl.encode_async(t, device="cpu").result()
        expected = t.cpu().numpy()
        torch.cuda._sleep(1_000_000_000)
        for _ in range(4):
            wl.encode_async(t, device="cpu")
            wl.decode_async(frame)
        if (child := os.fork()) == 0:
            wl.synchronize()
            os._exit(not numpy.array_equal(wl.decode(frame, framework="numpy"), expected))
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_auto_can_change_its_mind_without_waiting(cuda, run_python):
    run_python("""
        import torch, widelane as wl
        large, small = (torch.randn(n, device="cuda").bfloat16() for n in (32 << 20, 100))
        torch.cuda._sleep(1)
        assert wl.encode_async(large, "auto", device="cpu").result().codec == "lossless"
        torch.cuda._sleep(2_000_000_000)
        late = torch.cuda.current_stream().record_event()
        transfer = wl.encode_async(small, "auto", device="cpu")
        assert not late.query()
        assert transfer.result().codec == "raw"
    """)


def test_auto_explains_itself(cuda, run_python):
    script = """
        import torch, widelane as wl
        for size in (100, 64 << 20):
            wl.encode(torch.randn(size, device="cuda").bfloat16(), "auto", device="cpu")
    """
    assert "widelane" not in run_python(script).stderr
    said = run_python(script, WIDELANE_DEBUG="1").stderr
    assert "auto takes raw for bfloat16 [100] from cuda:0 to cpu: it is too small" in said
    assert "auto takes lossless for bfloat16 [67108864] from cuda:0 to cpu: ratio 1.45" in said


LISTENER = r"""
#include <cstdio>
#define NVTX_NO_IMPL
#include <nvtx3/nvToolsExt.h>

static nvtxDomainHandle_t create(const char*) { return reinterpret_cast<nvtxDomainHandle_t>(1); }
static nvtxRangeId_t start(nvtxDomainHandle_t, const nvtxEventAttributes_t* range) {
  return std::fprintf(stderr, "start %s\n", range->message.ascii);
}
static void end(nvtxDomainHandle_t, nvtxRangeId_t) { std::fputs("end\n", stderr); }

extern "C" int InitializeInjectionNvtx2(NvtxGetExportTableFunc_t exports) {
  NvtxFunctionTable table;
  unsigned size;
  static_cast<const NvtxExportTableCallbacks*>(exports(NVTX_ETID_CALLBACKS))
      ->GetModuleFunctionTable(NVTX_CB_MODULE_CORE2, &table, &size);
  *table[NVTX_CBID_CORE2_DomainCreateA] = reinterpret_cast<NvtxFunctionPointer>(create);
  *table[NVTX_CBID_CORE2_DomainRangeStartEx] = reinterpret_cast<NvtxFunctionPointer>(start);
  *table[NVTX_CBID_CORE2_DomainRangeEnd] = reinterpret_cast<NvtxFunctionPointer>(end);
  return 1;
}
"""


def test_a_profiler_sees_each_transfer(cuda, run_python, tmp_path):
    """The listener is attached as Nsight attaches its own."""
    (header,) = Path(torch.__file__).parents[1].glob("nvidia/*/include/nvtx3/nvToolsExt.h")
    library = tmp_path / "listener.so"
    command = ["c++", "-shared", "-fPIC", f"-I{header.parents[1]}", "-xc++", "-", "-o", library]
    subprocess.run(command, input=LISTENER, text=True, check=True)
    script = """
        import torch, widelane as wl
        wl.decode(wl.encode_async(torch.ones(3, 5, device="cuda"), device="cpu").result())
    """
    said = run_python(script, NVTX_INJECTION64_PATH=str(library)).stderr
    assert (
        "start encode float32 [3, 5], cuda:0 to cpu\nend\n"
        "start decode float32 [3, 5], cpu to cuda:0\nend\n"
    ) in said
