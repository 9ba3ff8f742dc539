"""A clear reaches the memory of the other stores that share the disk or the pool."""

import pytest
from pools import Server
from sequences import Sequence, counted

import widelane as wl

OWNERS = [("one", ""), ("one", "acme"), ("two", "acme"), ("two", "other")]


@pytest.fixture(params=["disk", "pool"])
def shared(request, tmp_path):
    if request.param == "disk":
        yield f"disk:{tmp_path}"
    else:
        with Server(tmp_path) as server:
            yield server.url


def open_store(*tiers, **options):
    return wl.Store(tiers, chunk_tokens=32, timeout=20, **options)


def filled(store):
    sequences = [Sequence(40, model=model, tenant=tenant).save(store) for model, tenant in OWNERS]
    assert store.flush()
    return sequences


def clear(shared, **selection):
    with open_store(shared) as other:
        other.clear(**selection)


@pytest.mark.parametrize(
    ("selection", "left"),
    [
        ({"tenant": "acme"}, [40, 0, 0, 40]),
        ({"model": "publisher/one"}, [0, 0, 40, 40]),
        ({"model": "weights of two", "tenant": "acme"}, [40, 40, 0, 40]),
        ({"tenant": "nobody"}, [40, 40, 40, 40]),
        ({}, [0, 0, 0, 0]),
    ],
)
def test_memory_drops_the_selection_and_no_more(shared, selection, left, device):
    memory = "ram" if device.type == "cpu" else "gpu"
    with open_store(f"{memory}:1MiB", shared) as store:
        sequences = filled(store)
        clear(shared, **selection)
        assert [sequence.load(store) for sequence in sequences] == left
        assert counted(store, "hit_tokens", tier=memory) == sum(left)
        assert [sequence.load(store) for sequence in filled(store)] == [40] * 4
        assert counted(store, "hit_tokens", tier=memory) == sum(left) + 160


def test_chunks_that_only_memory_holds_go_too(tmp_path):
    with open_store("ram:1MiB", f"disk:{tmp_path}:1kB") as store:
        sequences = filled(store)
        clear(f"disk:{tmp_path}", model="two")
        assert [sequence.load(store) for sequence in sequences] == [40, 40, 0, 0]


def test_a_hit_from_before_the_clear_puts_nothing_into_memory(shared):
    with open_store("ram:1MiB", shared) as store, open_store(shared) as other:
        sequence = filled(other)[1]
        hit = store._store.find(sequence.prefix, 40)
        clear(shared, tenant="acme")
        assert sequence.load(store) == 0
        filled(other)
        assert sequence.load(store, hit) == 40
        assert store.stats()["tiers"][0]["chunks"] == 0


def test_a_store_that_has_slept_through_many_clears(shared):
    with open_store("ram:1MiB", shared) as store, open_store(shared) as other:
        sequences = filled(store)
        other.clear(tenant="acme")
        for number in range(20):
            other.clear(model="/".join(f"{number}.{part}" for part in range(8)))
        assert [sequence.load(store) for sequence in sequences] == [40, 0, 0, 40]
        assert counted(store, "hit_tokens", tier="ram") == 0


def test_a_mirror_of_a_workers_memory_is_cleared(shared):
    tiers = "ram:1MiB", shared
    with open_store(*tiers) as worker, open_store(*tiers, mirrors_memory_tiers=True) as scheduler:
        worker.take_tier_updates()
        sequences = filled(worker)
        scheduler.apply_tier_updates(worker.take_tier_updates())
        clear(shared, model="one", tenant="acme")
        found = [scheduler._store.find(sequence.prefix, 40).tokens for sequence in sequences]
        assert found == [40, 0, 40, 40]


def test_memory_serves_while_the_pool_is_down_or_empty(tmp_path):
    with Server(tmp_path) as server, open_store("ram:1MiB", server.url) as store:
        clear(server.url)
        sequence = filled(store)[0]
        server.kill()
        assert sequence.load(store) == 40
        server.start()
        assert sequence.load(store) == 40
