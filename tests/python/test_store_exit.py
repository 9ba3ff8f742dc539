"""Ctrl-C ends any wait of a store's, and every other end of a process finishes its writes."""

import contextlib
import fcntl
import signal
import subprocess
import sys
import textwrap

import pytest
from pools import CLIENT, Server
from sequences import Sequence, counted

import widelane as wl


@pytest.fixture
def server(tmp_path):
    with Server(tmp_path) as server:
        yield server


def hold_writes(server):
    server.ask("CLIENT", "PAUSE", 600_000, "WRITE")


@contextlib.contextmanager
def interrupted(caplog):
    """Expects an interrupt. A call that ignored it would time out instead, which is logged."""
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):  # noqa: PT012
            signal.setitimer(signal.ITIMER_REAL, 0.2)
            yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert "no answer" not in caplog.text
    assert "locked" not in caplog.text


CALLS = {
    "save": lambda store, sequence: sequence.save(store),
    "load": lambda store, sequence: sequence.load(store),
    "stats": lambda store, _: store.stats(),
    "verify": lambda store, _: store.verify(),
    "clear": lambda store, _: store.clear(),
}


@pytest.mark.parametrize("call", CALLS)
def test_ctrl_c_ends_a_wait_for_a_silent_server(server, call, caplog):
    with wl.Store([server.url], timeout=30) as store:
        sequence = Sequence(100).save(store)
        store.flush()
        server.pause()
        with interrupted(caplog):
            CALLS[call](store, sequence)
        server.resume()
        assert sequence.load(store) == 100
        assert counted(store, "failures") == 0


def test_ctrl_c_ends_a_load_whose_chunks_do_not_come(server, caplog):
    with wl.Store([server.url], timeout=30) as store:
        sequence = Sequence(100).save(store)
        store.flush()
        hit = store._store.find(sequence.prefix, 100)
        server.pause()
        with interrupted(caplog):
            sequence.load(store, hit)
        server.resume()
        assert counted(store, "failures") == 0


def test_an_interrupted_save_or_flush_loses_nothing_that_was_queued(server, caplog):
    with wl.Store([server.url], chunk_tokens=32, write_buffer=1, timeout=30) as store:
        sequence = Sequence(100)
        hold_writes(server)
        with interrupted(caplog):
            sequence.save(store)
        with interrupted(caplog):
            store.flush()
        server.ask("CLIENT", "UNPAUSE")
        assert store.flush()
        assert sequence.load(store) == 32


def test_ctrl_c_ends_a_wait_for_a_folders_lock(tmp_path, caplog):
    store = wl.Store([f"disk:{tmp_path}"], timeout=30)
    with (tmp_path / "widelane-store" / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with interrupted(caplog):
            store.clear()
        Sequence(100).save(store)
        with interrupted(caplog):
            store.close()
    assert "interrupted with 1 chunks to go" in caplog.text
    with pytest.raises(wl.Error, match="closed"):
        store.flush()


PRELUDE = f"""
import array, os, signal, subprocess, sys, threading
import widelane as wl

PORT = sys.argv[1]
stores = []

def slot(number):
    tokens = memoryview(array.array("q", [number]))
    return wl._native.Prefix("model", "", "", "", "", tokens, [], [], False, 1)

def open_store():
    stores.append(wl.Store([f"redis://127.0.0.1:{{PORT}}"], timeout=600))
    return stores[-1]

def write(number, pause=200):
    pausing = [{CLIENT!r}, "-p", PORT, "CLIENT", "PAUSE", str(pause), "WRITE"]
    subprocess.run(pausing, check=True, capture_output=True)
    with (stores[-1] if stores else open_store())._logging() as native:
        native.write_note(slot(number), b"kept")
"""


def run(script, server, folder):
    path = folder / "program.py"
    path.write_text(PRELUDE + textwrap.dedent(script))
    command = [sys.executable, path, str(server.port)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)


ENDINGS = {
    "uncaught": "write(0, 600_000); raise KeyboardInterrupt",
    "with": "with open_store(): write(0, 600_000); raise KeyboardInterrupt",
    "while two stores close": """
        write(0, 600_000); open_store(); write(1, 600_000)
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
    """,
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_one_ctrl_c_ends_the_program(server, tmp_path, ending):
    said = run(ENDINGS[ending], server, tmp_path).stderr
    assert "KeyboardInterrupt" in said
    assert "chunks to go" in said


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_workers_writes_outlive_it(server, tmp_path, method):
    script = f"""
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        def write_after_the_main_thread(number):
            def work():
                threading.main_thread().join()
                write(number)
            threading.Thread(target=work).start()

        if __name__ != "__main__":
            open_store()  # Before the worker has started, as a module's global would be.
        else:
            context = multiprocessing.get_context({method!r})
            for number, work in enumerate([write, write_after_the_main_thread]):
                process = context.Process(target=work, args=(number,))
                process.start()
                process.join()
            with context.Pool(1) as pool:
                pool.map(write, [2])
            with ProcessPoolExecutor(1, context) as executor:
                executor.submit(write, 3).result()
            store = open_store()
            print([store._store.read_note(slot(number)) for number in range(4)])
    """
    result = run(script, server, tmp_path)
    assert result.stdout == f"{[b'kept'] * 4}\n", result.stderr
