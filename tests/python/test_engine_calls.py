"""The store's calls for serving engines."""

import ast
import dataclasses
import pickle

import numpy
import pytest
import torch
from manual import ROOT
from sequences import counted

import widelane as wl
from widelane.engine import PagedCache, PagedLayer, PagedPrefix, Prefix


def pools_on(device, dtype=torch.bfloat16):
    """[layers, keys and values, blocks, heads, tokens, channels]"""
    values = torch.randn(2, 2, 40, 2, 16, 64, generator=torch.Generator().manual_seed(0))
    return values.to(device, dtype)


def cache_of(pools, **options):
    return PagedCache([PagedLayer(i, *pool, group=i) for i, pool in enumerate(pools)], **options)


def test_groups_have_their_own_tables_and_a_load_skips_freed_blocks(device):
    pools, store = pools_on(device), wl.Store("ram:9MiB")
    cache, before = cache_of(pools, null_block=0), pools.clone()
    prefix = pickle.loads(pickle.dumps(Prefix("m", torch.arange(48))))
    store.save_async([PagedPrefix(prefix, cache, [[1, 2, 3], [6, 5, 4]])]).result()
    load = store.load_async([PagedPrefix(prefix, cache, [[7, 8, 9], [0, 11, 10]], first=4)])
    assert load.result() == 44
    before[0, :, 8:10], before[1, :, 10:12] = before[0, :, 2:4], before[1, :, 4:6]
    before[0, :, 7, :, 4:] = before[0, :, 1, :, 4:]
    assert torch.equal(pools, before)
    with pytest.raises(wl.Error, match="has been freed"):
        store.save_async([PagedPrefix(Prefix("n", range(32)), cache, [[1, 2], [0, 3]])]).result()


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_fixed_codes_float8_as_it_codes_the_same_values_in_bfloat16(device, dtype):
    def round_trip(pools, **options):
        store, cache = wl.Store("ram:9MiB", "fixed:4"), cache_of(pools, **options)
        store.save_async([PagedPrefix(Prefix("m", range(256)), cache, [range(16)] * 2)]).result()
        store.load_async(
            [PagedPrefix(Prefix("m", range(256)), cache, [range(16, 32)] * 2)]
        ).result()
        return pools[:, :, 16:32], counted(store, "coded_bytes") / counted(store, "kv_bytes")

    narrow = pools_on(device, dtype)
    wanted, _ = round_trip(narrow.bfloat16())
    found, share = round_trip(narrow.clone(), widens_float8=True)
    assert torch.equal(found.float(), wanted.to(dtype).float())
    assert share < 0.6
    assert torch.equal(round_trip(narrow)[0].float(), narrow[:, :, :16].float())


def test_a_prefix_with_chunks_of_its_own_is_coded_and_found_by_them(device):
    pools, store = pools_on(device), wl.Store("ram:9MiB", "fixed:4")
    prefix = Prefix("m", range(128), chunk_tokens=64)
    store.save_async([PagedPrefix(prefix, cache_of(pools), [range(8)] * 2)]).result()
    assert counted(store, "coded_bytes") < 0.4 * counted(store, "kv_bytes")
    assert store.find(dataclasses.replace(prefix, tokens=range(100))).tokens == 64
    assert store.find(Prefix("m", range(128))).tokens == 0


@pytest.mark.parametrize("tier", ["ram:99MiB", "disk", "gpu:99MiB"])
def test_a_state_is_exact_and_is_loaded_only_at_its_own_position(device, tier, tmp_path):
    def part(tokens, state, **options):
        prefix = Prefix("m", range(tokens), has_state=True, block_tokens=16, chunk_tokens=65536)
        return PagedPrefix(prefix, state=state, **options)

    if "gpu" in tier and str(device) == "cpu":
        pytest.skip("needs a GPU")
    store = wl.Store(tier.replace("disk", f"disk:{tmp_path}"), "fixed:4")
    for tokens in (32, 65536, 70000):
        state = [torch.randn(32, 128, 128, device=device), pools_on(device)[0, 0, 0].mT]
        store.save_async([part(tokens, state)]).result()
        assert store.flush()
        found = [torch.zeros_like(each) for each in state]
        assert store.find(part(tokens + 99, found).prefix).tokens == tokens
        assert store.load_async([part(tokens + 16, found)]).result() == 0
        assert not any(each.any() for each in found)
        assert store.load_async([part(tokens, found, is_counted=tokens == 32)]).result() == tokens
        assert all(map(torch.equal, found, state))
    assert counted(store, "hit_tokens") == 32


def test_wrong_arguments_are_named():
    store, cache, prefix = wl.Store("ram:1MiB"), cache_of(pools_on("cpu")), Prefix("m", range(16))
    frozen = numpy.zeros((1, 1, 16, 8), numpy.float32)
    frozen.flags.writeable = False
    for part, cause in [
        (prefix, "a part must be a widelane.engine.PagedPrefix"),
        (PagedPrefix([1, 2], cache), "a prefix must be"),
        (PagedPrefix(prefix), "needs a cache with layers, a state, or both"),
        (PagedPrefix(prefix, cache, [1, 2]), r"pass \[table\]"),
        (PagedPrefix(prefix, cache, [[1]]), "no block table for the group 1"),
        (PagedPrefix(prefix, cache, [[1], [40]]), "no block 40"),
        (PagedPrefix(Prefix("m", [-1]), cache, [[1], [1]]), "token id -1"),
        (PagedPrefix(Prefix("m", [1], chunk_tokens=8), cache), "chunk_tokens must be from 16"),
        (PagedPrefix(prefix, state=[torch.zeros(3)]), "if, and only if, it has_state"),
    ]:
        with pytest.raises(wl.Error, match=cause):
            store.save_async([part]).result()
    with pytest.raises(wl.Error, match="read-only"):
        store.load_async([PagedPrefix(prefix, PagedCache([PagedLayer(0, frozen)]), [[0]])])


def test_the_vllm_connector_uses_nothing_private():
    found = []
    for file in (ROOT / "python/widelane/vllm").glob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.level == 2:
                found += [(node.module or "", alias.name) for alias in node.names]
            elif isinstance(node, ast.Attribute) and node.attr[0] == "_" and node.attr[1] != "_":
                owner = ast.unparse(node.value)
                # Those of `module` are torch's.
                assert owner in ("self", "super()", "module"), f"{file.name}: {owner}.{node.attr}"
    public = {"": [*wl.__all__, "engine"], "engine": wl.engine.__all__}
    assert len(found) > 20
    assert [each for each in found if each[1] not in public.get(each[0], ())] == []
