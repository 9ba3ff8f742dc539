"""A quick run of each Python parser on seeded mutations. fuzzer.py is the long one."""

import random

import pytest
from python_parsers import PARSERS

MUTANTS = 400


@pytest.mark.parametrize("name", PARSERS)
def test_mutants_are_read_or_refused(name):
    parser, rng = PARSERS[name], random.Random(1)

    def mutate_bytes(data):
        at = rng.randrange(len(data) + 1)
        new = rng.choice([b"", b"0", b"9", b",", rng.randbytes(1)])
        return data[:at] + new + data[at + rng.randrange(2) :]

    # Seeds with `video` frames are refused where the software video module is not installed.
    seeds = list(filter(parser.accepts, parser.seeds()))
    outcomes = set()
    for seed in rng.choices(seeds, k=MUTANTS):
        mutant = parser.mutate(seed, rng, mutate_bytes)
        if mutant != seed:
            outcomes.add(parser.accepts(mutant))
    assert outcomes == {True, False}, "mutants must both get past the checksums and be refused"
