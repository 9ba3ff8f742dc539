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
# Room for the parts that several readers and the writer have under way.
_BUFFER_BYTES = 256 << 20
_ABSENT, _NO_SEGMENT = -704, -200
_NO_PASSWORD = "mooncake:// takes the master's HOST:PORT, and no password"


class Mooncake:
    """Connects on first use. Its client cannot be interrupted, so each call has a thread."""

    def __init__(self, url: str, timeout: float) -> None:
        # The parser's own errors quote the URL.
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
        """Empty for a key that is absent."""

        def get(client: Any) -> list[bytes]:
            present = [key for key, has in zip(keys, _exist(client, keys), strict=True) if has]
            values = dict(zip(present, client.get_batch(present) if present else (), strict=False))
            return [values.get(key) or b"" for key in keys]

        values: list[bytes] = self._call(get)
        return values

    def set(self, key: str, value: bytes) -> None:
        self._call(lambda client: _check(client.upsert(key, value)))

    def set_new(self, key: str, value: bytes) -> bool:
        """A second put keeps the first value."""
        self._call(lambda client: _check(client.put(key, value)))
        return self.get([key]) == [value]

    def append(self, key: str, value: bytes, kept: int) -> None:
        """Mooncake cannot do it in one step. A pool to which nobody lends memory takes nothing."""
        longer = (self.get([key])[0] + value)[-2 * kept :]
        status = self._call(lambda client: client.upsert(key, longer))
        _check(0 if status == _NO_SEGMENT else status)

    def touch(self, keys: list[str]) -> None:
        """Asking renews their leases."""
        self._call(lambda client: _exist(client, keys))

    def erase(self, keys: list[str]) -> None:
        for status in self._call(lambda client: client.batch_remove(keys, True)) if keys else ():
            _check(0 if status == _ABSENT else status)

    def keys_from(self, start: str) -> list[str]:
        """Only the master's admin port lists keys."""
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
                # Without a master, setup would keep trying for minutes.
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
