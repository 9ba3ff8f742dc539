"""What the `calibrated` codec knows about one model."""

import functools
import json
import os
import secrets
from collections.abc import Collection
from pathlib import Path
from typing import Any, TypeAlias

from . import _native
from ._arguments import Device, parse_buffer, parse_device
from ._errors import raises_error, wrong_type
from ._native import Error, FormatError

ProfileLike: TypeAlias = "Profile | str | os.PathLike[str]"


class Profile:
    """A profile from a path, or from the bytes of one. It serves every rate.

    `widelane.transformers.calibrate` makes profiles.
    """

    __slots__ = ("_loaded", "_notes")

    @raises_error
    def __init__(self, source: Any) -> None:
        if isinstance(source, (str, os.PathLike)):
            self._loaded = _native.Profile.load(source)
        else:
            self._loaded = _native.Profile.copy_of(parse_buffer("a profile", source))
        try:
            self._notes: dict[str, Any] = dict(json.loads(self._loaded.notes))
        except (ValueError, TypeError, RecursionError) as cause:
            raise FormatError("the profile's notes are not a JSON object") from cause

    @property
    def fingerprint(self) -> str:
        """The hash by which dumps and frames refer to this profile."""
        return f"{self._loaded.fingerprint:016x}"

    @property
    def model(self) -> str:
        """The name that the model had when it was calibrated."""
        return str(self._notes.get("model"))

    @property
    def layers(self) -> list[int]:
        """The numbers of the layers that it codes. All others stay lossless."""
        return sorted({layer for group in self._notes["groups"] for layer in group})

    @property
    def nbytes(self) -> int:
        """The file's size."""
        return self._loaded.borrow().nbytes

    @raises_error
    def resident_bytes(self, device: Device) -> int:
        """The memory that it holds on a device, which grows with the highest rate used there."""
        return self._loaded.resident_bytes(parse_device(device))

    @raises_error
    def save(self, path: "str | os.PathLike[str]") -> None:
        """Writes the profile atomically: on failure, any earlier file at `path` is unchanged."""
        target = Path(path).resolve()
        partial = target.with_name(f".widelane-{secrets.token_hex(8)}")
        try:
            with partial.open("xb") as file:
                file.write(self._loaded.borrow())
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        except OSError as cause:
            raise Error(f"cannot write the profile {path}: {cause.strerror}") from cause
        finally:
            partial.unlink(missing_ok=True)

    def _check_model(self, fingerprints: Collection[str], name: str) -> None:
        if not any(known in fingerprints for known in self._notes["fingerprints"]):
            raise Error(
                f"the profile is for another model: it was made for {self.model!r}, and "
                f"{name!r} has other weights or settings"
            )

    def __bytes__(self) -> bytes:
        return bytes(self._loaded.borrow())

    def __reduce__(self) -> tuple[Any, ...]:
        return Profile, (bytes(self),)

    def __repr__(self) -> str:
        return f"<widelane.Profile {self.fingerprint} of {self.model!r}: {self.nbytes} bytes>"


Profile.__module__ = "widelane"


def as_profile(profile: ProfileLike) -> Profile:
    """Loads a profile from a path. The last one is cached for as long as its file is unchanged."""
    if isinstance(profile, Profile):
        return profile
    if not isinstance(profile, (str, os.PathLike)):
        raise wrong_type("profile", "a path or a widelane.Profile", profile)
    try:
        found = Path(profile).stat()
    except OSError as cause:
        raise Error(f"cannot read the profile {profile}: {cause.strerror}") from cause
    return _load(os.fspath(profile), (found.st_dev, found.st_ino, found.st_size, found.st_ctime_ns))


@functools.lru_cache(maxsize=1)
def _load(path: str, _version: tuple[int, ...]) -> Profile:
    return Profile(path)
