"""`attach` cuts a batch only where that gives the whole batch's result."""

import copy

import pytest
import torch
from tiny_models import make_model, random_ids
from torch import nn

import widelane as wl
from widelane.torch import attach, offload_activations


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.blocks = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
        self.function = function

    def forward(self, x, *others):
        return self.function(self.blocks(x), *others)


def halved(model, device):
    return attach(model, devices=[device, device], micro_batches=2)


def with_capacity(h):
    """The expert takes the first six tokens that choose it, over the whole batch."""
    chosen = h.flatten(0, 1)[:, :1] > 5
    return h * (chosen & (chosen.cumsum(0) <= 6)).view(*h.shape[:2], 1)


ACROSS_THE_BATCH = {
    "mean": lambda h: h - h.mean(0),
    "largest value": lambda h: h / h.abs().max(),
    "softmax": lambda h: h.softmax(0),
    "flip": lambda h: h.flip(0),
    "first item": lambda h: h - h[:1],
    "pairs": lambda h: h[:, 0] @ h[:, 0].T,
    "capacity": with_capacity,
    "branch": lambda h: h * 2 if h.abs().max() > 100 else h,
}
BY_SHAPE = {
    "batch size": lambda h: h / len(h),
    "item's number": lambda h: h + torch.arange(len(h), device=h.device)[:, None, None],
    "batch second": lambda h: h.transpose(0, 1),
    "loss": lambda h: h.square().mean(),
    "loss with an axis": lambda h: h.square().mean()[None],
    "table": lambda h: (h, h.new_ones(3)),
}


def uneven_batch():
    torch.manual_seed(0)
    return torch.randn(4, 16, 4) * torch.tensor([900.0, 50, 50, 50]).view(4, 1, 1)


@pytest.mark.parametrize("kind", ACROSS_THE_BATCH | BY_SHAPE)
def test_a_result_that_would_change_is_refused(kind):
    x = uneven_batch()
    model = Apply((ACROSS_THE_BATCH | BY_SHAPE)[kind])
    with halved(model, "cpu"), pytest.raises(wl.Error, match="micro-batches"):
        model(x)


@pytest.mark.parametrize("kind", sorted(ACROSS_THE_BATCH.keys() - {"softmax", "pairs"}))
def test_a_first_batch_that_hides_the_dependence_misleads_nobody(kind, device):
    x = uneven_batch().to(device)
    model = Apply(ACROSS_THE_BATCH[kind]).to(device)
    wanted = model(x)
    with halved(model, device):
        model(torch.zeros_like(x))
        assert torch.equal(model(x), wanted)


def test_a_batch_that_is_not_the_first_axis_is_refused():
    layer = nn.TransformerEncoderLayer(16, 2, 16, 0.0)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
    with halved(model, "cpu"), pytest.raises(wl.Error, match="across the first axis"):
        model(torch.randn(10, 3, 16))


def test_an_input_whose_length_only_happens_to_match():
    model, scale = Apply(lambda h, scale: h * scale), torch.arange(4.0)
    with attach(model, devices=["cpu", "cpu"], micro_batches=4):
        model(torch.randn(2, 4), scale)
        with pytest.raises(wl.Error, match="would change"):
            model(torch.randn(4, 4), scale)
    with halved(model, "cpu"), pytest.raises(wl.Error, match="fails on micro-batches"):
        model(torch.randn(4, 4), scale)


def test_batch_norm_is_refused_in_training_alone_and_keeps_its_statistics(device):
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)).to(device).eval()
    x, before = torch.randn(8, 4, device=device), copy.deepcopy(model.state_dict())
    with halved(model, device) as attached:
        model(x)
        assert attached.statistics["1"].tensors == 2
        model[1].train()
        with pytest.raises(wl.Error, match="batch_norm"):
            model(x)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


class Recorder(nn.Module):
    def __init__(self, record):
        super().__init__()
        self.record, self.seen = record, []
        self.register_buffer("count", torch.zeros(()))

    def forward(self, h):
        self.record(self, h)
        return h


@pytest.mark.parametrize(
    "record",
    [
        lambda m, h: m.count.add_(1),
        lambda m, h: setattr(m, "count", m.count + 1),
        lambda m, h: setattr(m.count, "data", m.count + 1),
        lambda m, h: m.seen.append(h.detach()),
    ],
)
def test_a_model_that_keeps_state_sees_the_whole_batch_once(record):
    model, x = Apply(Recorder(record)), torch.randn(4, 4)
    plain = copy.deepcopy(model)
    plain(x)
    with halved(model, "cpu"):
        model(x)
    ours, theirs = model.function, plain.function
    torch.testing.assert_close((ours.count, ours.seen), (theirs.count, theirs.seen))


def test_a_list_of_the_items_comes_back_whole():
    model, x = Apply(list), torch.randn(4, 4)
    wanted = model(x)
    with halved(model, "cpu"):
        torch.testing.assert_close(model(x), wanted)


@pytest.mark.parametrize("codec", ["lossless", "fixed:8"])
def test_offloaded_activations_do_not_stop_the_cutting(codec, device):
    model = Apply(nn.GELU()).to(device)
    with halved(model, device) as attached, offload_activations(codec, least=0):
        model(torch.randn(4, 16, 4, device=device))
    assert attached.statistics["blocks.1"].tensors == 2


def test_dropout_draws_what_it_draws_in_the_plain_program(device):
    model, x = Apply(nn.Dropout()).to(device), torch.randn(4, 16, 4, device=device)
    torch.manual_seed(0)
    wanted = model(x), model(x)
    torch.manual_seed(0)
    with halved(model, device):
        assert all(torch.equal(model(x), output) for output in wanted)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama-3.1", "gemma3", "gpt2"])
def test_a_language_model_is_cut_and_tried_only_once(family, dtype, device):
    model, sizes = make_model(family).to(device, dtype), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, x: sizes.append(len(x[0])))
    with halved(model, device), torch.inference_mode():
        for length in (20, 30):
            ids = random_ids(4, length).to(device)
            mask = torch.ones_like(ids)
            mask[0, :5] = 0
            model(ids, attention_mask=mask, use_cache=False)
    assert sizes == [4, 2, 2, 2, 2, 2, 2]
