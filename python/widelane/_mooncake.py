"""Mooncake Store as a pool's engine. The store's own threads call these methods."""

import importlib
import socket
import threading
import urllib.parse
import urllib.request
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures import TimeoutError as Overdue
from typing import Any

from ._arguments import parse_integer, parse_size
from ._native import Error

_DEFAULTS = {
    "segment": "1GiB",
    "protocol": "tcp",
    "devices": "",
    "local": "",
    "metadata": "P2PHANDSHAKE",
    "admin": "9003",
}
# The size of the client's transfer buffer, which holds the parts that several readers and the
# writer have in flight.
_BUFFER_BYTES = 256 << 20
_ABSENT, _NO_SEGMENT = -704, -200
_NO_PASSWORD = "mooncake:// takes the master's HOST:PORT, and no password"


class Mooncake:
    """A Mooncake client that connects on first use.

    Mooncake's calls cannot be interrupted, so each runs on its own thread, which the caller
    abandons after the timeout.
    """

    def __init__(self, url: str, timeout: float) -> None:
        # Check for a password before parsing, because urllib's errors would quote the URL.
        if "@" in url.partition("?")[0]:
            raise Error(_NO_PASSWORD)
        parts = urllib.parse.urlsplit(url)
        given = dict(urllib.parse.parse_qsl(parts.query, keep_blank_values=True))
        if given.keys() - _DEFAULTS.keys():
            raise Error(f"mooncake:// takes only the options {', '.join(_DEFAULTS)}")
        self._options = _DEFAULTS | given
        try:
            self._master = (parts.hostname or "", parts.port or 50051)
            self._admin = parse_integer("admin", int(self._options["admin"]), 1, 65535)
        except ValueError:
            raise Error("a port of mooncake:// is not a number up to 65535") from None
        if not parts.hostname:
            raise Error(_NO_PASSWORD)
        segment = self._options["segment"]
        self._segment = 0 if segment == "0" else parse_size("segment", segment)
        try:
            self._module = importlib.import_module("mooncake.store")
        except ImportError as cause:
            raise Error(
                f"mooncake:// needs the package mooncake-transfer-engine: {cause}"
            ) from cause
        self._host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
        self.place = f"{self._host}:{self._master[1]}"
        self._timeout = timeout
        self._client: Any = None
        self._connecting = threading.Lock()
        self._overdue: Future[Any] | None = None

    def get(self, keys: list[str]) -> list[bytes]:
        """Returns each key's value, or empty bytes if the key is absent."""

        def get(client: Any) -> list[bytes]:
            present = [key for key, has in zip(keys, _exist(client, keys), strict=True) if has]
            values = dict(zip(present, client.get_batch(present) if present else (), strict=False))
            return [values.get(key) or b"" for key in keys]

        values: list[bytes] = self._call(get)
        return values

    def set(self, key: str, value: bytes) -> None:
        self._call(lambda client: _check(client.upsert(key, value)))

    def set_new(self, key: str, value: bytes) -> bool:
        """Sets the key unless it exists, and returns whether it now holds this value.

        Mooncake's `put` keeps the first value without saying so, so the key is read back.
        """
        self._call(lambda client: _check(client.put(key, value)))
        return self.get([key]) == [value]

    def append(self, key: str, value: bytes, kept: int) -> None:
        """Appends by reading and rewriting the value, because Mooncake has no atomic append.

        A pool to which no process lends memory cannot store anything, which is not an error here.
        """
        longer = (self.get([key])[0] + value)[-2 * kept :]
        status = self._call(lambda client: client.upsert(key, longer))
        _check(0 if status == _NO_SEGMENT else status)

    def touch(self, keys: list[str]) -> None:
        """Renews the keys' leases, which Mooncake does whenever it is asked whether they exist."""
        self._call(lambda client: _exist(client, keys))

    def erase(self, keys: list[str]) -> None:
        for status in self._call(lambda client: client.batch_remove(keys, True)) if keys else ():
            _check(0 if status == _ABSENT else status)

    def keys_from(self, start: str) -> list[str]:
        """Lists the keys that begin with `start`. Only the master's admin port can list keys."""
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with opener.open(
            f"http://{self._host}:{self._admin}/get_all_keys", None, self._timeout
        ) as page:
            keys = page.read().decode(errors="replace").splitlines()
        return [key for key in keys if key.startswith(start)]

    def _call(self, work: Callable[[Any], Any]) -> Any:
        if self._overdue is not None and not self._overdue.done():
            raise Error("an earlier call has not returned")
        result: Future[Any] = Future()

        def run() -> None:
            try:
                result.set_result(work(self._connected()))
            except Exception as cause:
                result.set_exception(cause)

        patience = self._timeout * (1 if self._client else 5)
        threading.Thread(target=run, daemon=True).start()
        try:
            return result.result(patience)
        except Overdue:
            self._overdue = result
            raise Error(f"no answer for {patience:g} s") from None

    def _connected(self) -> Any:
        with self._connecting:
            if self._client is None:
                # Try the master's port first: if it is down, setup() keeps retrying for minutes.
                with socket.create_connection(self._master, self._timeout) as trial:
                    local = self._options["local"] or trial.getsockname()[0]
                client, options = self._module.MooncakeDistributedStore(), self._options
                sizes, transport = (
                    (self._segment, _BUFFER_BYTES),
                    (options["protocol"], options["devices"]),
                )
                _check(client.setup(local, options["metadata"], *sizes, *transport, self.place))
                self._client = client
            return self._client


def _check(status: int) -> None:
    if status < 0:
        raise Error(f"Mooncake returned the error {status}")


def _exist(client: Any, keys: list[str]) -> list[int]:
    found: list[int] = client.batch_is_exist(keys) if keys else []
    _check(min(found, default=0))
    return found
