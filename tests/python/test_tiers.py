"""One suite for every tier. Mooncake's clients listen everywhere, so it has its own network."""

import contextlib
import importlib.util
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from pools import Cluster, Process, SecureServer, Server, eventually, free_port
from sequences import Sequence, counted

import widelane as wl

IS_PRIVATE = "WIDELANE_PRIVATE_NETWORK" in os.environ
PROGRAM = Path(os.environ.get("WIDELANE_BUILD_DIR", sys.prefix)) / "bin" / "widelane"
KINDS = ["mooncake"] if IS_PRIVATE else ["gpu", "ram", "disk", "server", "secure", "cluster"]


@contextlib.contextmanager
def mooncake(folder):
    port, admin = free_port(), free_port()
    master = Path(importlib.util.find_spec("mooncake").origin).with_name("mooncake_master")
    command = [master, "--rpc_address=127.0.0.1", f"--rpc_port={port}", "--metrics_host=127.0.0.1"]
    with Process([*command, f"--metrics_port={admin}"], port, folder) as process:
        process.url = f"mooncake://127.0.0.1:{port}?admin={admin}&segment=512MiB"
        yield process


@pytest.fixture(scope="module", params=KINDS)
def tier(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tier")
    if request.param == "gpu" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    servers = {"server": Server, "secure": SecureServer, "cluster": Cluster, "mooncake": mooncake}
    if request.param in servers:
        with servers[request.param](folder) as server:
            yield server.url
    else:
        yield f"disk:{folder}:1GiB" if request.param == "disk" else f"{request.param}:1GiB"


@pytest.fixture
def store(tier):
    with wl.Store([tier], chunk_tokens=32, timeout=20) as store:
        yield store
        assert store.flush()
        assert counted(store, "failures") == 0
        store.clear()


def chunks_in(store, **selection):
    return store.stats(**selection)["tiers"][0]["chunks"]


def test_any_length_comes_back_whole(store, device):
    for tokens in (1, 31, 32, 33, 64, 100):
        sequence = Sequence(tokens, tokens, device=device)
        assert sequence.load(store) == 0
        assert sequence.save(store).load(store) == tokens
        assert store.flush()
        assert sequence.load(store) == tokens


def test_the_longest_stored_prefix_is_found(store):
    Sequence(75, 0, 200).save(store)
    Sequence(70, 0, 200).save(store)
    store.flush()
    assert Sequence(200, 1, 200).load(store) == 75
    assert Sequence(200, 1, 74).load(store) == 70
    assert Sequence(200, 1, 69).load(store) == 64
    assert Sequence(200, 1, 31).load(store) == 0


def test_only_what_is_missing_is_written(store):
    Sequence(96, 0, 64).save(store).save(store)
    Sequence(96, 1, 64).save(store)
    store.flush()
    assert counted(store, "kv_bytes") == Sequence(128).kv.nbytes
    assert (
        counted(store, "written_bytes") == counted(store, "coded_bytes") < Sequence(128).kv.nbytes
    )
    assert chunks_in(store) == 4


def test_a_chunk_of_the_70b_shape(tier):
    with wl.Store([tier], "raw", timeout=20) as store:
        sequence = Sequence(256, shape=(80, 8, 128)).save(store)
        assert store.flush()
        assert counted(store, "written_bytes") > 80 << 20
        assert sequence.load(store) == 256
        store.clear()


def test_models_and_tenants_are_listed_and_cleared_apart(store):
    owners = [("one", ""), ("one", "a*{b}\n"), ("two", "a*{b}\n"), ("two", "")]
    sequences = [Sequence(40, model=model, tenant=tenant).save(store) for model, tenant in owners]
    listed = store.stats()["tiers"][0]["models"]
    assert sorted((row["model"], row["chunks"]) for row in listed) == [(m, 2) for m, _ in owners]
    assert chunks_in(store, model=listed[0]["id"]) == chunks_in(store, tenant="a*{b}\n") == 4
    assert store.verify()["damaged"] == 0
    store.clear(model="publisher/one", tenant="a*{b}\n")
    assert [sequence.load(store) for sequence in sequences] == [40, 0, 40, 40]
    store.clear(model="two")
    assert [sequence.load(store) for sequence in sequences] == [40, 0, 0, 0]
    store.clear()
    assert chunks_in(store) == 0


def test_threads_that_write_the_same_prefixes(store):
    def work(seed):
        sequence = Sequence(100, seed % 3, 40).save(store)
        store.flush()
        return sequence.load(store)

    with ThreadPoolExecutor(6) as pool:
        assert set(pool.map(work, range(24))) == {100}
    assert chunks_in(store) == 10


def test_hot_chunks_move_up(store, tier):
    if tier.startswith(("ram", "gpu")):
        pytest.skip("no other store can see it")
    sequence = Sequence(100).save(store)
    store.flush()
    with wl.Store([tier, "ram:1MiB"], chunk_tokens=32, timeout=20) as other:
        assert sequence.load(other) == sequence.load(other) == 100
        assert counted(other, "hit_tokens") == 2 * counted(other, "hit_tokens", tier="ram") == 200


def test_a_clear_by_the_command_reaches_memory(tier):
    if tier.startswith(("ram", "gpu")):
        pytest.skip("no other process can see it")
    with wl.Store([tier, "ram:1MiB"], chunk_tokens=32, timeout=20) as running:
        sequences = [Sequence(40, tenant=tenant).save(running) for tenant in ("acme", "other")]
        assert running.flush()
        subprocess.check_output([PROGRAM, "store", "clear", tier, "--tenant", "acme"])
        assert [sequence.load(running) for sequence in sequences] == [0, 40]
        running.clear()


@pytest.mark.skipif(not IS_PRIVATE, reason="runs in a private network")
def test_mooncake_paused_and_killed(tmp_path):
    with mooncake(tmp_path) as master, wl.Store([master.url], timeout=3) as store:
        sequence = Sequence(300).save(store)
        assert store.flush()
        master.pause()
        assert sequence.load(store) == 0
        master.resume()
        eventually(lambda: sequence.load(store) == 300)
        assert b"2 chunks" in subprocess.check_output([PROGRAM, "store", "stats", master.url])
        master.kill()
        assert sequence.save(store).load(store) == 0
        assert not store.flush()


@pytest.mark.skipif(IS_PRIVATE, reason="starts this run")
def test_mooncake_in_a_private_network():
    private = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
    environment = os.environ | {"WIDELANE_PRIVATE_NETWORK": "1", "MC_FORCE_TCP": "1"}
    environment |= {"PATH": environment["PATH"] + ":/usr/sbin", "WIDELANE_PYTHON": sys.executable}
    if subprocess.run([*private, "true"], env=environment, check=False).returncode != 0:
        pytest.skip("needs a network namespace")
    command = [*private, sys.executable, "-m", "pytest", "-q", "--tb=short", __file__]
    result = subprocess.run(command, env=environment, capture_output=True, timeout=600, check=False)
    assert result.returncode == 0, result.stdout.decode()[-6000:]
