import contextlib
import gc
import weakref

import pytest
import torch
from tiny_models import make_model, random_ids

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
    encode = wl._native.encode
    monkeypatch.setattr(wl._native, "encode", lambda *given: coded.append(1) or encode(*given))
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
