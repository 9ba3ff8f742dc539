"""The position offset that vision models such as Qwen2-VL keep on the model, not in the cache.

A picture takes fewer positions than tokens. The model stores the difference as `rope_deltas` when
it reads a prompt, and adds it to the positions of later tokens, whichever cache they continue.
"""

import torch

from ._model import Model, input_device, modules_of

#: One number for each row of the batch.
Deltas = list[int]


def has_rope_deltas(model: Model) -> bool:
    return bool(_holders(model))


def read_rope_deltas(model: Model) -> Deltas | None:
    found = (holder.rope_deltas for holder in _holders(model))
    return next((t.flatten().long().tolist() for t in found if isinstance(t, torch.Tensor)), None)


def write_rope_deltas(model: Model, deltas: Deltas | None) -> None:
    """Sets the deltas. A new model has None, which gives the same positions as zeros."""
    for holder in _holders(model):
        holder.rope_deltas = (
            torch.tensor(deltas, device=input_device(model))[:, None]
            if deltas and any(deltas)
            else None
        )


def _holders(model: Model) -> list[Model]:
    return [module for module in modules_of(model) if "rope_deltas" in vars(module)]
