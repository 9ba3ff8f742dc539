"""Starts the agent. `widelane pilot` puts this file first on the path of the program's Python."""

import importlib
import sys
from pathlib import Path


def _boot() -> None:
    sys.path[:] = [folder for folder in sys.path if Path(folder) != Path(__file__).parent]
    ours = sys.modules.pop(__name__)
    try:
        importlib.import_module(__name__)  # The one that this stands in front of.
    except ImportError:
        sys.modules[__name__] = ours
    try:
        from widelane._pilot.patches import when_imported
    except ImportError as error:
        print(f"widelane: {sys.executable} cannot be watched: {error}", file=sys.stderr)
    else:
        when_imported("torch", lambda _: importlib.import_module("widelane._pilot.agent").start())


_boot()
