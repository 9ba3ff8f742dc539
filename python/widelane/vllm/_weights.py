"""Whether the weights in a worker's memory are still those that it loaded."""

import hashlib
import secrets
from collections import defaultdict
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
        sums: dict[torch.device, list[torch.Tensor]] = defaultdict(list)
        digest = hashlib.sha256()
        try:
            for model in filter(None, (self._runner.get_model(), self._runner.get_draft_model())):
                for module in model.modules():
                    for piece in self._pieces_of(module):
                        sums[piece.device].append(piece)
            # Summing the sums leaves little to hash, and the host waits only once for each device.
            for pieces in sums.values():
                summed = torch.cat(list(_sums_of(torch.cat(pieces))))
                digest.update(summed.cpu().numpy().tobytes())
        except (AttributeError, RuntimeError) as error:
            _log.warning_once(
                "Widelane cannot read the weights, and takes each pause for a change: %s",
                str(error),
            )
            return None
        return digest.hexdigest()

    def _pieces_of(self, module: torch.nn.Module) -> Iterator[torch.Tensor]:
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
                yield torch.tensor([id(kernel)])


def _sums_of(tensor: torch.Tensor) -> Iterator[torch.Tensor]:
    """A checksum of a tensor's memory: its row and column sums, as int64 on its own device."""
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
    if whole < len(data):
        yield data[whole:].long()
    if whole:
        words = data[:whole].view(torch.int64).view(-1, _ROW_WORDS)
        yield from (words.sum(0), words.sum(1))
