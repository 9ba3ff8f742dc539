"""Stored profiles and dumps open as they did, and as docs/kv-formats.md says."""

import json
import struct
from pathlib import Path

import pytest
import reference_kv
import safetensors.torch
import torch
import transformers as tf
from reference_decoder import checksum, pad16

import widelane as wl
import widelane.transformers as wt

GOLDEN = Path(__file__).parents[1] / "golden/kv"
PROFILE = GOLDEN / "v1.profile"
RESTORED = {
    name: values
    for version in ("v1", "v2", "v3")
    for name, values in safetensors.torch.load_file(
        GOLDEN / f"{version}-restored.safetensors"
    ).items()
}


def profile_for(name):
    """The third set of dumps has a profile and calibrated frames of version 2."""
    return GOLDEN / "v2.profile" if name.startswith("v3") else PROFILE


@pytest.fixture(params=["cpu", "cuda"])
def model(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    loaded = tf.AutoModelForCausalLM.from_pretrained(GOLDEN / "model", dtype=torch.float32)
    return loaded.to(request.param)


def parts_of(dump):
    (length,) = struct.unpack_from("<I", dump, 8)
    description = json.loads(dump[12 : 12 + length])
    frames, start = [], 20 + length
    for size, _ in description["frames"]:
        frames.append(dump[start : start + size])
        start += pad16(size)
    return description, frames


def sealed(start):
    return start + struct.pack("<Q", checksum(start, 0, 0))


@pytest.mark.parametrize("name", RESTORED)
def test_a_stored_dump_opens(name, model):
    layers = wt.load_cache(
        (GOLDEN / f"{name}.dump").read_bytes(), model, profile=profile_for(name)
    ).layers
    found = torch.cat([t.flatten() for x in layers for t in (x.keys, x.values)]).cpu()
    tolerance = 1e-3 if "calibrated" in name or "video" in name else 0
    assert (found - RESTORED[name]).norm() <= tolerance * found.norm()
    assert [layer.get_seq_length() for layer in layers] == [24, 24, 24]
    assert layers[2].keys.shape == (2, 2, 15, 16)


@pytest.mark.parametrize(
    "name", [name for name in RESTORED if "calibrated" in name or "video" in name]
)
def test_the_page_is_enough_to_decode_it(name, model):
    dump = (GOLDEN / f"{name}.dump").read_bytes()
    layers = wt.load_cache(dump, model, profile=profile_for(name)).layers
    description, frames = parts_of(dump)
    compared = 0
    for part in description["calibrated"]["parts"]:
        for row, number in enumerate(part["rows"]):
            heads = reference_kv.decode(frames[number], profile_for(name).read_bytes())
            for (index, head), planes in heads.items():
                layer = layers[index]
                ours = torch.stack([layer.keys, layer.values])[
                    :, row, head, -planes.shape[1] :
                ].cpu()
                assert (ours - torch.tensor(planes)).norm() <= 1e-3 * ours.norm()
                compared += 1
    assert compared == 12


def test_a_stored_witness_still_tells_a_hooked_model(model):
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: 1.1 * output)
    with pytest.raises(wl.Error, match="computes other keys"):
        wt.load_cache((GOLDEN / "v2-lossless.dump").read_bytes(), model)


def test_a_profile_that_breaks_a_rule_is_refused_whatever_its_checksum():
    file = PROFILE.read_bytes()
    (length,) = struct.unpack_from("<Q", file)
    header = json.loads(file[8 : 8 + length])
    slots = struct.unpack_from("<4i", file, 8 + length + header["tables"]["data_offsets"][0])
    for name, value, message in [
        ("version", struct.pack("<i", 3), "format version 3"),
        ("tables", struct.pack("<i", 5), "1,024 slots"),
        ("tables", struct.pack("<4i", 2**31 - 1, 2**31 - 1, 2, sum(slots)), "1,024 slots"),
        ("steps", struct.pack("<f", 1e-30), "steps must fall"),
        ("0.pairs", struct.pack("<i", 99), "each channel once"),
        ("0.layers", struct.pack("<i", 1), "two groups"),
        ("0.heads", struct.pack("<2i", 0, 2), "wrong type, shape"),
        ("0.scale", struct.pack("<f", 0), "out of range"),
        ("0.spreads", struct.pack("<f", 0), "must fall"),
        ("1.basis", struct.pack("<e", float("inf")), "not finite"),
        ("notes", b"[", "notes"),
    ]:
        at = 8 + length + header[name]["data_offsets"][0]
        with pytest.raises(wl.FormatError, match=message):
            wl.Profile(sealed(file[:at] + value + file[at + len(value) : -8]))


def test_a_basis_in_parts_that_breaks_a_rule_is_refused(model):
    file = (GOLDEN / "v2.profile").read_bytes()
    (length,) = struct.unpack_from("<Q", file)
    header = json.loads(file[8 : 8 + length])
    ids = torch.arange(8)[None]
    with torch.no_grad():
        cache = model(ids.to(model.device)).past_key_values
    for name, skip, value, message in [
        ("0.unit", 0, struct.pack("<f", 2), "out of range"),
        ("0.importance", 0, struct.pack("<f", float("nan")), "out of range"),
        ("0.corrections", 0, struct.pack("<e", float("inf")), "not finite"),
        ("0.directions", 0, b"none", "frame"),
        ("1.directions", 1000, b"damage", "checksum"),
    ]:
        at = 8 + length + header[name]["data_offsets"][0] + skip
        broken = sealed(file[:at] + value + file[at + len(value) : -8])
        with pytest.raises(wl.FormatError, match=message):
            wt.dump_cache(cache, model, ids, "calibrated:2", profile=wl.Profile(broken))


def test_a_description_that_lies_is_refused(model):
    dump = (GOLDEN / "v1-calibrated-2.dump").read_bytes()
    (length,) = struct.unpack_from("<I", dump, 8)
    for old, new in [
        (b"[2,2,24,16]", b"[2,2,24000000000,16]"),
        (b"[2,2,24,16]", b"[2,2,25,16]"),
        (b'"float32","shape"', b'"load","shape"'),
        (b'"kind":"full"', b'"kind":"Cache"'),
        (b'"layers":[0,1]', b'"layers":[0,7]'),
        (b'"layers":[0,1]', b'"layers":[0]'),
        (b',{"layers":[2],"rows":[2,3]}', b""),
        (b'"lossy"', b'"lost"'),
        (b'"rows":[[', b'"rows":' + b"[" * 100_000),
    ]:
        assert old in dump
        text = dump[12 : 12 + length].replace(old, new)
        lying = sealed(dump[:8] + struct.pack("<I", len(text)) + text) + dump[20 + length :]
        with pytest.raises(wl.Error, match=r"dump|frame|profile"):
            wt.load_cache(lying, model, profile=PROFILE)
