"""offload_weights on any module: what reads, keeps and writes a weight sees no difference."""

import copy
import gc
import io
import weakref
from collections import OrderedDict

import pytest
import safetensors.torch
import torch
from offloaded_weights import (
    Stack,
    assert_same,
    assert_same_state,
    compiler_options,
    device_of,
    everywhere,
    is_coded,
    least_budget,
    noise,
    offload,
    twins,
)
from torch.fx.experimental.proxy_tensor import make_fx

import widelane as wl
from widelane.torch import offload_activations, offload_weights
from widelane.torch._weights import frames

MODES = {"grad": torch.enable_grad, "no_grad": torch.no_grad, "inference": torch.inference_mode}


class Unusual(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stack = Stack(24, dtype=torch.float32)
        self.stack.layers[3].weight = self.stack.layers[0].weight
        self.attention = torch.nn.MultiheadAttention(128, 4, batch_first=True)
        self.convolution = torch.nn.Conv2d(32, 32, 3).to(memory_format=torch.channels_last)
        self.recurrent = torch.nn.GRU(128, 128, batch_first=True)
        self.transposed = torch.nn.Parameter(torch.randn(128, 128).t() / 9)
        self.listed = [self.transposed]
        self.register_buffer("packed", torch.randint(0, 256, (64, 128), dtype=torch.uint8))
        self.register_buffer("eighth", torch.randn(128, 128).to(torch.float8_e4m3fn))
        self.to(torch.bfloat16)
        self.eighth = self.eighth.to(torch.float8_e4m3fn)

    def forward(self, x):
        x = self.stack(x[:, ::2], [0, 5, 5, 3, 20])
        x = self.attention(x, x, x, need_weights=False)[0] @ self.listed[0]
        x = x @ self.stack.layers[7].weight.T[:, :128] + self.stack.layers[8].weight[5]
        x = x @ self.eighth.to(x.dtype) / 9 + self.packed.view(torch.int8)[3:11].to(x.dtype) / 99
        x = self.recurrent(x)[0] + self.stack.layers[9].weight.reshape(2, 64, 128).chunk(8, 1)[2]
        return self.convolution(x.reshape(1, 32, 8, 8))


@everywhere
@pytest.mark.parametrize("mode", MODES)
def test_weights_that_are_tied_repeated_skipped_or_read_by_a_parent(place, mode):
    model = Unusual().eval()
    resident, _ = twins(model, place)
    assert is_coded(model.stack.layers[7].weight) or place == "cuda-resident"
    assert model.stack.layers[3].weight is model.stack.layers[0].weight
    with MODES[mode]():
        x = noise(place, 2, 16, 128)
        for _ in range(3):
            assert_same(model(x), resident(x))


@everywhere
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("frozen", [False, True])
def test_torch_chooses_the_same_kernels(place, mode, frozen):
    """Its choice depends on requires_grad, strides, autocast, hooks and subclasses."""
    torch.manual_seed(0)
    layer = torch.nn.TransformerEncoderLayer(128, 4, 128, batch_first=True)
    model = torch.nn.Sequential(OrderedDict(stack=Stack(24, dtype=torch.float32), layer=layer))
    model.eval()
    resident, _ = twins(model.requires_grad_(not frozen), place)
    x = noise(place, 6, 50, 128, dtype=torch.float32)
    with MODES[mode]():
        for dtype in (torch.float32, torch.bfloat16):
            with torch.autocast(x.device.type, enabled=dtype != x.dtype):
                for part in (x, x[:, -1:], x[:1, -1:], x.transpose(0, 1)):
                    assert_same(model(part), resident(part))
                    for one, other in zip(model[0].layers, resident[0].layers, strict=True):
                        linear = torch.nn.functional.linear
                        assert_same(linear(part, one.weight), linear(part, other.weight))


def test_it_needs_nothing_but_torch(run_python):
    script = """
        import torch, widelane.torch
        model, x = torch.nn.Linear(64, 64), torch.ones(64)
        wanted = model(x)
        handle = widelane.torch.offload_weights(model, device="cpu")
        print(torch.equal(model(x), wanted), handle.statistics.decoded_bytes)
    """
    assert run_python(script, hidden=["numpy", "tqdm", "transformers"]).stdout == "True 16384\n"


def test_a_trace_sees_the_weights():
    model, x = Stack().requires_grad_(False), noise("cpu", 2, 128)
    resident, _ = twins(model, "cpu")
    assert_same(make_fx(model)(x)(x), resident(x))


def test_inputs_of_another_subclass():
    class Tagged(torch.Tensor):
        pass

    model = Stack()
    resident, _ = twins(model, "cpu")
    x = noise("cpu", 2, 128).as_subclass(Tagged)
    assert type(model(x)) is Tagged
    assert_same(model(x), resident(x))


@everywhere
@pytest.mark.parametrize("codec", ["lossless", "raw"])
def test_any_order_of_blocks_from_call_to_call(place, codec):
    if codec == "raw" and place != "cuda-streamed":
        pytest.skip("raw weights that stay are plain tensors")
    model = Stack()
    resident, handle = twins(model, place, codec=codec)
    x, choose = noise(place, 8, 128), torch.Generator().manual_seed(0)
    with torch.no_grad():
        for _ in range(30):
            order = torch.randint(12, (9,), generator=choose).tolist()
            for _ in range(2):
                assert_same(model(x, order), resident(x, order))
    handle.detach()
    assert_same_state(model, resident)


@everywhere
def test_a_weight_of_many_segments(place, monkeypatch):
    monkeypatch.setattr(frames, "SEGMENT_BYTES", 20_000)
    model = Stack(width=200)
    resident, _ = twins(model, place)
    x = noise(place, 8, 200)
    for _ in range(3):
        assert_same(model(x), resident(x))
    for rows in (slice(0, 3), slice(49, 51), slice(199, 200), slice(7, 7), slice(3, 190, 50)):
        assert_same(model.layers[2].weight[rows], resident.layers[2].weight[rows])


@everywhere
def test_backward_decodes_again_instead_of_keeping_weights(place):
    model = Stack().requires_grad_(False)
    resident, handle = twins(model, place)
    inputs = [noise(place, 8, 128).requires_grad_() for _ in range(2)]
    loss = model(inputs[0]).sum()
    in_forward = handle.statistics.decoded_bytes
    loss.backward()
    resident(inputs[1]).sum().backward()
    assert handle.statistics.decoded_bytes == 2 * in_forward > 0
    assert_same(inputs[0].grad, inputs[1].grad)


@everywhere
def test_the_weights_themselves_can_be_trained(place):
    model = Stack(8)
    optimisers = [torch.optim.AdamW(model.parameters())]
    resident, _ = twins(model, place)
    optimisers.append(torch.optim.AdamW(resident.parameters()))
    for each, optimiser in zip((model, resident), optimisers, strict=True):
        optimiser.param_groups[0]["foreach"] = False
        for _ in range(2):
            with offload_activations(least=1):
                loss = each(noise(place, 8, 128)).square().mean()
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
    assert_same_state(model, resident)


@everywhere
def test_what_a_user_keeps_stays_right(place):
    model = Stack()
    resident, handle = twins(model, place)

    def keep(each):
        weight = each.layers[1].weight
        views = [weight.data, weight.detach(), weight.t(), weight[3], weight.view(-1)[5::7]]
        return [*views, weight.clone(), weight.float(), weight.cpu(), weight.contiguous()]

    with torch.no_grad():
        kept, wanted = keep(model), keep(resident)
        for change in (lambda m: m(noise(place, 4, 128)), lambda m: m.layers[1].weight.mul_(2)):
            change(model), change(resident)
            for pair in zip(kept, wanted, strict=True):
                assert_same(*pair)
        handle.detach()
        for pair in zip(kept, wanted, strict=True):
            assert_same(pair[0].clone(), pair[1])


def assign(weight):
    weight.data = weight.data * 3


def add_to_data(weight):
    weight.data += 1


WRITES = {
    "in place": lambda w: w.mul_(2),
    "data =": assign,
    "data +=": add_to_data,
    "a row": lambda w: w.__setitem__(3, 0),
    "a view": lambda w: w.t()[5:9].add_(w[:4]),
    "out": lambda w: torch.add(w, 1, out=w),
    "from itself": lambda w: w.copy_(w.flip(0)),
    "a list": lambda w: torch._foreach_add_([w], 1),
    "init": torch.nn.init.eye_,
    "noise that does not shrink": lambda w: w.view(torch.int16).copy_(
        torch.randint(2**14, (128, 128), generator=torch.Generator().manual_seed(0))
    ),
}


@everywhere
@pytest.mark.parametrize("mode", ["no_grad", "inference"])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_is_coded_anew(place, write, mode):
    model = Stack()
    resident, handle = twins(model, place)
    x = noise(place, 8, 128)
    with MODES[mode]():
        for each in (model, resident):
            each(x), each(x)  # The first weights are then on their way for the next call.
            for layer in each.layers:
                WRITES[write](layer.weight)
        assert_same_state(model, resident)
        assert_same(model(x), resident(x))
    now = handle.statistics
    if place == "cuda-streamed":
        assert (
            now.resident_raw_bytes + now.resident_coded_bytes + now.buffer_bytes <= now.gpu_budget
        )


@everywhere
def test_assigning_data_leaves_the_old_values_to_those_who_kept_them(place):
    model = Stack()
    resident, _ = twins(model, place)
    x = noise(place, 8, 128)
    results = []
    for each in (model, resident):
        before = [p.data for p in each.parameters()]
        for tensor in each.parameters():
            tensor.data = tensor.data * 2
        doubled = each(x)
        for tensor, old in zip(each.parameters(), before, strict=True):
            tensor.data = old
        results.append(torch.stack([doubled, each(x)]))
    assert_same(*results)
    assert any(map(is_coded, model.parameters()))


@everywhere
def test_state_dicts_go_out_and_in(place, tmp_path):
    model, other = Stack(), Stack()
    for tensor in other.parameters():
        torch.nn.init.normal_(tensor, std=0.05)
    resident, handle = twins(model, place)
    state = model.state_dict()
    assert handle.statistics.decoded_bytes == 0

    torch.save(state, buffer := io.BytesIO())
    safetensors.torch.save_file(state, tmp_path / "weights")
    pickled = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    for saved in (pickled, safetensors.torch.load_file(tmp_path / "weights")):
        for name, tensor in resident.state_dict().items():
            assert_same(saved[name], tensor)
    twin = copy.deepcopy(model)
    assert not any(map(is_coded, twin.parameters()))
    assert_same(twin(noise(place, 2, 128)), resident(noise(place, 2, 128)))

    model.load_state_dict(other.state_dict())
    assert_same_state(model, other)
    assert any(map(is_coded, model.parameters()))


def test_memory_that_is_handed_out_cannot_lose_a_write():
    model = Stack(dtype=torch.float32).requires_grad_(False)
    resident, _ = twins(model, "cpu")
    array = model.layers[0].weight.numpy()
    assert array.tolist() == model.layers[0].weight.tolist() == resident.layers[0].weight.tolist()
    with pytest.raises(ValueError, match="read-only"):
        array[0] = 0


@everywhere
def test_a_custom_kernel_may_take_the_addresses_of_many_weights(place):
    class ByAddress(Stack):
        def forward(self, out):
            addresses = [layer.weight.data_ptr() for layer in self.layers]
            device = out.get_device()
            for address, row in zip(addresses, out, strict=True):
                target = wl._torch.view_in_place(row)
                source = wl._native.View(address, target.dtype, row.shape, (), device, (), True)
                wl._native.move(source, target, frames.RAW, 0, 0, False)
            return out

    model = ByAddress()
    resident, _ = twins(model, place)
    wanted = torch.stack([layer.weight for layer in resident.layers])
    assert_same(model(torch.zeros_like(wanted)), wanted)


@everywhere
def test_a_change_of_dtype_or_shape_is_refused_by_name(place):
    model = Stack()
    offload(model, place)
    index = next(i for i, layer in enumerate(model.layers) if is_coded(layer.weight))
    layer = model.layers[index]
    for change in (layer.float, layer.weight.detach().t_, lambda: layer.weight.detach().resize_(3)):
        with pytest.raises(wl.Error, match=rf"layers\.{index}\.weight"):
            change()
    model.to(device_of(place), torch.bfloat16)
    assert is_coded(layer.weight)


@everywhere
def test_detach_gives_the_model_back(place):
    model = Unusual()
    original, before = copy.deepcopy(model), list(model.parameters())
    with offload(model, place) as handle:
        model(noise(place, 2, 16, 128))
    handle.detach()
    assert all(now is then for now, then in zip(model.parameters(), before, strict=True))
    assert all(type(p) is torch.nn.Parameter and p.is_cpu and p.requires_grad for p in before)
    assert not any(p._is_view() for p in before)
    assert [p.stride() for p in before] == [p.stride() for p in original.parameters()]
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
    assert handle.statistics.resident_coded_bytes == handle.statistics.host_bytes == 0
    assert_same_state(model, original)
    offload(model, place)


@everywhere
def test_dropping_the_model_frees_its_weights_without_the_collector(place, request):
    gc.collect()
    gc.disable()
    request.addfinalizer(gc.enable)
    model = Stack()
    pinned = wl.pinned_memory()
    offload(model, place)
    gc.collect()  # The refusal that gives the least budget leaves a traceback behind.
    for _ in range(2):
        model(noise(place, 2, 128))
    weight = weakref.ref(next(filter(is_coded, model.parameters()))._weight)
    del model
    assert weight() is None
    assert wl.pinned_memory().in_use <= pinned.in_use
    assert wl.pinned_memory().reserved <= pinned.reserved


@everywhere
def test_fixed_changes_only_matrices_and_refuses_writes(place):
    model = torch.nn.Sequential(torch.nn.Embedding(99, 128, dtype=torch.bfloat16), Stack(40))
    original = copy.deepcopy(model)
    handle = offload(model, "cuda-streamed" if place != "cpu" else place, codec="fixed:6")
    for (name, found), wanted in zip(model.named_parameters(), original.parameters(), strict=True):
        error = (found.cpu().float() - wanted.float()).norm() / wanted.float().norm()
        assert 0 < error < 0.04 if name.startswith("1.") and found.dim() == 2 else error == 0
    now = handle.statistics
    assert now.resident_coded_bytes + now.host_bytes < 0.5 * now.model_bytes
    with pytest.raises(wl.Error, match=r"1\.layers\.0\.weight is held in the lossy fixed:6"):
        model[1].layers[0].weight.data.add_(1)
    for each in (model, original):
        each[0].weight.data.add_(1)
    assert_same(model[0].weight, original[0].weight)


TRANSFORMS = {
    "vmap": lambda model, x: torch.func.vmap(model)(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (x,))[1],
    "grad of vmap": lambda model, x: torch.func.grad(lambda x: torch.vmap(model)(x).sum())(x),
}


@everywhere
@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
@pytest.mark.parametrize("is_trained", [False, True])
def test_function_transforms_give_the_same_bits(place, transform, is_trained):
    model = Stack().requires_grad_(is_trained)
    resident, _ = twins(model, place)
    x = noise(place, 3, 4, 128)
    for mode in (torch.enable_grad, torch.no_grad):
        with mode():
            assert_same(transform(model, x), transform(resident, x))


def damage(model):
    name, tensor = next((n, p) for n, p in model.named_parameters() if is_coded(p))
    tensor._weight.coded.data[1000] ^= 1
    return name


@everywhere
def test_damage_raises_before_the_outermost_call_returns(place):
    model = Stack().requires_grad_(False)
    resident, handle = twins(model, place)
    x = noise(place, 2, 128).requires_grad_()
    loss = model(x).sum()
    name = damage(model)
    layer = model.get_submodule(name.removesuffix(".weight"))
    for use in (
        loss.backward,
        lambda: model(x),
        lambda: layer(x),
        layer.weight.clone,
        handle.detach,
    ):
        with pytest.raises(wl.FormatError, match=name):
            use()
    model.load_state_dict(resident.state_dict())
    assert_same(model(x), resident(x))


def test_damage_is_still_found_after_an_interrupted_call():
    def interrupt():
        yield 0
        raise KeyboardInterrupt

    model = Stack()
    offload(model, "cpu")
    with pytest.raises(KeyboardInterrupt):
        model(noise("cpu", 2, 128), interrupt())
    damage(model)
    with pytest.raises(wl.FormatError):
        model.layers[0](noise("cpu", 2, 128))


@pytest.mark.parametrize("codec", ["lossless", "fixed:4"])
@pytest.mark.parametrize("start", ["cpu", "cuda"])
def test_a_failure_while_attaching_leaves_the_model_as_it_was(device, start, codec, monkeypatch):
    if start == "cuda" and device.type == "cpu":
        pytest.skip("needs a GPU")
    model = Unusual().to(start)
    original = copy.deepcopy(model)
    budget = least_budget(model, codec=codec) if device.type == "cuda" else None
    calls = iter(range(10))

    def run_out(*arguments):
        if next(calls, None) is None:
            raise torch.OutOfMemoryError
        return frames.encode(*arguments)

    monkeypatch.setattr("widelane.torch._weights.residency.encode", run_out)
    with pytest.raises(wl.OutOfMemoryError):
        offload_weights(model, budget, codec, device=device)
    assert all(type(p) is torch.nn.Parameter and p.device.type == start for p in model.parameters())
    assert_same_state(model, original)


def share_memory(model):
    model.layers[1].weight.data = model.layers[0].weight.data


def subclass(model):
    class Quantised(torch.nn.Parameter):
        pass

    model.layers[2].weight = Quantised(model.layers[2].weight.data)


def offload_by_accelerate(model):
    pytest.importorskip("accelerate").cpu_offload(model.layers[4], torch.device("cpu"))


REFUSED = {
    r"layers\.0\.weight and layers\.1\.weight": share_memory,
    r"layers\.2\.weight: it is a Quantised": subclass,
    r"layers\.3\.weight, layers\.3\.bias are on the meta": lambda m: m.layers[3].to("meta"),
    r"layers\.4: accelerate": offload_by_accelerate,
    r"layers\.12\.weight: it is not initialised": lambda m: m.layers.append(torch.nn.LazyLinear(3)),
    "offloaded already": lambda m: offload_weights(m, device="cpu"),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_work_is_refused_by_name(cause):
    model = Stack()
    REFUSED[cause](model)
    with pytest.raises(wl.Error, match=cause):
        offload_weights(model, device="cpu")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"codec": "video:20"}, "lossless, raw or fixed:BITS, not video:20"),
        ({"gpu_budget": "lots"}, "gpu_budget"),
        ({"model": "gpt2"}, "model must be a torch.nn.Module or a pipeline"),
        ({"checkpoint": 3}, "checkpoint must be"),
        ({"checkpoint": "/no/such/model"}, "does not exist"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(wl.Error, match=cause):
        offload_weights(**{"model": Stack(1)} | arguments)


@everywhere
@pytest.mark.parametrize("whole", [False, True], ids=["blocks", "whole"])
def test_compiled_code_gives_the_same_bits_and_keeps_no_weight(place, whole):
    model = Stack(0).requires_grad_(False)
    model.layers.extend(Stack(2).requires_grad_(False) for _ in range(12))
    resident, handle = twins(model, place)
    torch.compiler.reset()
    results = []
    for each in (model, resident):
        for module in [each] if whole else each.layers:
            module.compile(**compiler_options(place))
        x = noise(place, 8, 128).requires_grad_()
        out = each(x)
        out.sum().backward()
        with torch.no_grad():
            results.append((out, x.grad, each(x)))
    for pair in zip(*results, strict=True):
        assert_same(*pair)
    coded = sum(p.nbytes for p in model.parameters() if is_coded(p))
    assert handle.statistics.decoded_bytes == 3 * coded > 0
    model.to(device_of(place))
    damage(model)
    with pytest.raises(wl.FormatError), torch.no_grad():
        model(x), model(x)


def test_a_model_that_has_run_compiled_can_be_offloaded_and_detached():
    model, x = Stack(), noise("cpu", 8, 128)
    torch.compiler.reset()
    seen = []

    def backend(graph, inputs):
        seen.append(any(map(is_coded, inputs)))
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = torch.compile(model, backend=backend, fullgraph=True)
    for _ in range(2):
        wanted = compiled(x)
    with offload(compiled, "cpu") as handle:
        assert_same(compiled(x), wanted)
        assert handle.statistics.decoded_bytes > 0
    assert_same(compiled(x), wanted)
    assert seen == [False, True, False]
