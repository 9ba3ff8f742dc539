import zlib
from pathlib import Path

import pytest
from cli_inputs import members_of
from cli_runner import contents
from pack_records import DEFLATED, FRAME, STORED, read_records, write_records

GOLDEN = Path(__file__).resolve().parents[1] / "golden" / "packs"
REFUSED = {
    "changed-version": "out of place",
    "future-version": "the pack has version 200",
    "path-outside": "not the path of a visible file",
    "no-end": "truncated",
    "trailing-byte": "1 trailing bytes",
    "damaged-payload": "its checksum does not match",
    "swapped-records": "out of place",
    "no-start": "must begin with a start record",
    "no-member": "has no member",
    "second-member": "has a second member",
    "short-member": "do not add up",
    "unknown-container": "does not know",
    "unknown-flag": "flags or sizes are not allowed",
    "huge-record": "flags or sizes are not allowed",
    "deflate-bomb": "does not inflate to its stated size",
    "unmarked-loss": "not the one that its head describes",
    "wrong-frame-size": "not the one that its head describes",
    "shard-outside": "not a plain file name",
    "shard-repeated": "is repeated",
}


@pytest.mark.parametrize(
    "name",
    [
        "raw.safetensors",
        "lossless.safetensors",
        "fixed.safetensors",
        "bounded.npy",
        "video.npy",
        "fortran.npy",
    ],
)
def test_a_file_unpacks(cli, name):
    cli.run("unpack", (GOLDEN / name).with_suffix(".wl"), "out")
    assert cli.read("out") == (GOLDEN / name).read_bytes()


def test_an_npz_unpacks(cli):
    cli.run("unpack", GOLDEN / "npz.wl", "out")
    assert members_of(cli.read("out")) == members_of((GOLDEN / "npz.npz").read_bytes())


def test_shards_unpack(cli):
    cli.run("unpack", GOLDEN / "shards.wl", "out")
    assert contents(cli.folder / "out") == contents(GOLDEN / "shards")


def test_a_folder_unpacks(cli):
    cli.run("unpack", GOLDEN / "folder.wl", "out")
    for name in ("config.json", "text/model.safetensors", "vae/model.safetensors"):
        assert cli.read(f"out/{name}") == (GOLDEN / "folder" / name).read_bytes()


@pytest.mark.parametrize("name", sorted({*REFUSED, *(p.stem for p in GOLDEN.glob("refused/*"))}))
def test_a_bad_pack_is_refused(cli, name):
    cli.fails("unpack", GOLDEN / "refused" / f"{name}.wl", "out", cause=REFUSED[name])
    cli.fails("inspect", GOLDEN / "refused" / f"{name}.wl", "--verify", cause=REFUSED[name])


def test_the_documented_layout_covers_every_record_type_and_flag():
    seen = set()
    for path in GOLDEN.glob("*.wl"):
        records = read_records(path.read_bytes())
        assert write_records(records, path.read_bytes()[8]) == path.read_bytes()
        seen |= {(record.type, record.flags) for record in records}
    assert {kind for kind, _ in seen} == set(range(6))
    assert {flags for kind, flags in seen if kind == FRAME} == {0, 1, 6}


def test_a_raw_pack_is_read_from_the_documentation_alone(cli):
    cli.run("pack", GOLDEN / "lossless.safetensors", "packed", "--codec", "raw")
    content = b"".join(
        zlib.decompress(record.payload) if record.type == DEFLATED else record.payload
        for record in read_records(cli.read("packed"))
        if record.type in (STORED, DEFLATED)
    )
    assert content == (GOLDEN / "lossless.safetensors").read_bytes()
