"""Runs atheris on the parser that WIDELANE_PARSER names. The arguments are libFuzzer's.

It first writes the parser's seeds into the folder WIDELANE_SEEDS. Run it through scripts/fuzz.
"""

import os
import random
import sys
from pathlib import Path

import atheris

TESTS = Path(__file__).parents[1]
sys.path += [str(TESTS / "python"), str(TESTS / "sweep")]

with atheris.instrument_imports(include=["widelane"], exclude=["torch", "transformers"]):
    from python_parsers import PARSERS


def main():
    parser = PARSERS[os.environ["WIDELANE_PARSER"]]
    for number, seed in enumerate(parser.seeds()):
        (Path(os.environ["WIDELANE_SEEDS"]) / f"seed-{number}").write_bytes(seed)

    def mutate(data, room, seed):
        mutant = parser.mutate(data, random.Random(seed), lambda part: atheris.Mutate(part, room))
        return mutant[:room]

    atheris.Setup(sys.argv, parser.accepts, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
