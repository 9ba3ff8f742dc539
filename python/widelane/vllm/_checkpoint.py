"""A hash of a checkpoint's contents, for processes that have its files and not its weights."""

import contextlib
import fnmatch
import functools
import hashlib
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias

from .. import Error

#: A checkpoint's files, by their paths within it.
Files: TypeAlias = dict[str, Path]

WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
_SIDECARS = (".json", ".yaml", ".yml", ".npy", ".npz", ".ckpt", ".tensors")
#: Hidden folders, a trainer's earlier states, and exports for other runtimes.
_UNREAD_FOLDERS = (
    ".*", "checkpoint-*", "global_step*", "runs", "wandb", "original", "metal", "onnx", "openvino",
    "coreml",
)  # fmt: skip
#: The tokenizer's, the sampler's and the trainer's files do not shape the KV of given ids.
_HARMLESS_FILES = (
    ".*", "tokenizer*.json", "vocab.json", "*_tokens*.json", "tekken.json", "chat_template*",
    "generation_config.json", "*results.json", "trainer_*", "training_args*", "optimizer.*",
    "scheduler.*", "scaler.*", "rng_state*",
)  # fmt: skip
#: vLLM prefers safetensors to these copies of the same weights.
_OTHER_FORMATS = ("pytorch_model*", "adapter_model.bin", "consolidated*.pth", "*.gguf")
_BLOCK_BYTES = 8 << 20
_SETTLING_NANOSECONDS = 2 * 10**9


def folder_of(name: str, revision: str | None = None, hub_cache: str | None = None) -> Path:
    """Resolves a local path, or a hub repository's name to its downloaded snapshot."""
    if (path := Path(name).expanduser()).exists():
        return path
    from huggingface_hub import scan_cache_dir, try_to_load_from_cache

    # vLLM's download folder holds only the weights, so the search for a config below would miss it.
    if hub_cache and Path(hub_cache).is_dir():
        wanted = revision or "main"
        for repository in scan_cache_dir(hub_cache).repos:
            for each in repository.revisions if repository.repo_id == name else ():
                if wanted == each.commit_hash or wanted in each.refs:
                    return each.snapshot_path
    with contextlib.suppress(ValueError):
        for known in ("config.json", "adapter_config.json", "params.json"):
            if isinstance(file := try_to_load_from_cache(name, known, revision=revision), str):
                return Path(file).parent
    raise Error(f"the weights of {name!r} are not in a local folder, so they cannot be identified")


def files_of(path: Path, *, runs_code: bool = False, prefers_safetensors: bool = True) -> Files:
    """The files that vLLM may load from a checkpoint, except config.json, which is hashed apart."""
    if not path.is_dir():
        return {f"weights{path.suffix}": path}
    files = {}
    for folder, names in _walk(path):
        # A subfolder is part of the model if it has weights, and they are not an adapter's.
        has_weights = any(name.endswith(WEIGHTS) for name in names)
        is_part = folder == path or (has_weights and "adapter_config.json" not in names)
        suffixes = (WEIGHTS + _SIDECARS) * is_part + (".py",) * runs_code
        has_safetensors = any(name.endswith(".safetensors") for name in names)
        unread = _HARMLESS_FILES + _OTHER_FORMATS * (has_safetensors and prefers_safetensors)
        for name in names:
            if name.endswith(suffixes) and not _matches(name, unread):
                files[str((folder / name).relative_to(path))] = folder / name
    files.pop("config.json", None)
    files |= {name: path / name for name in indexed_in(files)}
    files = {name: file for name, file in files.items() if os.access(file, os.R_OK)}
    if not any(name.endswith(WEIGHTS) for name in files):
        raise Error(f"{path} has no files of weights, so they cannot be identified")
    return dict(sorted(files.items()))


def indexed_in(files: Files) -> set[str]:
    """The shards that the checkpoint's indexes name, which may lie in any folder."""
    shards: set[str] = set()
    for name, file in files.items():
        if name.endswith(".index.json"):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError, AttributeError):
                named = set(json.loads(file.read_bytes())["weight_map"].values())
                shards |= {str(Path(name).parent / shard) for shard in named}
    return shards


def digest_of(files: Files) -> str:
    return hash_of(dict(zip(files, digests_of(files.values()), strict=True)))


def digests_of(files: Iterable[Path]) -> list[str]:
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(_digest_of_file, files))


def hash_of(facts: object) -> str:
    return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


def stamp_of(file: Path) -> tuple[str, int, int, int]:
    """A file's path, inode, size and ctime, which change when it is written or replaced."""
    found = file.stat()
    return str(file.resolve()), found.st_ino, found.st_size, found.st_ctime_ns


def remembered(question: object, answer: Callable[[], str]) -> str:
    """Returns `answer()`, digests separated by spaces, cached on disk under `question`.

    The cache is in the user's cache folder, and is skipped if that cannot be written.
    """
    cache = (
        Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "widelane" / "digests"
    )
    file = cache / hash_of(question)
    with contextlib.suppress(OSError, UnicodeError):
        if re.fullmatch("[0-9a-f]{64}( [0-9a-f]{64})*", known := file.read_text()):
            return known
    digests = answer()
    with contextlib.suppress(OSError):
        cache.mkdir(0o700, parents=True, exist_ok=True)
        file.write_text(digests)
    return digests


def _walk(path: Path) -> Iterator[tuple[Path, list[str]]]:
    """Follows links, but visits no folder twice."""
    seen = set()
    for name, folders, files in os.walk(path, followlinks=True):
        if (real := Path(name).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(each for each in folders if not _matches(each, _UNREAD_FOLDERS))
        yield Path(name), files


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def _digest_of_file(file: Path) -> str:
    stamp = stamp_of(file)
    # File timestamps are coarse, so a recent file could change again under the same stamp. Do not
    # cache its digest.
    if time.time_ns() - stamp[-1] < _SETTLING_NANOSECONDS:
        return _read_digest(file)
    return _settled_digest(file, stamp)


@functools.lru_cache(4096)
def _settled_digest(file: Path, stamp: object) -> str:
    return remembered(stamp, lambda: _read_digest(file))


def _read_digest(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()
