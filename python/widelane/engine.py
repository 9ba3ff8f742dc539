"""What a serving engine's adapter needs beside `widelane.Store`. docs/engines.md is the guide."""

import os
from collections.abc import Collection

from ._arguments import parse_size
from ._config_identity import settings_of
from ._errors import raises_error
from ._memory import stage_outside_torch
from ._native import Error
from ._paged_prefix import Hit, PagedCache, PagedLayer, PagedPrefix, PrefillSpeed, Prefix, Queued
from ._profile import Profile
from ._store import hiding_passwords

__all__ = [
    "Hit",
    "PagedCache",
    "PagedLayer",
    "PagedPrefix",
    "PrefillSpeed",
    "Prefix",
    "Queued",
    "check_profile",
    "fingerprints_of",
    "hiding_passwords",
    "parse_size",
    "settings_of",
    "stage_outside_torch",
]


@raises_error
def fingerprints_of(folder: "str | os.PathLike[str]") -> list[str]:
    """What a profile knows a checkpoint by. It needs transformers, and maps the weights' files."""
    from transformers import AutoModelForCausalLM

    from .transformers._identity import fingerprints

    return fingerprints(AutoModelForCausalLM.from_pretrained(folder, dtype="auto"))


@raises_error
def check_profile(
    profile: Profile, fingerprints: Collection[str], name: str, tp: int = 1, pp: int = 1
) -> None:
    """Raises unless the profile was made for the model `name`, and for this parallel layout."""
    notes = profile._notes
    if (notes["tp"], notes["pp"]) != (tp, pp):
        raise Error(
            f"the profile is for tp={notes['tp']} and pp={notes['pp']}: make one with "
            f"`widelane calibrate --tp {tp} --pp {pp}`"
        )
    profile._check_model(fingerprints, name)
