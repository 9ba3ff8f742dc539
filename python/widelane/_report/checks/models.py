"""What runs inside a model: attention over paged KV, offloaded weights, and a split by layers."""

import copy
import functools

import torch

from ..._arguments import parse_codec, parse_device
from ...attention._worker import Call, Edit, LocalWorker
from ...torch import attach, offload_weights
from ..results import fixed_error_limit, require
from .measuring import require_close, require_same_bits, scaled, seconds_for, speed, usable

# What rounding the weights and the outputs of attention to bfloat16 may cost.
_ATTENTION_ROUNDING = 0.01


class _Block(torch.nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = torch.nn.LayerNorm(width)
        self.linear = torch.nn.Linear(width, width)

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        update: torch.Tensor = self.linear(self.norm(hidden))
        return hidden + update


def _model(blocks: int, width: int) -> torch.nn.Sequential:
    return torch.nn.Sequential(*(_Block(width).bfloat16() for _ in range(blocks))).eval()


def attention(name: str) -> str:
    device, parts = usable(name), []
    # The last page is not full.
    tokens, heads, channels = scaled(16384, device) + 100, 8, 128
    kv = torch.randn(2, heads, tokens, channels).bfloat16()
    queries = torch.randn(1, heads, 4, channels).bfloat16()
    keys, values = kv.float()
    wanted = (queries.float() @ keys.mT * channels**-0.5).softmax(-1) @ values
    for codec in ("raw", "fixed:8", "fixed:4"):
        worker = LocalWorker(parse_codec(codec, -1), 4 * kv.nbytes, parse_device(device))
        worker.answer(Call([(Edit.APPEND, 0, tokens)], kv))
        ask = functools.partial(worker.answer, Call([], None, [(0, 0)], queries, channels**-0.5))
        answer = ask()
        assert answer is not None
        # The errors of the keys and of the values add up as independent ones do.
        limit = _ATTENTION_ROUNDING + (0 if codec == "raw" else 2**0.5 * fixed_error_limit(codec))
        error = require_close(answer[0], wanted, limit, f"attention over {codec}")
        parts.append(f"{codec} {speed(kv.nbytes, ask, device)} (error {error:.1%})")
        worker.close()
    return f"GB/s of KV for one request: {', '.join(parts)}"


@torch.no_grad()
def offloaded_weights(name: str) -> str:
    device, parts = usable(name), []
    is_gpu = device.type == "cuda"
    width = 2048 if is_gpu else 512
    original = _model(32 if is_gpu else 4, width)
    nbytes = sum(weight.nbytes for weight in original.parameters())
    hidden = torch.randn(16, width).bfloat16().to(device)
    resident = copy.deepcopy(original).to(device)
    wanted = resident(hidden)
    parts.append(f"resident {1e3 * seconds_for(functools.partial(resident, hidden), device):.1f}")
    del resident
    # Lossless weights take two thirds of their size, so they stream at 40% and fit at 85%.
    for codec, share in (("raw", 0.4), ("lossless", 0.4), ("lossless", 0.85)):
        model, what = copy.deepcopy(original), f"{codec} in {share:.0%} of its size"
        with offload_weights(model, int(share * nbytes), codec, device=device) as handle:
            require_same_bits(model(hidden), wanted, f"the first output with {what}")
            seconds = seconds_for(functools.partial(model, hidden), device)
            require_same_bits(model(hidden), wanted, f"a later output with {what}")
            done = handle.statistics
        require(codec == "raw" or done.decoded_bytes > 0, f"no weight was decoded with {what}")
        if is_gpu and share < 0.5:
            require(done.transferred_bytes > 0, f"no weight was streamed with {what}")
        parts.append(f"{what} {1e3 * seconds:.1f}")
    return f"ms for a pass of a {nbytes >> 20} MiB model: {', '.join(parts)}"


@torch.no_grad()
def split_model(first: str, second: str | None = None) -> str:
    far, near = usable(second or first), usable(first)
    width = 2048 if near.type == "cuda" else 256
    model = _model(2, width).to(near)
    hidden = torch.randn(scaled(4096, near), width).bfloat16().to(near)
    blocks = model[0], copy.deepcopy(model[1]).cpu().to(far)

    def by_torch() -> torch.Tensor:
        result: torch.Tensor = blocks[1](blocks[0](hidden).to(far))
        return result.to(near)

    # The reference crosses through the host, because torch would trust a faulty peer path.
    wanted = blocks[1](blocks[0](hidden).cpu().to(far)).cpu()
    parts = [f"torch's copies {1e3 * seconds_for(by_torch, near, far):.2f}"]
    for codec in ("lossless", "fixed:6"):
        with attach(model, codec, devices=[near, far]) as attached:
            model(hidden)
            seconds = seconds_for(functools.partial(model, hidden), near, far)
            found, traffic = model(hidden).cpu(), attached.statistics.values()
        what = f"the output with {codec}"
        if codec == "lossless":
            require(any(t.bytes for t in traffic), "no tensor crossed the link")
            require_same_bits(found, wanted, what)
        else:
            require(any(t.lossy_bytes for t in traffic), f"no tensor crossed under {codec}")
            # The hidden state is coded on its way there, and again on its way back.
            require_close(found, wanted, 2 * fixed_error_limit(codec), what)
        parts.append(f"{codec} {1e3 * seconds:.2f}")
    return f"ms for a pass of two blocks, {len(hidden)} tokens: {', '.join(parts)}"
