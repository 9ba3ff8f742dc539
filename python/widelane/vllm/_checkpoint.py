"""A hash of a checkpoint's contents, for processes that have its files and not its weights."""

import contextlib
import hashlib
import json
import os
import re
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .._native import Error

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_BLOCK_BYTES = 8 << 20


def folder_of(name: str, revision: str | None = None) -> Path:
    """A path, or what has been downloaded of a hub's repository."""
    if (path := Path(name).expanduser()).exists():
        return path
    from huggingface_hub import try_to_load_from_cache

    with contextlib.suppress(ValueError):
        for known in ("config.json", "adapter_config.json", "params.json"):
            if isinstance(file := try_to_load_from_cache(name, known, revision=revision), str):
                return Path(file).parent
    raise Error(f"the weights of {name!r} are not in a local folder, so they cannot be identified")


def digest_of(path: Path, *also: str) -> str:
    """Of its files of weights, and of those that `also` names."""
    files = sorted(path.iterdir()) if path.is_dir() else [path]
    weights = [file for file in files if file.suffix in _WEIGHTS and file.is_file()]
    if not weights:
        raise Error(f"{path} has no files of weights, so they cannot be identified")
    safe = [file for file in weights if file.suffix == ".safetensors"]
    chosen = (safe or weights) + [file for file in files if file.name in also]
    with ThreadPoolExecutor(8) as pool:
        return hashlib.sha256("".join(pool.map(_digest_of_file, chosen)).encode()).hexdigest()


def remembered(question: object, answer: Callable[[], str]) -> str:
    """A digest, which is kept in the user's cache if that can be written."""
    cache = (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "widelane" / "digests"
    )
    file = cache / hashlib.sha256(json.dumps(question).encode()).hexdigest()
    with contextlib.suppress(OSError, UnicodeError):
        if _is_digest(known := file.read_text()):
            return known
    digest = answer()
    with contextlib.suppress(OSError):
        cache.mkdir(0o700, parents=True, exist_ok=True)
        file.write_text(digest)
    return digest


def _is_digest(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{64}", text) is not None


def _digest_of_file(link: Path) -> str:
    file = link.resolve()
    # The hub's cache names a large file by its SHA-256.
    if file.parent.name == "blobs" and _is_digest(file.name):
        return file.name

    def read() -> str:
        digest = hashlib.sha256()
        with file.open("rb") as stream:
            while block := stream.read(_BLOCK_BYTES):
                digest.update(block)
        return digest.hexdigest()

    found = file.stat()
    return remembered([str(file), found.st_ino, found.st_size, found.st_ctime_ns], read)
