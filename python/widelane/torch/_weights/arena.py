"""GPU memory for the weights that stay there."""

import weakref

import torch

from .budget import usable_bytes


class Arena:
    """Keeps them apart from short-lived tensors, and packs them tightly.

    Torch's allocator would put a coded weight into the block that its raw form has just left, and
    the hole beside it could never be given back. It keeps a separate cache for each stream, so the
    weights are allocated on a stream of their own, out of large blocks that are put there first.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._left = 0
        self._storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def allocate(self, size: int, coming: int = 0) -> torch.Tensor:
        """`coming` is how much more is going to be asked for."""
        with torch.cuda.stream(self._stream):
            if coming and size > self._left:
                self._left = max(size, min(size + coming, usable_bytes(self._device) // 2))
                torch.empty(self._left, dtype=torch.uint8, device=self._device)
            data = torch.empty(size, dtype=torch.uint8, device=self._device)
        self._left -= size
        data.record_stream(torch.cuda.current_stream(self._device))
        self._storages.add(data.untyped_storage())
        return data

    def holds(self, tensor: torch.Tensor) -> bool:
        """One such tensor keeps a whole block of the arena from being given back."""
        return tensor.untyped_storage() in self._storages
