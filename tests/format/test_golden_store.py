"""A stored disk tier still opens, and keys, chunks and pools are as docs/store-format.md says."""

import hashlib
import shutil
import struct
from pathlib import Path

import pytest
import safetensors.torch
import torch
from make_golden_store import CASES, load_model, restore
from pools import Server
from reference_decoder import checksum
from sequences import pools_of

import widelane as wl
from widelane import _native

GOLDEN = Path(__file__).parents[1] / "golden" / "store"
RESTORED = safetensors.torch.load_file(GOLDEN / "v1-restored.safetensors")


#: Its keys hold fingerprints of version 2, and it has notes.
GOLDEN_2 = GOLDEN.with_name("store-2")


def assert_restores(tier, restored=RESTORED):
    model = load_model()
    for codec, tenant, tokens in CASES:
        found, wanted = restore(tier, model, codec, tenant, tokens), restored[f"{codec} {tenant}"]
        assert (found - wanted).norm() <= ("calibrated" in codec) * 1e-3 * wanted.norm()


def test_the_stored_tier_opens(tmp_path):
    shutil.copytree(GOLDEN, tmp_path / "copy")
    index = (GOLDEN / "widelane-store" / "index").read_bytes()
    assert_restores(f"disk:{tmp_path}/copy")
    assert (tmp_path / "copy" / "widelane-store" / "index").read_bytes().startswith(index)


def test_the_stored_tier_with_witnesses_opens(tmp_path):
    shutil.copytree(GOLDEN_2, tmp_path / "copy")
    restored = safetensors.torch.load_file(GOLDEN_2 / "v2-restored.safetensors")
    assert_restores(f"disk:{tmp_path}/copy", restored)


def test_a_later_version_is_refused_and_left_alone(tmp_path):
    index = Path(shutil.copytree(GOLDEN, tmp_path / "copy")) / "widelane-store" / "index"
    start = struct.pack("<BBH56x", 1, 0, 2)
    total = checksum(start, 0, 0)
    index.write_bytes(later := struct.pack("<I", (total ^ total >> 32) % 2**32) + start)
    with pytest.raises(wl.FormatError, match="later version"):
        wl.Store([f"disk:{tmp_path}/copy"])
    assert index.read_bytes() == later


def test_a_pool_that_is_filled_as_the_page_says(tmp_path):
    with Server(tmp_path) as server:
        for file in GOLDEN.glob("*/*/*"):
            chunk = file.read_bytes()
            name_bytes, frames = struct.unpack_from("<HI", chunk, 6)
            start = -(-(88 + 16 * frames + name_bytes) // 256) * 256
            field, seed = chunk[start - 8 : start], checksum(chunk[: start - 8], 0, 0)
            total = seed
            for n, (size, _) in enumerate(struct.iter_unpack("<QQ", chunk[80 : 80 + 16 * frames])):
                total, start = total + checksum(chunk[start : start + size], seed, n), start + size
            assert struct.pack("<Q", total % 2**64) == field
            seal = total + checksum(bytes(len(chunk)), *struct.unpack_from("<QQ", chunk, 16))
            key = f"widelane:1:{chunk[64:80].hex()}:{{{chunk[16:32].hex()}}}"
            server.ask("SET", f"{key}:{field.hex()}:0", value=chunk)
            server.ask("SET", key, value=struct.pack("<Q8sQ", len(chunk), field, seal % 2**64))
        assert_restores(server.url)


def test_keys_are_as_the_page_says(tmp_path):
    def counted(text):
        return struct.pack("<Q", len(text.encode())) + text.encode()

    ids, positions = torch.arange(20) + 70_000, [*range(18), 40, 41]
    prefix = _native.Prefix(
        "m", "name", "l", "a", "é", ids.numpy().data, positions, [(3, "cat")], False, 1
    )
    with wl.Store([f"disk:{tmp_path}"], "fixed:4", chunk_tokens=16) as store:
        store._store.save(prefix, pools_of(torch.randn(1, 2, 1, 1, 20, 64)), [0], 0, [])

    fields = {"widelane store": "1", "model": "m", "layout": "l", "adapter": "a", "tenant": "é"}
    fields |= {"codec": "fixed:4", "profile": "", "chunk": "16", "state": "0"}
    digest = hashlib.sha256(b"".join(counted(k) + counted(v) for k, v in fields.items())).digest()
    words = [struct.pack("<I", token) for token in ids.tolist()]
    words[3] = b"\xff\xff\xff\xff" + counted("cat") + words[3]
    words[18] = struct.pack("<IQ", 0xFFFFFFFE, 40) + words[18]
    names = set()
    for chunk in (words[:16], words[16:]):
        digest = hashlib.sha256(digest + b"".join(chunk)).digest()
        names.add(digest[:16].hex())
    assert {file.parent.name + file.name for file in tmp_path.glob("*/*/*")} == names
