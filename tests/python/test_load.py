"""wl.load, on packs of both versions and on the files that they are made from."""

import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from offloaded_weights import assert_same, pack

import widelane as wl

GOLDEN = Path(__file__).parents[1] / "golden/packs"


@pytest.fixture
def tensors():
    torch.manual_seed(0)
    return {
        "several frames": torch.randn(4100, 4200).bfloat16(),
        "eighth": torch.randn(300, 301).to(torch.float8_e4m3fn),
        "noise": torch.randint(256, (1_100_001,), dtype=torch.uint8),
        "ids é": torch.arange(7000),
        "scalar": torch.tensor(2.5),
        "empty": torch.zeros(0, 3),
    } | {f"bias.{i}": torch.randn(i + 1).half() for i in range(50)}


def saved(tensors, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(tensors, path)
    return path


@pytest.mark.parametrize("codec", [None, "lossless", "raw"])
def test_it_gives_what_safetensors_gives(tensors, tmp_path, device, codec):
    path = saved(tensors, tmp_path / "model.safetensors")
    found = wl.load(pack(path, "--codec", codec) if codec else str(path), device)
    assert found.keys() == tensors.keys()
    for name, tensor in tensors.items():
        assert found[name].device == device
        assert_same(found[name], tensor)


@pytest.mark.parametrize("name", ["raw", "lossless", "fixed"])
def test_packs_of_version_1(name, device):
    wanted = safetensors.torch.load_file(GOLDEN / f"{name}.safetensors")
    found = wl.load(GOLDEN / f"{name}.wl", device)
    assert found.keys() == wanted.keys()
    for key, tensor in wanted.items():
        assert_same(found[key], tensor)


@pytest.mark.parametrize("suffix", [".wl", ""])
def test_numpys_files_shards_and_folders(suffix, device):
    def load(name):
        path = (GOLDEN / name).with_suffix(suffix) if suffix else GOLDEN / name
        return {key: tensor.cpu() for key, tensor in wl.load(path, device).items()}

    for name in ("fortran.npy", "bounded.npy"):
        (array,) = load(name).values()
        np.testing.assert_array_equal(array, np.load(GOLDEN / name))
    np.testing.assert_array_equal(load("npz.npz")["é"], np.arange(5))
    assert sorted(load("shards")) == ["a", "b", "c"]
    assert sorted(load("folder")) == ["text/eighth", "text/ids", "vae/ids"]


def test_numpy_arrays_come_without_torch(run_python):
    script = f"import widelane; print(widelane.load({str(GOLDEN / 'shards.wl')!r})['a'].tolist())"
    assert run_python(script, hidden=["torch"]).stdout == "[0, 1, 2, 3, 4]\n"


def test_only_the_tensors_asked_for_are_read(tensors, tmp_path, device):
    path = pack(saved(tensors, tmp_path / "model.safetensors"))
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(b"damage")
    found = wl.load(path, device, names=["eighth", "bias.7"])
    assert list(found) == ["eighth", "bias.7"]
    assert_same(found["eighth"], tensors["eighth"])
    with pytest.raises(wl.FormatError, match=r"model.*the record at offset \d+: it is damaged"):
        wl.load(path, device)
    with pytest.raises(wl.Error, match="has no tensor 'absent'"):
        wl.load(path, names=["eighth", "absent"])
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(wl.FormatError, match="truncated"):
        wl.load(path, names=["eighth"])


@pytest.mark.parametrize("path", sorted(GOLDEN.glob("refused/*.wl")), ids=lambda path: path.stem)
def test_a_bad_pack_is_refused(path, device):
    with pytest.raises(wl.FormatError):
        wl.load(path, device)


def test_the_usual_one_of_a_folders_variants_is_taken(tmp_path):
    saved({"w": torch.ones(2).half()}, tmp_path / "model.fp16.safetensors")
    usual = saved({"w": torch.ones(2)}, tmp_path / "model-00001-of-00001.safetensors")
    assert wl.load(tmp_path)["w"].dtype == torch.float32
    usual.rename(tmp_path / "other.safetensors")
    with pytest.raises(wl.Error, match=r"both model\.fp16\.safetensors and other\.safetensors"):
        wl.load(tmp_path)


def test_a_type_that_is_only_carried_is_not_taken_for_another(tmp_path):
    np.savez(tmp_path / "dates.npz", when=np.array(["2026"], "M8[Y]"), count=np.arange(3))
    assert wl.load(tmp_path / "dates.npz", names=["count"])["count"].tolist() == [0, 1, 2]
    with pytest.raises(wl.Error, match=r"'when' has the type M8"):
        wl.load(tmp_path / "dates.npz")
