"""A store on a GPU goes on when pinned memory runs out before its ram tier is full."""

from pathlib import Path

import pytest


@pytest.mark.parametrize("tiers", [["ram:256MiB"], ["ram:256MiB", "disk:FOLDER"], ["disk:FOLDER"]])
def test_saves_and_loads_go_on_under_a_small_pinned_limit(cuda, run_python, tmp_path, tiers):
    tiers = [tier.replace("FOLDER", str(tmp_path)) for tier in tiers]
    script = f"""
        sys.path.insert(0, {str(Path(__file__).parent)!r})
        import torch, widelane as wl
        from sequences import Sequence, counted

        with wl.Store({tiers}) as store:
            options = dict(shape=(4, 4, 64), device="cuda")
            sequences = [Sequence(1024, seed, **options).save(store) for seed in range(32)]
            assert store.flush()
            assert {{sequence.load(store) for sequence in sequences}} == {{1024}}
            # This frame needs more than the store has left free.
            large = torch.randn(18 << 20, dtype=torch.bfloat16, device="cuda")
            assert torch.equal(wl.decode(wl.encode(large, device="cpu"), device="cuda"), large)
            assert {{sequence.load(store) for sequence in sequences}} == {{1024}}
            assert counted(store, "failures") == 0
    """
    run_python(script, WIDELANE_PINNED_LIMIT="64MiB")
