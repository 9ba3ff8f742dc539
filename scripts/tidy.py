"""Runs clang-tidy on every C++ and CUDA source in the given folders, with a build's flags."""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CLANG_TIDY = Path(sys.executable).with_name("clang-tidy")


def for_clang(entry: dict[str, str]) -> dict[str, object]:
    """Restates a command of GCC's or nvcc's in the options that clang shares with them."""
    compiler, *words = shlex.split(entry["command"])
    arguments = ["clang++", "-std=c++20", "-w"]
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
    source = entry["file"]
    return {"directory": entry["directory"], "file": source, "arguments": [*arguments, source]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, required=True, help="has compile_commands.json")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("paths", type=Path, nargs="+", help="folders or files")
    arguments = parser.parse_args()

    entries = json.loads((arguments.build / "compile_commands.json").read_text())
    built = {Path(entry["file"]).resolve() for entry in entries}
    with_cuda = any(source.suffix == ".cu" for source in built)
    # A CUDA build leaves out the files for its absence; clang-tidy gives them a neighbour's flags.
    sources = [
        source.resolve()
        for path in arguments.paths
        for source in ([path] if path.is_file() else path.rglob("*"))
        if source.resolve() in built or (with_cuda and source.suffix == ".cpp")
    ]
    sources.sort(key=lambda source: source.stat().st_size, reverse=True)

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(arguments.jobs) as pool:
        # The CPU kernels have one command for each instruction set, and clang-tidy runs them all.
        Path(folder, "compile_commands.json").write_text(json.dumps(list(map(for_clang, entries))))

        def passes(source: Path) -> bool:
            command = [CLANG_TIDY, "--quiet", "-p", folder, source]
            result = subprocess.run(command, capture_output=True, text=True, check=False)
            if result.returncode:
                print(result.stdout + result.stderr, end="", flush=True)
            return result.returncode == 0

        failures = list(pool.map(passes, sources)).count(False)
    print(f"clang-tidy: {len(sources)} files, {failures} with findings")
    return 1 if failures or not sources else 0


if __name__ == "__main__":
    sys.exit(main())
