"""A fault is a miss, counted and logged: never a wrong cache, a crash or a hang."""

import contextlib
import itertools
import os
import socket
import stat
import subprocess
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor

import pytest
from pools import CLIENT, Cluster, SecureServer, Server, eventually, make_certificate
from sequences import Sequence, counted

import widelane as wl

LARGE = (20, 8, 128)
CLEAR_LOG = "widelane:1:cleared"


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as server:
        yield server


def open_store(*tiers, **options):
    return wl.Store(tiers, **{"chunk_tokens": 32, "timeout": 0.3} | options)


def saved(store, *arguments, **options):
    sequence = Sequence(*arguments, **options).save(store)
    assert store.flush()
    return sequence


@contextlib.contextmanager
def under_load(store):
    """Yields the loads' lengths so far. Each is checked as it comes."""
    stop, lengths = threading.Event(), []

    def work(worker):
        for seed in itertools.takewhile(lambda _: not stop.is_set(), itertools.count()):
            sequence = Sequence(100, 1000 * worker + seed % 50, 32, shape=(4, 4, 64)).save(store)
            store.flush()
            lengths.append(sequence.load(store))

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(work, worker) for worker in range(3)]
        try:
            yield lengths
        finally:
            stop.set()
        for future in futures:
            future.result()


def settles_at(lengths, length):
    start = len(lengths)
    eventually(lambda: lengths[start:][-6:] == [length] * 6)


def test_a_server_killed_paused_and_restarted_under_load(server, caplog):
    with open_store(server.url) as store, under_load(store) as lengths:
        for stop, start in [(server.kill, server.start), (server.pause, server.resume)] * 2:
            settles_at(lengths, 100)
            stop()
            settles_at(lengths, 0)
            start()
        settles_at(lengths, 100)
        assert counted(store, "failures", tier="pool") > 0
    # Only a second's first cause is logged, and which one that is depends on the threads.
    assert f"127.0.0.1:{server.port}: " in caplog.text


@pytest.mark.parametrize(
    ("stop", "cause"), [(Server.kill, "Connection refused"), (Server.pause, "no answer for 300 ms")]
)
def test_the_log_names_the_cause(server, stop, cause, caplog):
    stop(server)
    with open_store(server.url) as store:
        assert Sequence(100).load(store) == 0
    assert cause in caplog.text


def test_a_restart_between_calls_is_no_fault(server):
    with open_store(server.url, timeout=20) as store:
        saved(store, 100)
        server.kill()
        server.start()
        assert saved(store, 100).load(store) == 100
        assert counted(store, "failures") == 0


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-lru", "allkeys-random"])
def test_a_full_server(server, policy, caplog):
    server.ask("CONFIG", "SET", "maxmemory", "4mb", "maxmemory-policy", policy)
    with open_store(server.url, timeout=20) as store:
        with under_load(store) as lengths:
            eventually(lambda: len(lengths) > 150)
        assert store.stats()["tiers"][0]["capacity"] == 4 << 20
        assert ("OOM" in caplog.text) == (policy == "noeviction")
        store.clear()
        assert server.names() == [CLEAR_LOG]


def test_a_cluster_resharded_under_load(tmp_path):
    with Cluster(tmp_path) as cluster, open_store(cluster.url, timeout=20) as store:
        first, second, _ = cluster.nodes
        ids = [node.ask("CLUSTER", "MYID").decode() for node in (first, second)]
        move = f"--cluster-from {ids[0]} --cluster-to {ids[1]} --cluster-slots 1500 --cluster-yes"
        with under_load(store) as lengths:
            eventually(lambda: len(lengths) > 150)
            reshard = [CLIENT, "--cluster", "reshard", f"127.0.0.1:{first.port}", *move.split()]
            subprocess.run(reshard, capture_output=True, check=True)
            settles_at(lengths, 100)
        assert set(lengths) == {100}
        assert counted(store, "failures") == 0
        assert b"errorstat_MOVED" in first.ask("INFO", "errorstats")

        sequence = saved(store, 1000, 7777)
        first.kill()
        assert sequence.load(store) < 1000
        first.start()
        cluster.settle()
        assert saved_again(store, sequence) == 1000


def saved_again(store, sequence):
    store.flush()
    sequence.save(store)
    assert store.flush()
    return sequence.load(store)


def test_a_slot_that_is_half_moved(tmp_path):
    with Cluster(tmp_path) as cluster, open_store(cluster.url, timeout=20) as store:
        sequence = saved(store, 32)
        source, target, _ = sorted(cluster.nodes, key=lambda node: not node.names())
        head, part = source.names()
        slot = source.ask("CLUSTER", "KEYSLOT", head).decode()
        target.ask("CLUSTER", "SETSLOT", slot, "IMPORTING", source.ask("CLUSTER", "MYID").decode())
        source.ask("CLUSTER", "SETSLOT", slot, "MIGRATING", target.ask("CLUSTER", "MYID").decode())
        source.ask("MIGRATE", "127.0.0.1", target.port, part, 0, 5000)
        assert target.names() == [part]
        assert sequence.load(store) == 32


DAMAGE = {
    "flipped": lambda server, head, a, b: server.ask("SETRANGE", b, 999, "spoiled"),
    "longer": lambda server, head, a, b: server.ask("APPEND", a, "x"),
    "empty": lambda server, head, a, b: server.ask("SET", b, ""),
    "missing": lambda server, head, a, b: server.ask("DEL", b),
    "swapped": lambda server, head, a, b: server.ask("COPY", a, b, "REPLACE"),
    "a list": lambda server, head, a, b: (server.ask("DEL", a), server.ask("LPUSH", a, "x")),
    "head": lambda server, head, a, b: server.ask("SETRANGE", head, 2, "x"),
    "short head": lambda server, head, a, b: server.ask("SET", head, "x"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_value_is_deleted_and_the_prefix_before_it_is_kept(server, damage, caplog):
    with open_store(server.url, codec="raw", chunk_tokens=128, timeout=20) as store:
        saved(store, 128, shape=LARGE)
        before = server.names()
        sequence = saved(store, 256, shape=LARGE)
        head, a, b, _ = sorted(set(server.names()) - set(before))
        assert int(server.ask("STRLEN", a)) <= 4_000_000
        DAMAGE[damage](server, head, a, b)
        assert sequence.load(store) == 128
        assert counted(store, "failures", operation="read") == 1
        assert "chunk" in caplog.text
        assert head not in server.names()
        assert saved_again(store, sequence) == 256


def test_another_chunks_value_is_not_taken(server):
    with open_store(server.url, codec="raw", timeout=20) as store:
        sequences = [saved(store, 32, seed) for seed in (0, 1)]
        _, first, _, second = server.names()
        server.ask("COPY", first, second, "REPLACE")
        assert sorted(sequence.load(store) for sequence in sequences) == [0, 32]


def test_a_lower_tier_makes_up_for_a_damaged_file(server, tmp_path):
    with open_store(f"disk:{tmp_path}", server.url, timeout=20) as store:
        sequence = saved(store, 128)
        first, second, third, _ = tmp_path.glob("widelane-store/*/*")
        first.write_bytes(second.read_bytes())
        second.write_bytes(second.read_bytes()[:-1])
        third.unlink()
        assert sequence.load(store) == 128
        assert counted(store, "hit_tokens", tier="pool") == 96
        assert counted(store, "failures", tier="disk") == 3


def test_values_expire_unless_they_are_used(server):
    with open_store(f"{server.url}?ttl=1h", timeout=20) as store:
        sequence = saved(store, 40)
        assert all(3500 < int(server.ask("TTL", key)) <= 3600 for key in server.names())
        server.ask("EXPIRE", server.names()[1], 100)
        sequence.load(store)
        store.flush()
        assert all(int(server.ask("TTL", key)) > 3500 for key in server.names())
    with open_store(f"{server.url}?ttl=50ms", timeout=20) as store:
        saved(store, 40, 1)
        eventually(lambda: len(server.names()) == 4)


def test_clear_takes_only_what_is_ours_and_files_are_private(server, tmp_path):
    previous = os.umask(0)
    with open_store(f"disk:{tmp_path}/new", server.url, timeout=20) as store:
        saved(store, 100)
        os.umask(previous)
        ours = list((tmp_path / "new").rglob("*"))
        assert {stat.S_IMODE(path.stat().st_mode) for path in ours} == {0o600, 0o700}
        chunk = next(tmp_path.glob("new/widelane-store/*/*"))
        foreign = [tmp_path / "new" / "notes", chunk.with_name("notes"), chunk.parents[1] / "notes"]
        for path in foreign:
            path.write_text("mine")
        keys = sorted(["other", "widelane:1:notes", server.names()[0] + ":notes"])
        for key in keys:
            server.ask("SET", key, "mine")
        server.ask("DEL", server.names("*}")[1])
        store.clear()
        assert server.names() == sorted([*keys, CLEAR_LOG])
        left = {path for path in (tmp_path / "new").rglob("*") if path.is_file()}
        assert {path.name for path in left - set(foreign)} == {"cleared", "index", "lock"}
        assert left > set(foreign)


def test_without_a_ca_the_systems_trust_store_decides(tmp_path, monkeypatch):
    with SecureServer(tmp_path) as secure:
        url = secure.url.replace(f"ca={tmp_path}/pool.crt&", "")
        with open_store(url, timeout=20) as store, pytest.raises(wl.Error, match="verify failed"):
            store.stats()
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "pool.crt"))
        with open_store(url, timeout=20) as store:
            assert Sequence(40).save(store).load(store) > 0


def test_without_openssl_only_the_store_fails(tmp_path, run_python):
    (tmp_path / "libssl.so.3").write_text("This hides the system's library.")
    result = run_python(
        """
        import numpy, widelane as wl
        assert wl.decode(wl.encode(numpy.ones(99, "f4"))).sum() == 99
        try:
            wl.Store(["ram:1MiB"])
        except wl.Error as error:
            print(error)
        """,
        LD_LIBRARY_PATH=str(tmp_path),
    )
    assert "the store needs OpenSSL 3, which cannot be loaded" in result.stdout


def test_passwords_appear_nowhere_and_certificates_are_checked(tmp_path, caplog, capfd, server):
    with SecureServer(tmp_path) as secure:
        stranger, _ = make_certificate(tmp_path, "stranger")
        said = ""
        for url, cause in [
            (secure.url.replace("word@", "word2@"), "refused the user or the password"),
            (secure.url.replace(f"ca={tmp_path}/pool.crt", f"ca={stranger}"), "verify failed"),
            (secure.url.replace("127.0.0.1", "localhost"), "verify failed"),
            (f"valkey://127.0.0.1:{secure.port}", "NOAUTH"),
            (f"valkey://:{secure.PASSWORD}@127.0.0.1:{server.port}", "refused the user"),
        ]:
            with open_store(url, timeout=20) as store:
                assert Sequence(40).save(store).load(store) == 0
                with pytest.raises(wl.Error, match=cause) as error:
                    store.stats()
                said += store.metrics() + repr(store) + str(error.value)
        with open_store(secure.url, timeout=20) as store:
            said += str(store.stats())
    for url in [
        "valkey://:s3cr",
        "vakley://:s3cr@pool",
        "s3cr@pool",
        "valkey://pool?password=s3cr",
    ]:
        with pytest.raises(wl.Error, match="tier 1") as error:
            open_store(url)
        said += str(error.value)
    assert "s3cr" not in said + caplog.text + "".join(capfd.readouterr())


URL = "redis://:s3cr et@127.0.0.1:1"


@pytest.mark.parametrize(
    "arguments",
    [
        {"tiers": f"ram:1GiB,{URL}"},
        {"tiers": f"gpu:1GiB {URL}"},
        {"tiers": f"disk:kv,{URL}/"},
        {"tiers": "ram:1GiB,:s3cr@127.0.0.1"},
        {"tiers": "redis://127.0.0.1:1?password=et@s3cr"},
        {"tiers": "mooncake://:[s3cr]@127.0.0.1"},
        {"tiers": f"mooncake://127.0.0.1?segment=1GiB,{URL}"},
        *({name: URL} for name in ("codec", "profile", "write_buffer", "timeout")),
    ],
    ids=str,
)
def test_a_url_in_the_wrong_place_is_refused_without_its_password(arguments, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(wl.Error) as raised:
        wl.Store(**{"tiers": "ram:1MiB"} | arguments)
    assert "s3cr" not in "".join(traceback.format_exception(raised.value))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "reply",
    [b"HTTP/1.1 400 No\r\n", b"*2000000000\r\n", b"$9999999999999\r\n", b"*1\r\n" * 50, b"+", b""],
)
def test_something_that_is_not_a_pool(reply):
    with socket.create_server(("127.0.0.1", 0)) as listener:

        def answer():
            with listener.accept()[0] as connection:
                connection.recv(4096)
                connection.sendall(reply)

        threading.Thread(target=answer, daemon=True).start()
        with open_store(f"valkey://127.0.0.1:{listener.getsockname()[1]}") as store:
            assert Sequence(40).load(store) == 0
            assert counted(store, "failures") == 1


def test_a_forked_child_gets_an_error_and_the_parent_goes_on(run_python, tmp_path):
    script = f"""
        import os, sys, widelane as wl
        store = wl.Store(["disk:{tmp_path}"])
        if os.fork() == 0:
            try:
                store.flush()
            except wl.Error as error:
                print(error)
            sys.exit()
        assert os.wait()[1] == 0 and store.flush()
    """
    assert "fork" in run_python(script).stdout


@pytest.mark.parametrize(
    ("tiers", "options", "cause"),
    [
        (["ram:2"], {}, "tier 1.*8GiB"),
        (["ram:1GiB", "ram:0B"], {}, "tier 2.*above 0"),
        (["disk:10"], {}, "tier 1.*8GiB"),
        (["gpu:99:1GiB"], {}, "cuda:99|CUDA"),
        (["disk:/dev/null/x"], {}, "Not a directory"),
        (["valkey://pool:70000"], {}, "port"),
        (["valkeys://pool?ca=/absent"], {}, "No such file"),
        (["mooncake://master?colour=red"], {}, "options"),
        (["ram:1GiB"], {"codec": "calibrated:1.5"}, "needs a profile"),
        (["ram:1GiB"], {"timeout": 0}, "timeout"),
        ([7], {}, "a string"),
    ],
)
def test_bad_settings_are_refused_when_it_opens(tiers, options, cause):
    with pytest.raises(wl.Error, match=cause):
        wl.Store(tiers, **options)
