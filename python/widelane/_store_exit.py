"""Sees to it that a store's queued writes are done before its process ends."""

import atexit
import math
import multiprocessing.util
import os
import sys
import threading

from . import _native

#: After Ctrl-C, the writes get so long to finish.
GRACE_SECONDS = 2.0

#: The open stores, each with its process, since a fork copies this.
_stores: dict[_native.Store, int] = {}
#: The processes whose last wait for their writes has begun.
_ending: set[int] = set()


def watch(store: _native.Store) -> None:
    _stores[store] = os.getpid()
    # Handlers run in reverse order, and this one must come before the one that closes the store.
    atexit.unregister(_finish_all)
    atexit.register(_finish_all)


def unwatch(store: _native.Store) -> None:
    _stores.pop(store, None)


def finish_if_no_later_chance(store: _native.Store) -> None:
    """Waits for the writes if the process may end without warning once the caller goes on.

    A Pool or a DataLoader kills its workers, which are daemons, when their main threads have
    answered. A daemon that saves from other threads, as vLLM's do, has to close its store.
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
        # One Ctrl-C is enough for all of them.
        for store in own:
            store.finish_writes(0)
        raise


def _ends_by_ctrl_c() -> bool:
    # At a prompt, the last error may be long past.
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    return isinstance(sys.exc_info()[1] or uncaught, KeyboardInterrupt)


def _register_finalizer(_: object = None) -> None:
    """A forked worker runs no atexit handlers, and drops the finalizers from before its start."""
    multiprocessing.util.Finalize(None, _finish_all, exitpriority=0)


_register_finalizer()
multiprocessing.util.register_after_fork(_finish_all, _register_finalizer)
