"""What a caller that checks its hits needs of a store: notes, and a way to throw a hit out."""

import numpy
import pytest
from pools import Server
from sequences import Sequence, counted

import widelane as wl
from widelane import _native


def slot(number, model="one", tenant=""):
    tokens = numpy.array([number], numpy.int64).data
    return _native.Prefix(f"weights of {model}", model, "", "", tenant, tokens, [], [], False, 1)


@pytest.fixture
def tiers(tmp_path):
    with Server(tmp_path) as server:
        yield ["ram:1MiB", f"disk:{tmp_path}", server.url]


def open_store(tiers, codec="lossless"):
    return wl.Store(tiers, codec, chunk_tokens=32, timeout=20)


@pytest.mark.parametrize("note", [b"", b"\0\xff text", bytes(range(256)) * 256], ids=len)
def test_a_note_is_exact_in_every_tier_and_counts_for_nothing(tiers, note):
    with open_store(tiers, "fixed:4") as store:
        before = store.metrics()
        assert store._store.read_note(slot(0)) is None
        store._store.write_note(slot(0), note)
        assert store._store.read_note(slot(0)) == note
        assert store._store.read_note(slot(1)) is None
        assert store._store.find(slot(0), 1).tokens == 0
        assert store.flush()
        assert store.metrics() == before.replace("asked_tokens_total 0", "asked_tokens_total 1")
        assert {(tier["chunks"], tier["bytes"]) for tier in store.verify()["tiers"]} == {(0, 0)}
        with pytest.raises(wl.Error, match="64 KiB"):
            store._store.write_note(slot(2), bytes(65537))
    for tier in tiers[1:]:
        with open_store(tier, "fixed:4") as store:
            assert store._store.read_note(slot(0)) == note


def test_the_first_note_stays_and_fills_the_other_tiers(tiers):
    for own, note in [(tiers[2], b"first"), (tiers, b"second")]:
        with open_store(own) as store:
            store._store.write_note(slot(0), note)
    with open_store(tiers[1]) as store:
        assert store._store.read_note(slot(0)) == b"first"


def test_notes_are_cleared_with_their_owner(tiers):
    slots = [slot(0), slot(0, tenant="acme"), slot(0, "two"), slot(0, "three")]
    with open_store(tiers) as store:
        for each in slots:
            store._store.write_note(each, b"x")
        store.clear(tenant="acme")
        store._store.clear(["weights of two", "three"], None)
        assert [store._store.read_note(each) for each in slots] == [b"x", None, None, None]


def test_a_damaged_note_is_a_miss_and_can_be_written_again(tmp_path):
    with open_store(f"disk:{tmp_path}") as store:
        store._store.write_note(slot(0), b"first")
        store.flush()
        next(tmp_path.glob("*/*/*")).write_bytes(b"spoiled")
        assert store._store.read_note(slot(0)) is None
        store._store.write_note(slot(0), b"second")
        assert store._store.read_note(slot(0)) == b"second"
        assert counted(store, "failures") == 1


def test_a_note_outlasts_its_owners_chunks_and_no_more():
    with open_store("ram:100kB") as store:
        store._store.write_note(slot(0), b"x")
        store._store.write_note(slot(0, "two"), b"x")
        for seed in range(60):
            Sequence(32, seed).save(store)
        assert store._store.read_note(slot(0)) == b"x"
        assert store._store.read_note(slot(0, "two")) is None


def test_a_note_for_each_prompt_does_not_crowd_out_the_chunks():
    with open_store("ram:100kB") as store:
        for seed in range(400):
            store._store.write_note(slot(seed), bytes(100))
            Sequence(32, seed).save(store)
        assert store.stats()["tiers"][0]["chunks"] >= 5


@pytest.mark.parametrize("is_flushed", [False, True])
def test_a_discarded_hit_is_written_again(tiers, is_flushed):
    wrong, right = Sequence(100), Sequence(100)
    wrong.kv.neg_()
    with open_store(tiers) as store:
        wrong.save(store)
        assert not is_flushed or store.flush()
        store._store.discard(store._store.find(wrong.prefix, 100))
        assert right.load(store) == 0
        assert counted(store, "failures") == 1
        assert right.save(store).load(store) == 100
    for tier in tiers[1:]:
        with open_store(tier) as store:
            assert right.load(store) == 100
