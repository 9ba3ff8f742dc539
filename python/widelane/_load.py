"""Reading tensors by name from a pack, or from anything that `widelane pack` takes."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from . import _frameworks, _native
from ._arguments import CPU, Device, parse_device
from ._errors import raises_error, wrong_type
from ._native import Error, View

#: The names that transformers and diffusers give a checkpoint, in order of preference.
USUAL_STEMS = ("model", "diffusion_pytorch_model")
_SHARD_NUMBER = re.compile(r"-\d+-of-\d+")
_MOST_NAMED = 8


class StoredTensor(NamedTuple):
    position: int
    name: str
    member: str
    dtype: int
    shape: tuple[int, ...]
    foreign_type: str


class TensorFile:
    def __init__(self, path: "str | os.PathLike[str]") -> None:
        if not isinstance(path, (str, os.PathLike)):
            raise wrong_type("path", "a string or a path", path)
        self.path = os.fspath(path)
        self._file = _native.TensorFile(self.path)
        by_folder: dict[str, list[StoredTensor]] = defaultdict(list)
        for position, (name, member, dtype, shape, foreign) in enumerate(self._file.tensors()):
            tensor = StoredTensor(
                position, os.fsdecode(name), os.fsdecode(member), dtype, shape, os.fsdecode(foreign)
            )
            is_safetensors = tensor.member.endswith(".safetensors")
            by_folder[posixpath.dirname(tensor.member) if is_safetensors else ""].append(tensor)
        self._by_folder = dict(by_folder)

    @property
    def folders(self) -> list[str]:
        """The subfolders that hold tensors. The top is the empty string."""
        return list(self._by_folder)

    def tensors_in(self, folder: str) -> dict[str, StoredTensor]:
        """Where a folder has several versions of its weights, the usual one is taken."""
        tensors = self._by_folder.get(folder, [])
        if len({tensor.name for tensor in tensors}) < len(tensors):
            for stem in USUAL_STEMS:
                if usual := [tensor for tensor in tensors if _stem_of(tensor.member) == stem]:
                    tensors = usual
                    break
        found: dict[str, StoredTensor] = {}
        for tensor in tensors:
            if (other := found.setdefault(tensor.name, tensor)) is not tensor:
                raise Error(
                    f"{self.path}: both {other.member} and {tensor.member} have a tensor "
                    f"{tensor.name!r}; pack or name only one of them"
                )
        return found

    def read(
        self, tensors: Sequence[StoredTensor], framework: _frameworks.Framework, device: int
    ) -> list[Any]:
        for tensor in tensors:
            if tensor.foreign_type:
                raise Error(
                    f"{self.path}: the tensor {tensor.name!r} has the type {tensor.foreign_type}, "
                    "which Widelane only carries as bytes; unpack the file to read it"
                )
        arrays, views = [], []
        for tensor in tensors:
            array, address = framework.empty(tensor.dtype, tensor.shape, device)
            arrays.append(array)
            views.append(View(address, tensor.dtype, tensor.shape, (), device, array, True))
        self._file.read([t.position for t in tensors], views, framework.current_stream(device))
        return arrays


def _stem_of(member: str) -> str:
    return _SHARD_NUMBER.sub("", posixpath.basename(member)).removesuffix(".safetensors")


def some_of(names: Iterable[str]) -> str:
    """Lists names for a message, up to a few."""
    every = list(names)
    rest = len(every) - _MOST_NAMED
    return ", ".join(every[:_MOST_NAMED]) + (f" and {rest} more" if rest > 0 else "")


@raises_error
def load(
    path: "str | os.PathLike[str]",
    device: Device = "cpu",
    *,
    names: Iterable[str] | None = None,
    framework: str | None = None,
) -> dict[str, Any]:
    """Reads a pack's tensors into a dict. They cross to a GPU coded, and are decoded there.

    With `names`, only those tensors are read. One in a subfolder of a packed model is named as in
    "vae/decoder.conv_in.weight". `path` may also be anything that `widelane pack` takes.
    `framework` is as for `decode`.
    """
    target = parse_device(device)
    adapter = _frameworks.choose(framework, target != CPU)
    file = TensorFile(path)
    tensors = {
        f"{folder}/{name}" if folder else name: tensor
        for folder in file.folders
        for name, tensor in file.tensors_in(folder).items()
    }
    if names is not None:
        wanted = [names] if isinstance(names, str) else list(names)
        if missing := [repr(name) for name in wanted if name not in tensors]:
            raise Error(f"{file.path} has no tensor {some_of(missing)}")
        tensors = {name: tensors[name] for name in wanted}
    return dict(zip(tensors, file.read(list(tensors.values()), adapter, target), strict=True))
