"""Pools as managed services run them: with replicas, and under any eviction policy."""

import pytest
from pools import Server, eventually
from sequences import Sequence, counted

import widelane as wl

MEDIUM = (4, 4, 64)


def open_store(url):
    return wl.Store([url], "raw", chunk_tokens=32, timeout=20)


def is_kept(store, seed, shape=(2, 2, 32)):
    sequence = Sequence(64, seed, shape=shape).save(store)
    return store.flush() and sequence.load(store) == 64


def follow(replica, primary):
    replica.ask("REPLICAOF", "127.0.0.1", primary.port)
    eventually(lambda: b"master_link_status:up" in replica.ask("INFO", "replication"))


@pytest.fixture
def pair(tmp_path):
    options = "--repl-diskless-sync-delay", "0", "--repl-diskless-load", "swapdb"
    with Server(tmp_path, *options) as primary, Server(tmp_path, *options) as replica:
        follow(replica, primary)
        yield primary, replica


def url_of(*servers):
    return "valkey://" + ",".join(f"127.0.0.1:{server.port}" for server in servers)


@pytest.mark.parametrize("named", ["both", "one", "both, without ROLE"])
def test_writes_follow_the_primary_when_roles_swap(pair, named):
    for server in pair if "ROLE" in named else ():
        server.ask("ACL", "SETUSER", "default", "-role")
    url = url_of(*pair[: 1 if named == "one" else 2])
    with open_store(url) as store:
        for seed, (old, new) in enumerate([pair, pair[::-1]]):
            assert is_kept(store, seed)
            new.ask("REPLICAOF", "NO", "ONE")
            follow(old, new)
            assert is_kept(store, 10 + seed)
            with open_store(url) as fresh:
                assert is_kept(fresh, 20 + seed)
                assert fresh.clear()["tiers"][0]["chunks"] >= 4
        assert counted(store, "failures") == 0


def test_a_replica_serves_reads_until_it_is_promoted(pair):
    primary, replica = pair
    with open_store(url_of(*pair)) as store:
        assert is_kept(store, 0)
        eventually(lambda: replica.names() == primary.names())
        primary.kill()
        assert Sequence(64, 0).load(store) == 64
        assert not is_kept(store, 1)
        replica.ask("REPLICAOF", "NO", "ONE")
        assert is_kept(store, 2)


@pytest.mark.parametrize(
    "policy", ["volatile-lru", "volatile-lfu", "volatile-ttl", "volatile-random"]
)
def test_a_pool_that_evicts_only_what_expires_keeps_taking_chunks(tmp_path, policy):
    with Server(tmp_path, "--maxmemory", "4mb", "--maxmemory-policy", policy) as server:
        server.ask("SET", "theirs", "kept")
        with open_store(server.url) as store:
            for seed in range(40):
                Sequence(64, seed, shape=MEDIUM).save(store)
                assert store.flush()
        assert b"evicted_keys:0" not in server.ask("INFO", "stats")
        assert server.ask("TTL", "theirs") == b"-1"


@pytest.mark.parametrize("is_reopened", [False, True])
def test_chunks_without_an_expiry_do_not_hold_such_a_pool_for_good(tmp_path, is_reopened):
    with Server(tmp_path, "--maxmemory", "4mb") as server, open_store(server.url) as store:
        assert not all(is_kept(store, seed, MEDIUM) for seed in range(40))
        assert server.ask("TTL", server.names()[0]) == b"-1"
        server.ask("CONFIG", "SET", "maxmemory-policy", "volatile-ttl")
        with open_store(server.url) if is_reopened else store as later:
            assert all(is_kept(later, seed, MEDIUM) for seed in range(40, 50))
            assert Sequence(64, 47, shape=MEDIUM).load(later) == 64


def test_a_server_that_hides_its_policy_can_evict_our_chunks(tmp_path):
    with Server(tmp_path) as server, open_store(server.url) as store:
        server.ask("ACL", "SETUSER", "default", "-info")
        assert is_kept(store, 0)
        assert all(int(server.ask("TTL", key)) > 10**8 for key in server.names())
