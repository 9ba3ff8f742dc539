"""From a checkpoint's tensors to a model's. They are the same, except in transformers.

That library renames tensors as it loads them, fuses experts, and computes some buffers afresh. Its
own rules for all three are used here, so no architecture needs to be known.
"""

import copy
import functools
import re
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from ..._load import some_of
from ..._native import Error
from .inventory import Entry

# Old checkpoints hold these, which models now compute.
_OBSOLETE = (r"rotary_emb\.inv_freq$", r"(^|\.)position_ids$")


class Recipe(NamedTuple):
    sources: list[str]
    #: Takes the sources' tensors in their order, and returns the model's by name.
    make: Callable[[list[torch.Tensor]], dict[str, torch.Tensor]]


def _is_from_transformers(module: torch.nn.Module) -> bool:
    library = sys.modules.get("transformers.modeling_utils")
    return library is not None and isinstance(module, library.PreTrainedModel)


def _renamed(source: str, target: str) -> Recipe:
    return Recipe([source], lambda tensors: {target: tensors[0]})


def restore_ties(root: Any) -> None:
    """accelerate's init_empty_weights() makes every parameter anew, and so unties them."""
    if _is_from_transformers(root) and all(tensor.is_meta for tensor in root.parameters()):
        root.tie_weights()


def recipes_for(root: Any, names: list[str]) -> list[Recipe]:
    if not _is_from_transformers(root):
        return [_renamed(name, name) for name in names]
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    rules = get_model_conversion_mapping(root)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    wanted, prefix = root.state_dict(), root.base_model_prefix
    recipes = []
    groups: dict[str, list[tuple[str, str]]] = {}
    for name in sorted(names, key=loading.dot_natural_key):
        target, pattern = loading.rename_source_key(name, renamings, converters, prefix, wanted)
        if target not in wanted and name in wanted:
            target, pattern = name, None
        if target not in wanted and prefix in root._modules and not target.startswith(f"{prefix}."):
            # A base model's checkpoint: what is left over is judged by its full name.
            is_of_base = target.partition(".")[0] in root._modules[prefix]._modules
            target = f"{prefix}.{target}" if is_of_base else target
        if pattern is None or target not in wanted:
            recipes.append(_renamed(name, target))
        else:
            groups.setdefault(target, []).append((name, pattern))
    for target, members in groups.items():
        converter = next(
            rule for rule in reversed(converters) if members[0][1] in rule.source_patterns
        )
        make = functools.partial(_convert, root, converter, target, members)
        recipes.append(Recipe([name for name, _ in members], make))
    return recipes


def _convert(
    root: Any, rule: Any, target: str, members: list[tuple[str, str]], tensors: list[Any]
) -> dict[str, torch.Tensor]:
    converter = copy.deepcopy(rule)
    for name, pattern in members:
        # The converter then holds the only reference, and can free each tensor as it goes.
        converter.add_tensor(target, name, pattern, [tensors.pop(0)].pop)
    try:
        made = converter.convert(target, model=root, config=root.config)
    except Exception as cause:
        sources = some_of(name for name, _ in members)
        raise Error(f"cannot make {target} from the checkpoint's {sources}: {cause}") from cause
    return {name: value[0] if isinstance(value, list) else value for name, value in made.items()}


def ignored_keys(root: torch.nn.Module) -> Callable[[str], bool]:
    """Tells the tensors that a checkpoint may have though the model does not."""
    patterns = [*_OBSOLETE, *(getattr(root, "_keys_to_ignore_on_load_unexpected", None) or ())]
    return lambda key: any(re.search(pattern, key) for pattern in patterns)


def buffers_computed_anew(root: Any, unsaved: list[Entry]) -> dict[str, torch.Tensor]:
    """Values for the buffers that no checkpoint holds, where those are on the meta device."""
    empty = [entry for entry in unsaved if entry.tensor.is_meta]
    # A buffer that ends up the same from two different starts has been written whole.
    first, second = (_initialised(root, empty, start) for start in (0, 1))
    values = {key: value for key, value in first.items() if torch.equal(value, second[key])}
    unknown = [key for key in first if key not in values]
    for path, module in root.named_modules():
        held = vars(module).items()
        unknown += [f"{path}.{n}" for n, t in held if isinstance(t, torch.Tensor) and t.is_meta]
    if unknown:
        raise Error(
            f"{some_of(unknown)} are on the meta device, and no checkpoint holds them; build the "
            "model under accelerate.init_empty_weights(), which leaves such tensors real"
        )
    return values


def _initialised(root: Any, buffers: list[Entry], start: int) -> dict[str, torch.Tensor]:
    """These buffers in a copy of the model that has no other values, once that is initialised."""
    filled = {id(e.tensor): torch.full_like(e.tensor, start, device="cpu") for e in buffers}
    if not buffers or not _is_from_transformers(root):
        return {entry.keys[0]: filled[id(entry.tensor)] for entry in buffers}
    real = (tensor for tensor in (*root.parameters(), *root.buffers()) if not tensor.is_meta)
    twin = copy.deepcopy(root, {id(tensor): tensor.detach().to("meta") for tensor in real} | filled)
    for part in (*twin.modules(), *twin.buffers()):
        vars(part).pop("_is_hf_initialized", None)
    with torch.random.fork_rng(devices=[]):
        twin.initialize_weights()
    return {entry.keys[0]: twin.get_buffer(entry.keys[0]) for entry in buffers}
