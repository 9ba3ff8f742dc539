"""Whether the weights in a worker's memory are still those that it loaded."""

import hashlib
import secrets
from collections.abc import Iterator
from typing import Any

import torch
from vllm.logger import init_logger

_log = init_logger("vllm.widelane")
_ROW_WORDS = 4096


class Weights:
    """Checksums a worker's weights.

    A reset of the connector does not prove a change: vLLM also resets it at each sleep and pause.
    """

    def __init__(self, runner: Any) -> None:
        self._runner = runner
        self._salt = secrets.token_hex(16)
        #: Kernel objects are identified by id(), so they are kept alive to stop their ids being
        #: reused.
        self._kernels: dict[int, Any] = {}
        self._loaded: str | None = None
        self._is_noted = False

    def note_as_loaded(self) -> bool:
        """Records the weights as the checkpoint's, and returns whether they can be read.

        Only the first call records them. It follows vLLM's warm-up, in which kernels may repack
        weights.
        """
        if not self._is_noted:
            self._loaded, self._is_noted = self._checksum(), True
        return self._loaded is not None

    def version(self) -> str:
        """Empty for the checkpoint's weights, and otherwise a name that no other engine uses."""
        if (now := self._checksum()) is None:
            return secrets.token_hex(16)
        return "" if now == self._loaded else self._salt + now

    def _checksum(self) -> str | None:
        digest = hashlib.sha256()
        try:
            for model in filter(None, (self._runner.get_model(), self._runner.get_draft_model())):
                for module in model.modules():
                    for piece in self._pieces_of(module):
                        digest.update(piece)
        except (AttributeError, RuntimeError) as error:
            _log.warning_once(
                "Widelane cannot read the weights, and takes each pause for a change: %s",
                str(error),
            )
            return None
        return digest.hexdigest()

    def _pieces_of(self, module: torch.nn.Module) -> Iterator[bytes]:
        for name, tensor in (module._parameters | module._buffers).items():
            if tensor is None or name in module._non_persistent_buffers_set:
                continue
            if tensor.numel():
                yield from _sums_of(tensor)
                continue
            # On a CPU, a kernel object takes over the weight and leaves the tensor empty. New
            # weights make a new kernel object, so its id stands in for them.
            for kernel in filter(callable, vars(module).values()):
                self._kernels[id(kernel)] = kernel
                yield str(id(kernel)).encode()


def _sums_of(tensor: torch.Tensor) -> Iterator[bytes]:
    """A checksum of a tensor's memory: its row and column sums, computed on its own device."""
    if hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            yield from _sums_of(getattr(tensor, name))
        return
    if not tensor.data_ptr():
        raise RuntimeError(f"a {type(tensor).__name__} has no memory of its own")
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    start = int(tensor.storage_offset()) * tensor.itemsize
    data = torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())
    data = data[start - start % 8 : start + (reach + 1) * tensor.itemsize]
    whole = len(data) - len(data) % (8 * _ROW_WORDS)
    pieces = [data[whole:]]
    if whole:
        words = data[:whole].view(torch.int64).view(-1, _ROW_WORDS)
        pieces += [words.sum(0), words.sum(1)]
    for piece in pieces:
        yield piece.cpu().numpy().tobytes()
