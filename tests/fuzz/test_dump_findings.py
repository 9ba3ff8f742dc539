"""Descriptions with a right checksum and wrong contents, of the kinds that the fuzzer has found."""

import json

import pytest
from python_parsers import GOLDEN, PARSERS, load_dump, sealed, split

import widelane as wl

KEYS = ("layers", 0, "tensors", "keys")


def changed(dump, path, value):
    version, text, frames = split(dump)
    holder = description = json.loads(text)
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    return sealed(version, json.dumps(description).encode(), frames)


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("fixed-4", (*KEYS, "shape", 1), 1 << 16, "frame 0 is not row 0"),
        ("fixed-4", (*KEYS, "dtype"), "Tensor", "'Tensor' is not a dtype"),
        ("fixed-4", ("rows", 1), [[13, 23]], "frame 1 is not row 1"),
        # These runs have the right length together, and would leave a column unwritten.
        ("fixed-4", ("rows", 0), [[0, 12], [11, 23]], "rows has 11"),
        ("calibrated-2", ("rows", 1), [[24, 13]], "rows has 13"),
        ("calibrated-2", ("calibrated", "parts", 1, "layers"), [2, 0], "no frame, or two"),
        ("calibrated-2", (*KEYS, "shape", 3), 1 << 30, "no room"),
        ("lossless", ("tokens",), float("inf"), "tokens has inf"),
        ("lossless", ("layers", 2, "window"), 1 << 63, "window has"),
        ("lossless", ("rope_deltas",), [1 << 63], "rope_deltas has"),
        ("lossless", ("witness", "position"), float("inf"), "OverflowError"),
    ],
)
def test_a_description_that_contradicts_its_frames_is_refused(name, path, value, message):
    dump = (GOLDEN / f"v2-{name}.dump").read_bytes()
    with pytest.raises(wl.FormatError, match=f"description is invalid: .*{message}"):
        load_dump(changed(dump, path, value))


def test_a_convolution_far_wider_than_its_state_is_refused():
    hybrid = PARSERS["dump"].seeds()[-1]
    with pytest.raises(wl.FormatError, match="states has 4194304"):
        load_dump(changed(hybrid, ("layers", 0, "states", 0, 1), 1 << 22))


def test_a_shape_that_the_profile_refuses_takes_no_memory():
    dump = (GOLDEN / "v3-calibrated-2.dump").read_bytes()
    assert not PARSERS["dump"].accepts(changed(dump, (*KEYS, "shape", 3), 1 << 21))
