"""LoRA adapters, identified by the contents of their files."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from vllm.logger import init_logger

from .. import Error
from . import _released_keys
from ._checkpoint import Files, digest_of, files_of, folder_of, hash_of, stamp_of
from ._options import options_of

_log = init_logger("vllm.widelane")


@dataclass(frozen=True)
class Adapter:
    digest: str
    #: The adapter's digest in the first release's keys, or None if those keys were not safe for it.
    released: str | None


class Adapters:
    """Tracks the adapter behind each LoRA id.

    A vLLM worker caches an adapter by its id, and rereads the files only when it chooses to. Once
    an id has stood for two adapters, a request could get either, so that id no longer uses the
    store.
    """

    def __init__(self, config: Any) -> None:
        self._options = options_of(config.lora_config) if config.lora_config else {}
        self._options.pop("lora_dtype", None)
        if config.lora_config and config.lora_config.lora_dtype != config.model_config.dtype:
            self._options["lora_dtype"] = str(config.lora_config.lora_dtype)
        self._hasher = ThreadPoolExecutor(1)
        self._latest: dict[int, tuple[object, Future[Adapter | None]]] = {}
        #: For each id, the only adapter that it has stood for, or None if there have been several.
        self._only: dict[int, Adapter | None] = {}

    def note(self, lora: Any) -> None:
        """Looks at the files of a new request's adapter, and hashes them if they have changed."""
        if lora is None:
            return
        options = self._options | ({"is_3d": True} if lora.is_3d_lora_weight else {})
        try:
            files = files_of(folder_of(lora.lora_path))
            stamps = [stamp_of(file) for file in files.values()], options
        except (Error, OSError) as error:
            _log.warning_once("Widelane leaves the requests of an adapter alone: %s", str(error))
            files, stamps = {}, ([], options)
        number = lora.lora_int_id
        if number not in self._latest or self._latest[number][0] != stamps:
            self._latest[number] = stamps, self._hasher.submit(self._hash, number, files, options)

    def is_ready(self, lora: Any) -> bool:
        return lora is None or self._latest[lora.lora_int_id][1].done()

    def of(self, lora: Any) -> Adapter | None:
        """The request's adapter, or None if the request must not use the store."""
        if lora is None:
            return Adapter("", "")
        if lora.load_inplace or not self.is_ready(lora):
            return None
        return self._latest[lora.lora_int_id][1].result()

    def close(self) -> None:
        self._hasher.shutdown(cancel_futures=True)

    def _hash(self, number: int, files: Files, options: dict[str, Any]) -> Adapter | None:
        if not files:
            return None
        try:
            released = None if options else _released_keys.adapter_of(files)
            adapter = Adapter(hash_of([digest_of(files), options]), released)
        except OSError as error:
            _log.warning("Widelane leaves the requests of an adapter alone: %s", error)
            return None
        if self._only.setdefault(number, adapter) not in (adapter, None):
            _log.warning("Widelane leaves the adapter id %d alone: its files have changed", number)
            self._only[number] = None
        return self._only[number]
