"""Makes sure that a store's queued writes finish before its process ends."""

import atexit
import math
import multiprocessing.util
import os
import sys
import threading

from . import _native

#: How long the queued writes may take after Ctrl-C.
GRACE_SECONDS = 2.0

#: The open stores, each with the id of its process, because a forked child inherits this dict.
_stores: dict[_native.Store, int] = {}
#: The ids of processes that have begun their final wait for writes.
_ending: set[int] = set()


def watch(store: _native.Store) -> None:
    _stores[store] = os.getpid()
    # atexit runs handlers in reverse order. Registering again makes this one run before the
    # finalizer that closes the store.
    atexit.unregister(_finish_all)
    atexit.register(_finish_all)


def unwatch(store: _native.Store) -> None:
    _stores.pop(store, None)


def finish_if_no_later_chance(store: _native.Store) -> None:
    """Waits for the queued writes if the process may be killed as soon as the caller returns.

    A multiprocessing Pool or a DataLoader kills its daemon workers once their main threads have
    returned a result. A daemon that queues its saves, as vLLM's does, has to close its store.
    """
    is_task = (
        multiprocessing.current_process().daemon
        and threading.current_thread() is threading.main_thread()
    )
    if (is_task or os.getpid() in _ending) and store.has_queued_chunks():
        store.finish_writes(math.inf)


def _finish_all() -> None:
    _ending.add(os.getpid())
    own = [store for store, process in _stores.copy().items() if process == os.getpid()]
    try:
        for store in own:
            store.finish_writes(GRACE_SECONDS if _ends_by_ctrl_c() else math.inf)
    except BaseException:
        # One Ctrl-C abandons the writes of every store.
        for store in own:
            store.finish_writes(0)
        raise


def _ends_by_ctrl_c() -> bool:
    # In an interactive session, sys.last_value may be an error from long ago.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return isinstance(sys.exc_info()[1] or uncaught, KeyboardInterrupt)


def _register_finalizer(_: object = None) -> None:
    """Registers the exit handler with multiprocessing, again after each fork.

    A forked worker runs no atexit handlers, and drops the finalizers registered before it started.
    """
    multiprocessing.util.Finalize(None, _finish_all, exitpriority=0)


_register_finalizer()
multiprocessing.util.register_after_fork(_finish_all, _register_finalizer)
