"""Gives a model's tensors one at a time from a hub's repository, a folder or a pack."""

import json
import os
import re
import sys
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from ... import _frameworks, _torch
from ..._arguments import CPU
from ..._errors import wrong_type
from ..._load import USUAL_STEMS, StoredTensor, TensorFile, some_of
from ..._native import Error
from .inventory import Entry
from .recipes import Recipe, buffers_computed_anew, ignored_keys, recipes_for

_HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*(?:/\w[\w.-]*)?)(?:/(?P<folder>[\w./-]+))?")


class Checkpoint:
    """One component's weights. It is checked against the model before any is read."""

    def __init__(
        self,
        source: "str | os.PathLike[str]",
        component: str,
        root: torch.nn.Module,
        entries: list[Entry],
        device: torch.device,
    ) -> None:
        if not isinstance(source, (str, os.PathLike)):
            raise wrong_type("checkpoint", "a hub name, or the path of a folder or pack", source)
        self._file = TensorFile(_locate(source, component, root))
        self._device = CPU if device.index is None else device.index
        self._stored = self._file.tensors_in(_choose_folder(self._file, component, entries))
        blanks = {name: _blank(tensor) for name, tensor in self._stored.items()}
        self._recipes: dict[str, Recipe] = {}
        made: dict[str, torch.Tensor] = {}
        for recipe in recipes_for(root, list(self._stored)):
            results = recipe.make([blanks[name] for name in recipe.sources])
            self._recipes |= dict.fromkeys(results, recipe)
            made |= results
        _refuse_mismatch(os.fspath(source), root, entries, made)
        self._ready = buffers_computed_anew(root, [e for e in entries if not e.is_saved])

    def value_of(self, entry: Entry) -> torch.Tensor:
        """Call it once for each tensor. A buffer that checkpoints leave out keeps its values."""
        if not entry.is_saved:
            return self._ready.pop(entry.keys[0], entry.tensor)
        first, *others = (key for key in entry.keys if key in self._recipes)
        value = self._take(first)
        for other in others:
            if not torch.equal(_bits(value), _bits(self._take(other))):
                raise Error(f"the model ties {first} to {other}, but the checkpoint's differ")
        if value.dtype == entry.tensor.dtype and value.stride() == entry.tensor.stride():
            return value
        return torch.empty_like(entry.tensor, device=value.device).copy_(value)

    def _take(self, key: str) -> torch.Tensor:
        if key not in self._ready:
            recipe = self._recipes[key]
            stored = [self._stored[name] for name in recipe.sources]
            self._ready |= recipe.make(
                self._file.read(stored, _frameworks.named("torch"), self._device)
            )
        value = self._ready.pop(key)
        # A part of a fused tensor would keep all of that alive.
        return value if value.untyped_storage().nbytes() == value.nbytes else value.clone()


def _bits(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.reshape(-1).view(torch.uint8)


def _blank(tensor: StoredTensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=_torch.dtype_of(tensor.dtype), device="meta")


def _locate(source: "str | os.PathLike[str]", component: str, root: torch.nn.Module) -> Path:
    path = Path(source).expanduser()
    if path.exists():
        return path
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if name is None or path.suffix in (".wl", ".safetensors", ".json"):
        raise Error(f"the checkpoint {path} does not exist")
    try:
        return _download(name["repository"], name["folder"] or component, type(root).__name__)
    except Error:
        raise
    except Exception as cause:
        raise Error(
            f"the checkpoint {source} is not a path here, and could not be downloaded: {cause}"
        ) from cause


def _download(repository: str, folder: str, class_name: str) -> Path:
    """Fetches one model's safetensors, and nothing else of a repository that has several."""
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    def fetch(name: str, within: str) -> Path:
        return Path(hf_hub_download(repository, name, subfolder=within or None))

    failures: list[Exception] = []

    def first_of(names: list[str], within: str) -> Path | None:
        for name in names:
            try:
                return fetch(name, within)
            except EntryNotFoundError as cause:
                failures.append(cause)
        return None

    diffusers = sys.modules.get("diffusers")
    if not folder and diffusers and (listing := first_of(["model_index.json"], "")):
        parts = json.loads(listing.read_bytes()).items()
        own = [name for name, part in parts if isinstance(part, list) and part[-1] == class_name]
        if len(own) != 1:
            raise Error(
                f"the pipeline {repository} has {len(own)} parts of the class {class_name}; name "
                f"the subfolder, as in {repository}/{own[0] if own else 'transformer'}"
            )
        folder = own[0]
    names = [f"{stem}.safetensors{end}" for stem in USUAL_STEMS for end in ("", ".index.json")]
    found = first_of(names, folder)
    if found is None:
        raise Error(f"found no safetensors checkpoint in {repository}/{folder}: {failures[-1]}")
    if found.suffix == ".json":
        for shard in sorted(set(json.loads(found.read_bytes())["weight_map"].values())):
            fetch(shard, folder)
    return found


def _choose_folder(file: TensorFile, component: str, entries: list[Entry]) -> str:
    """A component's own subfolder, or else the one whose names fit the model best."""
    if component and component in file.folders:
        return component
    if len(file.folders) <= 1:
        return "".join(file.folders)
    keys = {key for entry in entries for key in entry.keys}
    fits = {folder: len(keys & file.tensors_in(folder).keys()) for folder in file.folders}
    best = [folder for folder, fit in fits.items() if fit == max(fits.values())]
    # A training run keeps earlier checkpoints in subfolders of the final one.
    if "" in best or len(best) == 1:
        return "" if "" in best else best[0]
    raise Error(
        f"{file.path} has several checkpoints that fit the model equally: {some_of(best)}; name "
        "one of those folders, or pass the whole pipeline"
    )


def _refuse_mismatch(
    source: str, root: torch.nn.Module, entries: list[Entry], made: dict[str, torch.Tensor]
) -> None:
    missing, unfit = [], []
    for entry in entries:
        keys = [key for key in entry.keys if key in made]
        if entry.is_saved and not keys:
            missing.append(entry.keys[0])
        for key in keys if entry.is_saved else ():
            found, wanted = made[key], entry.tensor
            is_castable = found.dtype == wanted.dtype or (
                found.is_floating_point() and wanted.is_floating_point()
            )
            if found.shape != wanted.shape or not is_castable:
                unfit.append(f"{key} ({_describe(found)}, not {_describe(wanted)})")

    known = {key for entry in entries for key in entry.keys}
    is_ignored = ignored_keys(root)
    extra = [key for key in made if key not in known and not is_ignored(key)]
    # A further layer, bias or scale changes the result. Another task's head does not.
    without_numbers: Callable[[str], str] = lambda path: re.sub(r"\b\d+\b", "", path)  # noqa: E731
    modules = {without_numbers(path) for path, _ in root.named_modules(remove_duplicate=False)}
    unplaced = [key for key in extra if without_numbers(key.rpartition(".")[0]) in modules]
    faults = {
        "it lacks": missing,
        "it has the wrong": unfit,
        "the model has no place for": unplaced,
    }
    if any(faults.values()):
        listed = "; ".join(f"{fault} {some_of(keys)}" for fault, keys in faults.items() if keys)
        raise Error(f"the checkpoint {source} does not match the model: {listed}")
    if extra:
        warnings.warn(f"the model does not use {some_of(extra)} of {source}", stacklevel=2)


def _describe(tensor: torch.Tensor) -> str:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}"
