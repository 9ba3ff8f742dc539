"""Finds what accelerate has attached to a module, without importing it."""

from typing import Any

import torch


def accelerate_hooks(module: torch.nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))
