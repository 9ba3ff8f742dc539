import hashlib
import json
from pathlib import Path

import pytest
import reference_decoder
import torch
from frame_cases import bytes_of, cases

import widelane as wl

GOLDEN = Path(__file__).parents[1] / "golden/frames"
EXPECTED = json.loads((GOLDEN / "expected.json").read_text())
FRESH = cases(1)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
everywhere = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])


def digest(data):
    return hashlib.sha256(data).hexdigest()


@everywhere
@pytest.mark.parametrize("name", EXPECTED)
def test_stored_frames_decode_to_the_same_bits(name, device):
    t = wl.decode((GOLDEN / f"{name}.wlf").read_bytes(), device)
    found = {
        "dtype": str(t.dtype).removeprefix("torch."),
        "shape": list(t.shape),
        "sha256": digest(bytes_of(t)),
    }
    assert found == EXPECTED[name]


@everywhere
def test_a_batch_takes_8_bit_floats_of_either_version(device):
    names = ["lossless-float8", "lossless-float8-prefix-codes", "lossless-float16"] * 2
    stored = [(GOLDEN / f"{name}.wlf").read_bytes() for name in names]
    assert [frame[4] for frame in stored[:3]] == [1, 2, 1]
    stored[3:5] = [frame[:-1] + bytes([frame[-1] ^ 1]) for frame in stored[3:5]]
    frames = [torch.frombuffer(bytearray(frame), dtype=torch.uint8).to(device) for frame in stored]
    outs = [torch.empty_like(wl.decode((GOLDEN / f"{n}.wlf").read_bytes(), device)) for n in names]
    statuses = torch.zeros(len(names), dtype=torch.int32, device=device)
    workspace = torch.empty(wl.workspace_bytes(outs), dtype=torch.uint8, device=device)
    wl.decode_into(frames, outs, statuses, workspace)
    assert statuses.tolist() == [0, 0, 0, 3, 3, 0]
    for name, out in zip(names[:3], outs, strict=False):
        assert digest(bytes_of(out)) == EXPECTED[name]["sha256"]


@everywhere
def test_a_frame_of_version_1_decodes_after_a_new_one_of_its_shape(device):
    stored = (GOLDEN / "lossless-float8.wlf").read_bytes()
    t = wl.decode(stored, device)
    for frame in (bytes(wl.encode(t)), stored):
        assert bytes_of(wl.decode_async(frame, device=device).result()) == bytes_of(t)


@everywhere
@pytest.mark.parametrize("path", sorted(GOLDEN.glob("refused/*.wlf")), ids=lambda path: path.stem)
def test_stored_faults_are_refused_by_name(path, device):
    with pytest.raises(wl.FormatError, match=path.stem):
        wl.decode(path.read_bytes(), device)


@pytest.mark.parametrize("name", EXPECTED)
def test_the_page_describes_stored_frames(name):
    frame = (GOLDEN / f"{name}.wlf").read_bytes()
    assert digest(reference_decoder.decode(frame)) == EXPECTED[name]["sha256"]


@everywhere
@pytest.mark.parametrize("name", FRESH)
def test_the_page_describes_new_frames(name, device):
    t, codec, axis = FRESH[name]
    frame = wl.encode(t.to(device), codec, channel_axis=axis)
    assert reference_decoder.decode(bytes(frame)) == bytes_of(wl.decode(frame))
