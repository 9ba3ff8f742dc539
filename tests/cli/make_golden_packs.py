"""Writes the golden packs into a new folder: python make_golden_packs.py FOLDER

Those in tests/golden/packs stand for packs that users have, so replace them only along with a
change of the format's version.
"""

import json
import struct
import sys
import zipfile
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
from cli_inputs import INDEX, flipped, normal, npy_of, patched, zip_of
from cli_runner import Widelane
from pack_records import DEFLATED, END, FRAME, MEMBER, START, STORED, Record
from pack_records import read_records as read
from pack_records import write_records as write
from safetensors.numpy import save

CODECS = {"raw": "raw", "fixed": "fixed:4", "bounded": "bounded:0.05", "video": "video:30"}


def write_good(cli):
    ids = np.arange(5)
    few_values = normal(32, 32).round().astype(ml_dtypes.bfloat16)
    sevens = (np.arange(24 * 32) % 7).reshape(24, 32)
    cli.write("lossless.safetensors", save({"x": few_values, "ids": ids}, {"format": "pt"}))
    cli.write("raw.safetensors", save({"ids": ids, "none": normal(0, 3), "one": normal()}))
    cli.write("fixed.safetensors", save({"x": normal(24, 64), "ids": ids}))
    cli.write("bounded.npy", npy_of(normal(24, 40).cumsum(1)))
    cli.write("video.npy", npy_of((np.indices((2, 32, 32)).sum(0) * 3).astype(np.uint8)))
    cli.write("fortran.npy", npy_of(np.asfortranarray(sevens.astype(">i4"))))
    cli.write("npz.npz", zip_of({"é.npy": npy_of(ids), "note": b"hi"}, zipfile.ZIP_DEFLATED))
    cli.write("shards/1.safetensors", save({"a": ids, "b": normal(3)}))
    cli.write("shards/2.safetensors", save({"c": normal(2, 2)}))
    weight_map = {"a": "1.safetensors", "b": "1.safetensors", "c": "2.safetensors"}
    cli.write(f"shards/{INDEX}", json.dumps({"weight_map": weight_map}).encode() + b"\n")
    cli.write("folder/config.json", b"{}\n")
    eighth = normal(32, 64).round().astype(ml_dtypes.float8_e4m3fn)
    cli.write("folder/text/model.safetensors", save({"eighth": eighth, "ids": ids}))
    cli.write("folder/vae/model.safetensors", save({"ids": ids}))
    for source in list(cli.folder.iterdir()):
        codec = CODECS.get(source.stem, "lossless")
        cli.run("pack", source.name, f"{source.stem}.wl", "--codec", codec)
    cli.run("unpack", "bounded.wl", "bounded.npy")
    cli.run("unpack", "video.wl", "video.npy")
    cli.run("unpack", "fixed.wl", "fixed.safetensors")


def start(container):
    return Record(START, struct.pack("<BBBBQ", container, 1, 0, 255, 0))


def member(size, name=b""):
    return Record(MEMBER, struct.pack("<Q", size) + name)


def with_frame(pack, **changes):
    return write(r._replace(**changes) if r.type == FRAME else r for r in read(pack))


def write_refused(cli):
    raw = cli.read("raw.wl")
    first, second, header, data, end = read(raw)
    after_header = len(write([first, second, header]))
    before_header = len(write([first, second]))
    before_end = len(write([first, second, header, data]))
    swapped = (
        raw[:before_header]
        + raw[after_header:before_end]
        + raw[before_header:after_header]
        + raw[before_end:]
    )
    bomb = Record(DEFLATED, zlib.compress(bytes(10_000)), data.content_bytes)
    huge = Record(DEFLATED, zlib.compress(b"x"), 2**32 - 1)
    index = [start(3), member(2, INDEX.encode()), Record(STORED, b"{}", 2)]
    packs = {
        "changed-version": patched(raw, 8, b"\2"),
        "future-version": write(read(raw), version=200),
        "path-outside": write([start(4), member(0, b"a/../../outside"), end], version=2),
        "no-end": raw[:before_end],
        "trailing-byte": raw + b"\0",
        "damaged-payload": flipped(raw, before_end - 1),
        "swapped-records": swapped,
        "no-start": write([second, header, data, end]),
        "no-member": write([first, end]),
        "second-member": write([first, second, header, data, member(0), end]),
        "short-member": write([first, second, header, end]),
        "unknown-container": write([start(4), Record(END)]),
        "unknown-flag": write([first, second, header, data._replace(flags=128), end]),
        "huge-record": write([first, member(2**40), huge, end]),
        "deflate-bomb": write([first, second, header, bomb, end]),
        "unmarked-loss": with_frame(cli.read("fixed.wl"), flags=0),
        "wrong-frame-size": with_frame(cli.read("lossless.wl"), content_bytes=2046),
        "shard-outside": write([*index, member(0, b"../outside"), end]),
        "shard-repeated": write([*index, *index[1:], end]),
    }
    for name, pack in packs.items():
        cli.write(f"refused/{name}.wl", pack)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True)
    write_good(Widelane(folder))
    write_refused(Widelane(folder))
