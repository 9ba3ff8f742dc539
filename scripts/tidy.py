"""Runs clang-tidy on every C++ and CUDA source in the given folders, with a build's flags.

Nearly all of its time goes on the standard headers, so a folder's sources are read as one file.
Those that it complains of, perhaps only because their private names meet, are then checked alone.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")
SETTINGS = Path(__file__).resolve().parents[1] / ".clang-tidy"
# The checks for unused ones of these look at no included file.
ALIAS = re.compile(r"^\s*(using [\w:]+;|namespace \w+ =)", re.MULTILINE)


def for_clang(entry: dict[str, str]) -> tuple[str, ...]:
    """Restates a command of GCC's or nvcc's in the options that clang shares with them."""
    compiler, *words = shlex.split(entry["command"])
    arguments = ["-std=c++20", "-w", "-ferror-limit=0"]
    for word, following in zip(words, [*words[1:], ""], strict=True):
        if word == "-isystem":
            arguments += [word, following]
        elif word.startswith("-isystem="):
            arguments += word.split("=", 1)
        elif word.startswith(("-I", "-D", "-m")):
            arguments.append(word)
    if entry["file"].endswith(".cu"):
        # The host pass parses the kernels too.
        toolkit = Path(compiler).resolve().parents[1]
        arguments += ["-xcuda", "--cuda-host-only", "-nocudalib", f"--cuda-path={toolkit}"]
    return tuple(arguments)


def findings(source: Path, flags: tuple[str, ...]) -> str:
    command = [str(CLANG_TIDY), "--quiet", f"--config-file={SETTINGS}", str(source), "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode == 0:
        return ""
    return f"{source}: clang-tidy ended with {result.returncode}\n{result.stdout}{result.stderr}"


def suspects(sources: list[Path], flags: tuple[str, ...]) -> list[Path]:
    """Returns those that have not passed together with the others."""
    alone = [source for source in sources if ALIAS.search(source.read_text())]
    while len(rest := [source for source in sources if source not in alone]) > 1:
        with tempfile.NamedTemporaryFile("w", suffix=rest[0].suffix) as whole:
            whole.writelines(f'#include "{source}"  // NOLINT\n' for source in rest)
            whole.flush()
            found = findings(Path(whole.name), flags)
        if not found:
            return alone
        alone += [source for source in rest if f"{source}:" in found] or rest
    return sources


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="has compile_commands.json")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("paths", type=Path, nargs="+", help="folders or files")
    arguments = parser.parse_args()

    entries = json.loads((arguments.build / "compile_commands.json").read_text())
    # The CPU kernels have one command for each instruction set.
    built = defaultdict(list)
    for entry in entries:
        built[Path(entry["file"]).resolve()].append(for_clang(entry))
    with_cuda = any(source.suffix == ".cu" for source in built)
    sources = sorted(
        source.resolve()
        for path in arguments.paths
        for source in ([path] if path.is_file() else path.rglob("*"))
        if source.resolve() in built or (with_cuda and source.suffix == ".cpp")
    )
    # The fuzzer and the files for CUDA's absence are not built. They take a neighbour's flags.
    groups = defaultdict(list)
    for source in sources:
        near = (other for folder in source.parents for other in built if other.parent == folder)
        for flags in built.get(source) or built[next(o for o in near if o.suffix == ".cpp")]:
            groups[source.parent, flags].append(source)

    def failures_in(key: tuple[Path, tuple[str, ...]]) -> int:
        found = [findings(source, key[1]) for source in suspects(groups[key], key[1])]
        print(*found, sep="", end="", flush=True)
        return sum(map(bool, found))

    with ThreadPoolExecutor(arguments.jobs) as pool:
        failures = sum(pool.map(failures_in, sorted(groups, key=lambda key: -len(groups[key]))))
    print(f"clang-tidy: {len(sources)} files, {failures} with findings")
    return 1 if failures or not sources else 0


if __name__ == "__main__":
    sys.exit(main())
