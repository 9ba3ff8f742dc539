import io
import zipfile

import numpy as np
import pytest
from cli_inputs import flipped, members_of, noise, normal, npy_of, npz_of, patched, zip_of
from cli_runner import contents

ARRAYS = {"x": normal(100, 64), "ids": np.arange(300), "é": np.array(1), "none": normal(0)}
MEMBERS = {f"{name}.npy": npy_of(array) for name, array in ARRAYS.items()}


class Unseekable(io.BytesIO):
    """Makes zipfile write data descriptors."""

    def seek(self, *_):
        raise OSError


def with_comment(data, comment):
    return data[:-2] + len(comment).to_bytes(2, "little") + comment


def with_entry_field(data, offset, value, width=4):
    return patched(data, data.index(b"PK\1\2") + offset, value.to_bytes(width, "little"))


ORDINARY = {
    "stored": npz_of(ARRAYS),
    "deflated": npz_of(ARRAYS, np.savez_compressed),
    "empty": npz_of({}),
    "without zip64": zip_of(MEMBERS),
    "stored with descriptors": zip_of(MEMBERS, stream=Unseekable()),
    "deflated with descriptors": zip_of(MEMBERS, zipfile.ZIP_DEFLATED, Unseekable()),
    "comment": with_comment(npz_of(ARRAYS), b"made by a test"),
    "other members": zip_of({"a/": b"", "a/b": b"text", "c": b""}, zipfile.ZIP_DEFLATED),
}

ONE = {"a.npy": npy_of(normal(500))}
STORED = zip_of(ONE)
DEFLATED = zip_of(ONE, zipfile.ZIP_DEFLATED)
BROKEN = {
    "cut": (STORED[:-30], "truncated"),
    "damaged data": (flipped(STORED, 500), "'a.npy': it is damaged: its CRC"),
    "damaged deflate": (patched(DEFLATED, 35, b"\xff"), "deflated data is damaged"),
    "damaged directory": (with_entry_field(STORED, 0, 0), "zip directory is damaged"),
    "two names": (flipped(STORED, 30), "local header disagrees"),
    "encrypted": (with_entry_field(STORED, 8, 1, 2), "encrypted"),
    "bzip2": (with_entry_field(STORED, 10, 12, 2), "neither stored nor deflated"),
    "size too large": (with_entry_field(DEFLATED, 24, 5000), "inflates to less"),
    "size absurd": (with_entry_field(DEFLATED, 24, 2**31), "disagrees"),
    "size too small": (
        with_entry_field(zip_of({"a": bytes(9999)}, zipfile.ZIP_DEFLATED), 24, 10),
        "inflates to more",
    ),
    "cut member": (zip_of({"a.npy": ONE["a.npy"][:-1]}), "'a.npy': the file is truncated"),
    "objects": (npz_of({"x": normal(3), "o": np.array([{}])}), "'o.npy': an object array"),
}


@pytest.mark.parametrize("data", ORDINARY.values(), ids=ORDINARY)
def test_members_come_back(cli, data):
    restored, report = cli.round_trip(data)
    assert members_of(restored) == members_of(data)
    assert report["members"] == [name for name, _, _ in members_of(data)]


@pytest.mark.parametrize(("data", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_file_is_refused(cli, data, cause):
    cli.refuses(data, cause)


def test_zip64_sizes_and_offsets_are_read(cli, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 100)
    data = npz_of(ARRAYS, np.savez_compressed)
    assert b"PK\6\6" in data
    assert members_of(cli.round_trip(data)[0]) == members_of(data)


def test_more_members_than_plain_zip_can_count(cli):
    data = zip_of({str(i): b"" for i in range(2**16 + 1)})
    restored, report = cli.round_trip(data)
    assert zipfile.ZipFile(io.BytesIO(restored)).namelist() == report["members"]
    assert len(cli.json("inspect", "restored")["members"]) == 2**16 + 1


def test_members_larger_than_the_write_buffer_keep_their_local_headers(cli):
    data = zip_of({"a": noise(3 << 20), "b": b"b"})
    restored, _ = cli.round_trip(data)
    assert members_of(restored) == members_of(data)
    crc = slice(14, 18)
    assert restored[crc] == data[crc]


def test_a_name_is_never_a_path(cli):
    inner = cli.folder / "inner"
    inner.mkdir()
    data = zip_of(dict.fromkeys(["../up.npy", f"{cli.folder}/root.npy"], ONE["a.npy"]))
    cli.write("inner/in", data)
    cli.run("pack", "inner/in", "inner/packed")
    cli.run("unpack", "inner/packed", "inner/out")
    assert members_of(cli.read("inner/out")) == members_of(data)
    assert set(contents(cli.folder)) == {"inner", "inner/in", "inner/packed", "inner/out"}


def test_numpy_loads_a_lossy_round_trip_with_exact_integers(cli):
    restored, _ = cli.round_trip(ORDINARY["deflated"], "--codec", "fixed:6")
    arrays = np.load(io.BytesIO(restored))
    assert list(arrays) == list(ARRAYS)
    np.testing.assert_array_equal(arrays["ids"], ARRAYS["ids"])
    assert 0 < np.abs(arrays["x"] - ARRAYS["x"]).max() < 0.5


def test_an_npz_unpacks_into_a_pipe(cli):
    cli.round_trip(ORDINARY["deflated"])
    result = cli.run("unpack", "packed", "/dev/stdout", encoding=None)
    assert members_of(result.stdout) == members_of(ORDINARY["deflated"])
    assert b"npz" in result.stderr
