"""Runs the widelane command in a folder of its own."""

import json
import os
import subprocess
import sys
from pathlib import Path

BUILD = os.environ.get("WIDELANE_BUILD_DIR")
PROGRAM = (Path(BUILD).resolve() / "bin" if BUILD else Path(sys.executable).parent) / "widelane"


def contents(folder):
    """Everything under a folder, hidden files included."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for path in folder.rglob("*")
    }


class Widelane:
    def __init__(self, folder):
        self.folder = folder

    def write(self, name, data):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
        return path

    def read(self, name):
        return (self.folder / name).read_bytes()

    def run(self, *arguments, status=0, encoding="utf-8", **options):
        result = subprocess.run(
            [PROGRAM, *map(str, arguments)],
            cwd=self.folder,
            capture_output=True,
            encoding=encoding,
            timeout=300,
            check=False,
            **options,
        )
        assert result.returncode == status, result.stderr
        return result

    def json(self, *arguments):
        words = arguments.index("--") if "--" in arguments else len(arguments)
        return json.loads(self.run(*arguments[:words], "--json", *arguments[words:]).stdout)

    def round_trip(self, data, *options):
        """Returns what unpack gives, and what pack reported. Inspect must report the same."""
        self.write("input", data)
        report = self.json("pack", "input", "packed", *options)
        assert report["packed_bytes"] == (self.folder / "packed").stat().st_size
        inspected = self.json("inspect", "packed")
        inspected.pop("video_encoder", None)
        assert inspected == report
        self.run("unpack", "packed", "restored")
        return self.read("restored"), report

    def restores(self, data, *options):
        """Checks a round trip byte for byte, and returns what pack reported."""
        restored, report = self.round_trip(data, *options)
        assert restored == data
        return report

    def fails(self, *arguments, cause, status=1, **options):
        """Checks that the command names the cause in one line, and changes no file."""
        before = contents(self.folder)
        result = self.run(*arguments, status=status, **options)
        assert result.stderr.startswith("widelane: ")
        assert result.stderr.count("\n") == 1
        assert cause in result.stderr
        assert result.stdout == ""
        assert contents(self.folder) == before

    def refuses(self, data, cause):
        self.write("broken", data)
        self.fails("pack", "broken", "new", cause=cause)
        self.write("earlier", b"an earlier file")
        self.fails("pack", "broken", "earlier", "--force", cause=cause)
        self.fails("inspect", "broken", "--verify", cause=cause)
