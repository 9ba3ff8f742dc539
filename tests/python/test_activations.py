import contextlib
import gc
import weakref

import pytest
import torch
import torch.nn.functional as F
from samples import relative_error
from tiny_models import make_model, random_ids
from torch import nn
from torch.utils.checkpoint import checkpoint

import widelane as wl
from widelane.torch import offload_activations


def gradients(model, context, passes=1):
    ids = random_ids(2, 200).to(model.device)
    model.zero_grad()
    with context:
        loss = model(ids, labels=ids).loss
    for left in reversed(range(passes)):
        loss.backward(retain_graph=left > 0)
    return torch.cat([weight.grad.flatten() for weight in model.model.layers.parameters()])


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("ahead", [0, "100KiB", "1GiB"])
def test_lossless_gives_the_same_gradients(ahead, passes, device):
    model = make_model("qwen3").to(device)
    model.set_attn_implementation("eager")
    if device.type == "cuda":
        for layer in model.model.layers:
            layer.register_full_backward_pre_hook(lambda *_: torch.cuda._sleep(3_000_000))
    ours = gradients(model, offload_activations(least="4KiB", ahead=ahead), passes)
    assert torch.equal(ours, gradients(model, contextlib.nullcontext(), passes))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_fixed_keeps_the_gradients_direction(attention, device):
    model = make_model("llama-3.1").to(device)
    model.set_attn_implementation(attention)
    ours = gradients(model, offload_activations("fixed:4", least=0))
    assert 0.95 < torch.cosine_similarity(ours, gradients(model, contextlib.nullcontext()), 0) < 1


def test_an_activation_is_freed_and_stored_once(device, monkeypatch):
    coded = []
    encode = wl._native.encode_async
    monkeypatch.setattr(
        wl._native, "encode_async", lambda *given: coded.append(1) or encode(*given)
    )
    layers = torch.nn.ModuleList(torch.nn.Linear(600, 600) for _ in range(3)).to(device)
    leaf = torch.randn(2, 300, 600, device=device, requires_grad=True)
    with offload_activations():
        x = leaf * 2
        storage = weakref.ref(x.untyped_storage())
        loss = sum(layer(x).sum() for layer in layers)
    del x
    gc.collect()
    assert (storage(), len(coded)) == (None, 1)
    loss.backward()
    assert torch.allclose(layers[0].weight.grad[0], 2 * leaf.sum((0, 1)), atol=1e-3)


def test_under_a_lossy_codec_constants_and_ids_stay_exact(device):
    x = torch.randn(300, 64, device=device, requires_grad=True)
    factor, ids = torch.randn_like(x), torch.randint(64, x.shape, device=device)
    with offload_activations("fixed:2", least=0):
        loss = (x.gather(1, ids) * factor).sum()
    expected = torch.zeros_like(x).scatter_add(1, ids, factor)
    assert torch.allclose(torch.autograd.grad(loss, x)[0], expected, atol=1e-5)


def test_under_a_lossy_codec_the_weights_that_autocast_makes_stay_exact(device):
    layer = torch.nn.Linear(64, 64, device=device)
    x = torch.randn(300, 64, device=device, requires_grad=True)
    found = []
    for context in (contextlib.nullcontext(), offload_activations("fixed:2", least=0)):
        with torch.autocast(device.type, torch.bfloat16), context:
            loss = layer(x).sum()
        found += torch.autograd.grad(loss, x)
    assert torch.equal(*found)


def both_gradients(loss_of, codec, device):
    """Those of a layer's input, in the plain program and offloaded."""
    found = []
    for context in (contextlib.nullcontext(), offload_activations(codec, least=0)):
        torch.manual_seed(0)
        layer = nn.Linear(64, 64, device=device)
        x = torch.randn(128, 64, device=device, requires_grad=True)
        with context:
            loss = loss_of(layer(x), layer)
        found += torch.autograd.grad(loss, x)
    return found


def power_spectrum(h, _):
    z = torch.fft.rfft(h)
    return (z * z.conj()).real.mean() + (z.imag * z.conj().imag).mean()


def views(h, _):
    square = h[:64]
    halves = h.bfloat16()
    bits = halves.detach().view(torch.float16).nan_to_num(0, 0, 0)
    return (square * square.T).sum() + (h[:64] * h[64:]).sum() + (halves * halves * bits).sum()


@pytest.mark.parametrize("loss_of", [power_spectrum, views])
def test_views_of_one_memory_are_kept_apart(loss_of, device):
    assert torch.equal(*both_gradients(loss_of, "lossless", device))


@pytest.mark.parametrize(
    "refill",
    [
        lambda t: t.data.neg_(),
        lambda t: t.data.copy_(t.flip(0)),
        lambda t: t.numpy()[-1].fill(0) if t.is_cpu else t.data[-1].zero_(),
    ],
)
@pytest.mark.parametrize("shape", [(128, 64), (3, 5)])
def test_a_buffer_that_is_refilled_unseen_is_saved_anew(shape, refill, device):
    buffer = torch.randn(shape, device=device, dtype=torch.float16)
    x = torch.ones_like(buffer, requires_grad=True)
    with offload_activations(least=0):
        for _ in range(2):
            loss = (x * buffer).sum()
            assert torch.equal(torch.autograd.grad(loss, x, retain_graph=True)[0], buffer)
            refill(buffer)


class Reciprocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return 1 / x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient / ctx.saved_tensors[0].square()


def causal(h):
    return h + torch.full_like(h, -1e9).triu(1)


DELICATE = {
    "log": lambda h, _: (h.square() + 1e-3).log().mean(),
    "log of a product": lambda h, _: ((h * h.flip(0)).abs() + 1e-3).log().mean(),
    "division": lambda h, layer: layer(1 / (h * h + 1e-3)).sum(),
    "root": lambda h, layer: layer((h * h + 1e-3).rsqrt()).sum(),
    "cross entropy": lambda h, _: F.binary_cross_entropy(h.sigmoid(), (h > 0.3).float()),
    "logsumexp": lambda h, _: causal(h).logsumexp(1).mean(),
    "masked values": lambda h, layer: layer(F.gelu(causal(h))).sum(),
    "softmax": lambda h, layer: layer(h.softmax(1)).sum(),
    "saved by a product too": lambda h, layer: layer(h).sum() + h.sin().sum(),
    "custom function": lambda h, layer: layer(Reciprocal.apply(h)).sum(),
    "checkpoint": lambda h, layer: layer(checkpoint(F.gelu, h, use_reentrant=False)).sum(),
    "norm far from 0": lambda h, layer: layer(F.layer_norm(h + 100, [64])).sum(),
    "relu": lambda h, layer: layer(h.relu()).sum(),
    "leaky relu": lambda h, layer: layer(F.leaky_relu(h)).sum(),
    "relu6": lambda h, layer: layer(F.relu6(9 * h)).sum(),
    "queries and keys": lambda h, _: F.scaled_dot_product_attention(
        9 * h.detach()[None, None], 9 * h.detach().flip(0)[None, None], h[None, None]
    ).sum(),
}


@pytest.mark.parametrize("kind", DELICATE)
def test_a_lossy_codec_leaves_exact_what_a_gradient_is_sensitive_to(kind, device):
    torch.testing.assert_close(*both_gradients(DELICATE[kind], "fixed:2", device))


def small_cnn():
    def stage(width):
        return nn.Conv2d(width, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)

    model = nn.Sequential(*stage(3), *stage(16), nn.MaxPool2d(2), *stage(16), nn.Conv2d(16, 4, 1))
    return model, torch.randn(4, 3, 32, 32)


def small_llama():
    """With shared KV heads in float32, a GPU would save the softmax, which stays exact."""
    return make_model("mha-yarn").model, random_ids(2, 64)


@pytest.mark.parametrize("make", [small_cnn, small_llama])
def test_most_of_an_ordinary_model_is_coded_with_a_loss(make, device, monkeypatch):
    sizes, encode = {True: 0, False: 0}, wl._native.encode_async

    def counted(owner, views, codecs, *rest):
        transfer = encode(owner, views, codecs, *rest)
        (frame,) = transfer.result()
        sizes[codecs[0].is_lossy] += frame.nbytes * frame.ratio
        return transfer

    monkeypatch.setattr(wl._native, "encode_async", counted)
    model, x = (part.to(device) for part in make())
    found = []
    for context in (offload_activations("fixed:4", least="4KiB"), contextlib.nullcontext()):
        with context:
            output = model(x)[0]
        steps = torch.autograd.grad(output.sin().sum(), list(model.parameters()))
        found.append(torch.cat([step.flatten() for step in steps]))
    assert sizes[True] > 2 * sizes[False]
    assert 0 < relative_error(*found) < 0.2


def test_a_change_in_place_is_still_caught(device):
    x = torch.randn(4, device=device, requires_grad=True)
    with offload_activations():
        y = x.exp()
    y += 1
    with pytest.raises(wl.Error, match="changed in place"):
        y.sum().backward()


def test_a_codec_that_cannot_be_prefetched_is_refused():
    with pytest.raises(wl.Error, match="video:9"):
        offload_activations("video:9")


@pytest.mark.parametrize("codec", ["lossless", "fixed:4"])
def test_the_forward_pass_waits_only_when_its_staging_is_full(codec, cuda):
    layers = torch.nn.ModuleList(torch.nn.Linear(1024, 1024) for _ in range(4)).to(cuda)
    x = torch.randn(1024, 1024, device=cuda, requires_grad=True)

    def has_waited(staging):
        torch.cuda._sleep(2_000_000_000)
        late = torch.cuda.current_stream().record_event()
        with offload_activations(codec, staging=staging):
            hidden = x
            for layer in layers:
                hidden = layer(hidden) * layer(hidden)
            loss = hidden.sum()
        waited = late.query()
        loss.backward()
        torch.cuda.synchronize()
        return waited

    has_waited("1GiB")  # The first pass allocates, and loads kernels.
    assert not has_waited("1GiB")
    assert has_waited("8MiB")
