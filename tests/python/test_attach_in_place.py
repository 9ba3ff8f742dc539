"""Tensors that change in place while `attach` has copies of them."""

import pytest
import torch
from torch import nn

import widelane as wl
from widelane.torch import _copies, attach

WRITES = {
    "operator": lambda t: t.add_(1),
    "view": lambda t: t[2:4].zero_(),
    "another dtype's view": lambda t: t.view(torch.int32)[1].add_(1 << 20),
    "data": lambda t: t.data.mul_(2),
    "new data": lambda t: setattr(t, "data", t.data + 1),
    "numpy": lambda t: t.numpy().fill(3) if t.is_cpu else t.data.fill_(3),
}
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]


class Block(nn.Module):
    def __init__(self, act):
        super().__init__()
        self.linear, self.act = nn.Linear(8, 8), act

    def forward(self, x, mask, *others):
        self.act(x, mask, *others)
        return self.linear(x) + mask


class Stack(nn.Module):
    def __init__(self, inside=lambda *_: None, between=lambda _: None, others=lambda _: ()):
        super().__init__()
        self.blocks = nn.ModuleList(Block(inside) for _ in range(6))
        self.between, self.others = between, others

    def forward(self, x):
        mask = x.detach().cos()
        others = self.others(mask)
        for block in self.blocks:
            x = block(x * 2, mask, *others)
            self.between(mask)
        return x + mask


def split(model, device):
    if device.type == "cpu":
        return attach(model, devices=["cpu", "cpu:1"])
    return attach(model, devices=[device, f"cuda:{torch.cuda.device_count() - 1}"])


def assert_plain_result(model, device):
    x = torch.randn(8, 8, device=device)
    wanted = model(x)
    with split(model, device):
        assert torch.equal(model(x), wanted)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write", WRITES)
def test_a_write_between_blocks_reaches_the_next_block(write, mode, device):
    model = Stack(between=WRITES[write]).to(device)
    with mode():
        assert_plain_result(model, device)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write", WRITES)
def test_a_blocks_write_reaches_its_caller(write, mode, device):
    model = Stack(inside=lambda _, mask: WRITES[write](mask)).to(device)
    with mode():
        assert_plain_result(model, device)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("write", WRITES)
def test_the_flag_that_spares_a_gpu_the_comparison_shows_every_write(write, mode, cpu, monkeypatch):
    monkeypatch.setattr(_copies, "_may_flag", lambda _: True)
    model = Stack(inside=lambda _, mask: WRITES[write](mask))
    with mode():
        assert_plain_result(model, cpu)


def test_an_unchanged_mask_crosses_once(cpu):
    model = Stack()
    with split(model, cpu) as attached:
        model(torch.randn(8, 8))
    assert [traffic.tensors for traffic in attached.statistics.values()] == [2, 1, 1]


def test_gradients_flow_through_a_blocks_write(device):
    model = Stack(inside=lambda x, mask: mask.add_(x)).to(device)
    x = torch.randn(8, 8, device=device, requires_grad=True)
    wanted = torch.autograd.grad(model(x).sum(), x)
    with split(model, device):
        torch.testing.assert_close(torch.autograd.grad(model(x).sum(), x), wanted)


def test_what_a_block_puts_in_a_list_or_dict_reaches_its_caller(device):
    def act(x, mask, notes):
        notes["sums"].append(notes["sums"][-1] + notes.pop("last", 0))
        notes["last"] = x
        mask += notes["sums"][-1]

    model = Stack(act, others=lambda mask: [{"sums": [mask.sin()]}]).to(device)
    assert_plain_result(model, device)


def test_a_tensor_that_is_passed_twice_stays_one(device):
    model = Stack(lambda _, __, same: same.add_(1), others=lambda mask: [mask]).to(device)
    assert_plain_result(model, device)


def test_lazy_views_of_one_tensor_stay_apart(device):
    def views(mask):
        z = torch.complex(mask, mask.sin())
        return z, z.conj(), z.conj().imag

    def act(x, _, z, conjugate, negated):
        x += (z * conjugate).real + negated

    assert_plain_result(Stack(act, others=views).to(device), device)


def test_a_write_that_the_copies_cannot_show_is_refused(device):
    x = torch.randn(8, 8, device=device)
    overlapping = Stack(lambda _, __, part: part.add_(1), others=lambda mask: [mask[:2]]).to(device)
    with split(overlapping, device), pytest.raises(wl.Error, match="overlaps its argument mask"):
        overlapping(x)
    kept = []
    behind = Stack(lambda *_: kept[-1].add_(1), others=lambda m: kept.append(m) or ()).to(device)
    with split(behind, device), pytest.raises(wl.Error, match="mask, and the original"):
        behind(x)
