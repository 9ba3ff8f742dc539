"""Programs depend on these names, so each one that comes or goes must be meant.

`python tests/install/test_public_names.py > tests/golden/public-names.txt` records them anew.
"""

import importlib
import inspect
import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
MODULES = ["", ".attention", ".distributed", ".engine", ".plan", ".torch", ".transformers"]
# Functions return these, and users do not make them.
HANDLES = {"Attachment", "Hit", "OffloadedAttention", "Queued"}


def parameters_of(function):
    try:
        signature = inspect.signature(function)
    except ValueError:
        return ""
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values()]
    return str(inspect.Signature(bare))


def python_names():
    for name in MODULES:
        module = importlib.import_module("widelane" + name)
        for export in module.__all__:
            value, path = getattr(module, export), f"{module.__name__}.{export}"
            yield path + (parameters_of(value) if callable(value) and export not in HANDLES else "")
            for member, part in sorted(vars(value).items()) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    function = getattr(part, "__func__", part)
                    parameters = parameters_of(function) if inspect.isfunction(function) else ""
                    yield f"{path}.{member}{parameters}"


def flags(*words):
    program = Path(sys.executable).with_name("widelane")
    text = subprocess.check_output([program, *words, "--help"], text=True)
    yield " ".join(["widelane", *words, *re.findall(r"^  (?:-\w,)?(--[\w-]+)", text, re.MULTILINE)])
    listed = text.partition("Subcommands:\n")[2].partition("\n\n")[0]
    for command in re.findall(r"^  (\w+)", listed, re.MULTILINE):
        yield from flags(*words, command)


def exported_functions():
    build = ROOT / os.environ.get("WIDELANE_BUILD_DIR", "build/make")
    library = next(build.glob("*/libwidelane.so"))
    symbols = subprocess.check_output(["nm", "-DC", "--defined-only", library], text=True)
    names = set(re.findall(r" T (widelane::[^(\[]+)", symbols))
    return sorted(name for name in names if "::State::" not in name)


def public_names():
    return [*python_names(), *flags(), *exported_functions()]


def test_the_public_names_are_those_on_record():
    assert public_names() == (ROOT / "tests/golden/public-names.txt").read_text().splitlines()


if __name__ == "__main__":
    print(*public_names(), sep="\n")
