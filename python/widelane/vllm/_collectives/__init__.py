"""The plug-in that carries vLLM's tensor-parallel sums. This module imports nothing of vLLM's."""

from typing import Any

from ..._wire import Wire, is_asked_for

#: The plug-in's entry in vLLM's `additional_config`, which keys its cache of compiled graphs.
CONFIG_KEY = "widelane_collectives"

#: The communicators that carry sums in this process.
active: list[Any] = []


def platform() -> str | None:
    """The entry point in `vllm.platform_plugins`. Without the variable it changes nothing."""
    if not is_asked_for():
        return None
    from vllm.platforms import cuda_platform_plugin

    return f"{__name__}.cuda.WidelanePlatform" if cuda_platform_plugin() else None


def wire_named_in(config: Any) -> str | None:
    extra = getattr(config, "additional_config", None)
    return extra.get(CONFIG_KEY) if isinstance(extra, dict) else None


def lossy_wire_of(config: Any) -> str | None:
    """The lossy wire that was asked for, whether or not it carries anything on these cards."""
    # A process on another host has the config, but perhaps not the variable.
    named = wire_named_in(config)
    wire = Wire.parse(named) if named else Wire.from_variable()
    return str(wire) if wire and wire.codec.is_lossy else None


def check() -> None:
    """Raises if a sum has failed. A graph cannot raise, so its failed sums have written NaN."""
    for communicator in active:
        communicator.check()
