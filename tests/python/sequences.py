"""Made-up KV for stores, without a model. It depends on every token before it."""

import re

import torch

from widelane import _native, _torch


class Sequence:
    def __init__(
        self, tokens, seed=0, shared=0, *, model="one", tenant="", shape=(2, 2, 32), device="cpu"
    ):
        ids = torch.arange(tokens)
        ids[shared:] += 100_000 * (seed + 1)
        self.prefix = _native.Prefix(
            f"weights of {model}", model, "", "", tenant, ids.numpy().data, [], [], False, 1
        )
        layers, heads, channels = shape
        history = (ids * 7919).cumsum(0)[:, None] % 10007 + torch.arange(channels) * 0.37
        planes = torch.arange(layers * 2 * heads).view(layers, 2, 1, heads, 1, 1)
        self.kv = (history + planes).sin_().to(device, torch.bfloat16)

    def save(self, store):
        with store._logging() as native:
            native.save(self.prefix, pools_of(self.kv), [0], 0, [])
        return self

    def load(self, store, hit=None):
        """Returns how many tokens came back, once it has checked them."""
        got, count = torch.empty_like(self.kv), self.kv.shape[-2]
        with store._logging() as native:
            hit = hit or native.find(self.prefix, count)
            tokens, _ = native.load(hit, (0, count), pools_of(got), [0], 0, [], None, None)
        assert torch.equal(got[..., :tokens, :], self.kv[..., :tokens, :])
        return tokens


def pools_of(kv):
    def view(tensor):
        return _torch.view(tensor, _torch.device_of(tensor), 0, False)

    return _native.Pools(
        [(i, view(layer[0]), view(layer[1]), 0, False) for i, layer in enumerate(kv)]
    )


def counted(store, name, **labels):
    """The sum of a counter's series that have these labels."""
    series = re.findall(rf"^widelane_store_{name}_total(\S*) (\d+)$", store.metrics(), re.MULTILINE)
    return sum(
        int(value) for own, value in series if all(f'{k}="{v}"' in own for k, v in labels.items())
    )
