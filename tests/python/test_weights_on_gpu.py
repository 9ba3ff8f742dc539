"""Budgets and streaming, which only a GPU has."""

import copy

import pytest
import torch
from offloaded_weights import Stack, assert_same, assert_same_state, is_coded, least_budget, noise

import widelane as wl
from widelane.torch import offload_weights

LAYERS, WIDTH = 40, 1024
MODEL_BYTES = LAYERS * WIDTH * WIDTH * 2


@pytest.fixture
def model(cuda):
    return Stack(LAYERS, WIDTH).requires_grad_(False)


@pytest.mark.parametrize("start", ["cpu", "cuda"])
@pytest.mark.parametrize("share", [0.2, 0.5, 0.6, 0.75, 0.9, 1.1])
def test_the_budget_is_kept_and_used(model, cuda, share, start):
    x = noise("cuda", 4, WIDTH)
    wanted = copy.deepcopy(model).to(cuda)(x)
    torch.cuda.empty_cache()
    before, budget = torch.cuda.memory_allocated(), int(share * MODEL_BYTES)
    handle = offload_weights(model.to(start), budget)
    torch.cuda.reset_peak_memory_stats()
    for _ in range(3):
        assert_same(model(x), wanted)
    taken = torch.cuda.max_memory_allocated() - before
    assert min(budget, MODEL_BYTES) - 4 * WIDTH * WIDTH < taken < budget + (2 << 20)
    now = handle.statistics
    assert (now.host_bytes > 0) == (share < 0.7)
    assert (now.resident_raw_bytes > WIDTH * WIDTH) == (share > 0.7)
    handle.detach()
    assert all(p.device.type == start for p in model.parameters())


@pytest.mark.parametrize("share", [0.5, 0.8])
def test_the_allocator_is_left_with_no_holes(cuda, share):
    model = Stack(24, 4096)
    torch.cuda.empty_cache()
    before, budget = torch.cuda.memory_reserved(), int(share * 24 * 4096 * 4096 * 2)
    offload_weights(model, budget)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < budget


@pytest.mark.parametrize("room", [1.3, 3], ids=["tight", "ample"])
def test_detaching_on_the_gpu_needs_and_leaves_no_extra_memory(cuda, room):
    original, size = Stack(24, 4096), 24 * 4096 * 4096 * 2
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved()
    model = copy.deepcopy(original).to(cuda)
    torch.cuda.set_per_process_memory_fraction(
        (before + room * size) / torch.cuda.mem_get_info()[1]
    )
    try:
        offload_weights(model, int(0.8 * size)).detach()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() - before < 1.05 * size
    assert all(p.is_cuda for p in model.parameters())
    assert_same_state(model, original)


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_large_vocabulary_needs_no_room_for_decoding(cuda, is_tied):
    table = torch.nn.Embedding(1 << 18, WIDTH, dtype=torch.bfloat16, device=cuda)
    head = torch.nn.Linear(WIDTH, 1 << 18, False, dtype=torch.bfloat16, device=cuda)
    head.weight = table.weight if is_tied else head.weight
    model = torch.nn.Sequential(table, Stack(64, WIDTH).to(cuda), head).requires_grad_(False)
    ids = torch.randint(1 << 18, (512,), device=cuda)
    wanted = model[:2](ids), model(ids[:2])
    model.cpu()
    before, budget = torch.cuda.memory_allocated(), 1300 << 20
    handle = offload_weights(model, budget)
    assert not is_coded(head.weight)
    assert handle.statistics.buffer_bytes < 700 << 20
    torch.cuda.reset_peak_memory_stats()
    assert_same(model[:2](ids), wanted[0])
    assert_same(model(ids[:2]), wanted[1])
    assert torch.cuda.max_memory_allocated() - before < budget + (8 << 20)


def test_streamed_weights_are_spread_evenly_and_fetched_ahead(model):
    handle = offload_weights(model, MODEL_BYTES // 2)
    streamed = [i for i, layer in enumerate(model.layers) if layer.weight._weight.is_streamed]
    gaps = torch.tensor([-1, *streamed, LAYERS]).diff()
    assert gaps.max() <= 2 * LAYERS / len(streamed)
    x = noise("cuda", 4, WIDTH)
    model(x), model(x)
    before = handle.statistics
    model(x), model(x)
    now = handle.statistics
    assert now.prefetch_misses == before.prefetch_misses
    assert now.transferred_bytes - before.transferred_bytes == pytest.approx(
        2 * now.host_bytes, 0.1
    )


def test_the_ring_is_not_overwritten_while_the_gpu_lags(model, cuda):
    x = noise("cuda", 4, WIDTH)
    wanted = copy.deepcopy(model).to(cuda)(x)
    offload_weights(model, least_budget(model))
    for layer in model.layers[::3]:
        layer.register_forward_pre_hook(lambda *_: torch.cuda._sleep(2_000_000))
    for stream in [torch.cuda.Stream(), torch.cuda.current_stream()] * 2:
        with torch.cuda.stream(stream):
            assert_same(model(x), wanted)


def test_the_default_budget_is_what_the_process_may_use(model, cuda):
    offload_weights(model).detach()
    assert not any(map(is_coded, model.parameters()))
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_allocated() + 6 * MODEL_BYTES // 4
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        budget = offload_weights(model).statistics.gpu_budget
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert budget == pytest.approx(0.75 * MODEL_BYTES, 0.05)


def test_weights_that_do_not_shrink_stream_raw(cuda):
    model = torch.nn.Module()
    for index in range(12):
        model.register_buffer(f"q{index}", torch.randint(256, (512, 512), dtype=torch.uint8))
    original = copy.deepcopy(model)
    offload_weights(model, least_budget(model))
    assert {tensor._weight.coded.codec.spec for tensor in model.buffers() if is_coded(tensor)} == {
        "raw"
    }
    assert_same_state(model, original)


def test_running_out_of_gpu_memory_leaves_the_model_as_it_was(model):
    original = copy.deepcopy(model)
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    allowed = torch.cuda.memory_reserved() + MODEL_BYTES // 2
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            offload_weights(model := Stack(8 * LAYERS, WIDTH), 6 * MODEL_BYTES)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert all(type(p) is torch.nn.Parameter and p.is_cpu for p in model.parameters())
    assert_same_state(model.layers[:LAYERS], original.layers)
    assert torch.cuda.memory_allocated() <= before


def test_the_cap_on_pinned_memory_is_named(model):
    pinned = wl.pinned_memory()
    wl.set_pinned_limit(pinned.in_use + MODEL_BYTES // 4)
    try:
        with pytest.raises(wl.OutOfMemoryError, match="WIDELANE_PINNED_LIMIT"):
            offload_weights(model, least_budget(model))
    finally:
        wl.set_pinned_limit(pinned.limit)
    assert not any(map(is_coded, model.parameters()))


def test_a_graph_cannot_capture_a_coded_weight(model):
    offload_weights(model, least_budget(model))
    x = noise("cuda", 4, WIDTH)
    model(x)
    refusal = pytest.raises(wl.Error, match=r"cannot capture .* layers\.0\.weight")
    with refusal, torch.cuda.graph(torch.cuda.CUDAGraph()):
        model(x + 1)
