"""Which tensors a lossy `attach` changes."""

import pytest
import torch
import transformers as tf
from samples import relative_error
from tiny_models import SIZES, make_model, random_ids
from torch import nn

from widelane.torch import attach
from widelane.torch._attach import lossy_codecs_of

SIDE = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(SIDE, SIDE)

    def forward(self, x, other=None):
        self.given = x, other
        return x + self.linear(x)


class Passer(nn.Module):
    """Passes its second block a hidden state, and a second tensor that `make` computes."""

    def __init__(self, make):
        super().__init__()
        self.blocks, self.make = nn.ModuleList([Block(), Block()]), make
        self.linear, self.table = nn.Linear(SIDE, SIDE), nn.Embedding(SIDE, SIDE)
        self.register_buffer("buffer", 3 * torch.randn(2 * SIDE, SIDE))

    def forward(self, x, given):
        hidden = self.blocks[0](x)
        self.sent = hidden, self.make(self, hidden, given)
        return self.blocks[1](*self.sent)


def distances(like):
    places = torch.arange(SIDE, device=like.device)
    return (places[:, None] - places).abs()


NOT_HIDDEN = {
    "input": lambda m, h, given: given,
    "scaled input": lambda m, h, given: 7 * given + 1,
    "weight": lambda m, h, given: m.linear.weight.t() * 3,
    "part of a buffer": lambda m, h, given: m.buffer[:SIDE],
    "linear bias": lambda m, h, given: distances(h) * m.buffer[0],
    "learned bias": lambda m, h, given: m.table(distances(h)),
    "rotary angles": lambda m, h, given: given[:, :1] @ m.buffer[:1],
    "rotary table": lambda m, h, given: 3 * m.linear(given).cos(),
    "time embedding": lambda m, h, given: m.linear(m.linear(given).relu()) + m.linear(given),
    "router logits": lambda m, h, given: m.linear(h),
    "noisy router logits": lambda m, h, given: m.linear(h) + given * m.linear(h).sigmoid(),
    "scaled router logits": lambda m, h, given: (logits := m.linear(h)) + 0.1 * logits,
    "probabilities": lambda m, h, given: m.linear(h).softmax(-1),
    "attention scores": lambda m, h, given: h @ h.T + given,
    "masked hidden state": lambda m, h, given: h.masked_fill(distances(h) > 60, -1e4),
    "one infinity": lambda m, h, given: h.masked_fill(given == given.max(), -torch.inf),
    "packed with positions": lambda m, h, given: torch.cat([h, given], 1),
    "overwritten": lambda m, h, given: h.clone().copy_(given),
    "another dtype's view": lambda m, h, given: h.bfloat16().view(torch.float16),
    "sparse": lambda m, h, given: given.to_sparse(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", NOT_HIDDEN)
def test_only_the_hidden_state_changes(kind, mode, device):
    torch.manual_seed(0)
    model = Passer(NOT_HIDDEN[kind]).to(device)
    with attach(model, "fixed:4", boundaries="blocks.1"), mode():
        for _ in range(2):
            model(*3 * torch.randn(2, SIDE, SIDE, device=device))
            hidden, other = model.blocks[1].given
            assert 0 < relative_error(hidden, model.sent[0]) < 0.15
            assert torch.equal(other.to_dense(), model.sent[1].to_dense())


def test_a_place_is_judged_again_when_the_model_is_set_to_pass_something_else():
    model = Passer(lambda m, h, given: h.relu() if m.passes_hidden else 2 * given)
    with attach(model, "fixed:4", boundaries="blocks.1"):
        for passes_hidden in (True, False, True):
            model.passes_hidden = passes_hidden
            model(*torch.randn(2, SIDE, SIDE))
            assert torch.equal(model.blocks[1].given[1], model.sent[1]) != passes_hidden


@pytest.mark.parametrize(
    ("layer", "is_coded"), [(nn.Linear(SIDE, 4), True), (nn.GELU(), True), (nn.Softmax(1), False)]
)
def test_a_projection_is_coded_only_as_the_input_of_a_layer(layer, is_coded):
    model = nn.Sequential(nn.Linear(SIDE, SIDE), layer)
    with attach(model, "fixed:4", boundaries="1") as attached:
        model(torch.randn(SIDE, SIDE))
    assert bool(attached.statistics["1"].lossy_bytes) == is_coded


def test_a_position_bias_stays_exact_in_a_real_model():
    model = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model("bloom", **SIZES)).eval()
    with attach(model, "fixed:4", boundaries="transformer.h.1") as attached:
        model(random_ids(4, 40), use_cache=False)
    assert attached.statistics["transformer.h.1"].lossy_bytes == 4 * 40 * 64 * 4


def test_a_part_that_is_called_alone_is_coded_and_a_short_pass_is_not():
    model = make_model("qwen3")
    with torch.no_grad():
        wanted = model(random_ids(1, 15)).logits
        with attach(model, "fixed:4", boundaries="model.layers.0") as attached:
            assert torch.equal(model(random_ids(1, 15)).logits, wanted)
            model.model(random_ids(1, 16))
    assert attached.statistics["model.layers.0"].lossy_bytes == 16 * 64 * 4


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_a_block_on_the_same_input(reentrant):
    model, ids, gradients = make_model("qwen3").train(), random_ids(2, 20), []
    with attach(model, "fixed:4", boundaries="model.layers.2"):
        for _ in range(2):
            model.zero_grad()
            model(ids, labels=ids, use_cache=False).loss.backward()
            gradients.append(model.model.layers[2].mlp.up_proj.weight.grad)
            model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert torch.equal(*gradients)


def test_a_compiled_block_is_coded_and_stays_compiled():
    model, graphs = nn.Sequential(Block(), Block()), []
    model[0].compile(backend=lambda graph, _: lambda *x: graphs.append(1) or graph(*x))
    with attach(model, "fixed:4", boundaries="1") as attached, torch.no_grad():
        for _ in range(2):
            model(torch.randn(SIDE, SIDE))
    assert (len(graphs), attached.statistics["1"].lossy_bytes) == (2, 2 * SIDE * SIDE * 4)


def test_the_lossy_codecs_of_a_model_its_parts_and_its_wrappers():
    model = nn.Sequential(Block(), Block(), Block())
    with attach(model[0], "fixed:6"), attach(model[1], "fixed:4"), attach(model[2], "lossless"):
        assert lossy_codecs_of(model) == ["fixed:4", "fixed:6"]
        assert lossy_codecs_of(model[0].linear) == ["fixed:6"]
        assert lossy_codecs_of(model[2]) == []
    assert lossy_codecs_of(model) == []
