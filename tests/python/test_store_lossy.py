"""Each token goes through a lossy codec once, however many turns its chat has."""

import pytest
import torch
from sequences import Sequence, pools_of

import widelane as wl
from widelane import _native, _torch


def prefix_of(tokens, has_state):
    ids = torch.arange(tokens).numpy().data
    return _native.Prefix("model", "", "", "", "", ids, [], [], has_state, 1)


@pytest.mark.parametrize("has_state", [False, True])
@pytest.mark.parametrize("codec", ["fixed:4", "bounded:0.1"])
def test_a_chat_ends_as_if_it_had_been_saved_in_one_go(codec, has_state, device, tmp_path):
    true = Sequence(100, device=device).kv
    tensor = torch.ones(3, device=device)
    state = [_torch.view(tensor, _torch.device_of(tensor), 0, False)] * has_state

    def restored_after(turns, tier):
        kv, known = true.clone(), 0
        with wl.Store([tier], codec, chunk_tokens=32) as store:
            for tokens in turns:
                kv[..., known:, :] = true[..., known:, :]
                prefix, pools = prefix_of(tokens, has_state), pools_of(kv)
                store._store.save(prefix, pools, [0], 0, state)
                assert store.flush()
                hit = store._store.find(prefix, tokens)
                known, _ = store._store.load(hit, (0, tokens), pools, [0], 0, state, None, None)
                assert known == tokens
        return kv

    at_once = restored_after([100], "ram:1MiB")
    assert torch.equal(restored_after(range(4, 101, 4), f"disk:{tmp_path}"), at_once)
    assert not torch.equal(at_once[..., :96, :], true[..., :96, :])
    assert torch.equal(at_once[..., 96:, :], true[..., 96:, :])
