import json

import numpy as np
import pytest
from cli_inputs import INDEX, LFS_POINTER, flipped, normal, zip_of
from cli_runner import contents
from pack_records import read_records, write_records
from safetensors.numpy import load, save

FIRST = "model-00001-of-00002.safetensors"
SECOND = "model-00002-of-00002.safetensors"
TEXT = json.dumps(
    {"metadata": {"total_size": 1}, "weight_map": {"c": SECOND, "a": FIRST, "ids": FIRST}}, indent=2
)


@pytest.fixture
def model(cli):
    cli.write(f"model/{FIRST}", save({"a": normal(100, 64), "ids": np.arange(999)}))
    cli.write(f"model/{SECOND}", save({"c": normal(50, 64)}))
    return cli.write(f"model/{INDEX}", TEXT.encode()).parent


def assert_restores(cli, model, source):
    report = cli.json("pack", source, "packed")
    cli.run("unpack", "packed", "restored/")
    assert contents(cli.folder / "restored") == contents(model)
    return report


@pytest.mark.parametrize("source", ["model", "model/", f"model/{INDEX}"])
def test_shards_come_back(cli, model, source):
    report = assert_restores(cli, model, source)
    assert report["members"] == [INDEX, FIRST, SECOND]
    assert {t["name"]: t["member"] for t in report["tensors"]} == json.loads(TEXT)["weight_map"]
    assert report["bytes"] == sum(map(len, contents(model).values()))


def test_an_index_saved_on_windows_under_another_name(cli, model):
    (model / INDEX).unlink()
    text = "\ufeff\r\n" + TEXT.replace("\n", "\r\n")
    cli.write("model/diffusion_pytorch_model.safetensors.index.json", text.encode())
    assert len(assert_restores(cli, model, "model")["tensors"]) == 3


def test_files_may_be_links_as_in_a_download_cache(cli, model):
    for number, path in enumerate(list(model.iterdir())):
        path.symlink_to(path.rename(cli.folder / f"blob{number}"))
    assert assert_restores(cli, model, "model")["members"] == [INDEX, FIRST, SECOND]


@pytest.mark.usefixtures("model")
def test_integers_stay_exact(cli):
    cli.run("pack", "model", "packed", "--codec", "fixed:2")
    cli.run("unpack", "packed", "restored")
    np.testing.assert_array_equal(load(cli.read(f"restored/{FIRST}"))["ids"], np.arange(999))


def test_an_existing_folder_changes_only_once_all_is_well(cli, model):
    cli.run("pack", "model", "packed")
    cli.write("out/config.json", b"{}")
    cli.write(f"out/{FIRST}", save({"earlier": normal(9)}))
    cli.write("damaged", flipped(cli.read("packed"), -100))
    cli.fails("unpack", "damaged", "out", cause="checksum")
    cli.fails("unpack", "damaged", "new", cause="checksum")
    cli.run("unpack", "packed", "out")
    assert contents(cli.folder / "out") == {**contents(model), "config.json": b"{}"}


@pytest.mark.usefixtures("model")
def test_outputs_that_cannot_be_used(cli):
    cli.fails("pack", "model", f"model/{SECOND}", cause="same file", status=2)
    cli.run("pack", "model", "packed")
    cli.fails("unpack", "packed", f"model/{INDEX}", cause="into a folder", status=2)
    cli.write(f"out/{SECOND}/file", b"")
    cli.fails("unpack", "packed", "out", cause="not a regular file")


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (LFS_POINTER, "this is a Git LFS pointer"),
        (save({"c": normal(9)})[:-1], "the file is truncated"),
        (zip_of({"model/data.pkl": b""}), "this is a pickle"),
        (b"{}", "a shard must be a safetensors file"),
    ],
    ids=["LFS pointer", "cut", "pickle", "JSON"],
)
def test_a_broken_shard_is_named(cli, model, data, cause):
    (model / SECOND).write_bytes(data)
    cli.fails("pack", "model", "packed", cause=f"'{SECOND}': {cause}")


BROKEN = {
    "missing shard": (TEXT.replace(SECOND, "absent").encode(), "absent: No such file"),
    "parent": (TEXT.replace(SECOND, f"../model/{SECOND}").encode(), "not a plain file name"),
    "no name": (b'{"weight_map": {"a": 1}}', "no file name for 'a'"),
    "config": (b'{"hidden_size": 576}', "no weight_map"),
    "cut": (TEXT[:-3].encode(), "bad JSON"),
    "comment": (f"// ours\n{TEXT}".encode(), "bad JSON at byte 1"),
    "UTF-16": (TEXT.encode("utf-16"), "UTF-16"),
    "LFS pointer": (LFS_POINTER, f"'{INDEX}': this is a Git LFS pointer"),
}


@pytest.mark.parametrize(("data", "cause"), BROKEN.values(), ids=BROKEN)
def test_a_broken_index_is_refused(cli, model, data, cause):
    (model / INDEX).write_bytes(data)
    cli.fails("pack", "model", "packed", cause=cause)


def test_a_folder_of_shards_needs_no_index(cli, model):
    (model / INDEX).unlink()
    assert assert_restores(cli, model, "model")["members"] == [FIRST, SECOND]


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_model.safetensors"])
@pytest.mark.parametrize("others", [{}, {"config.json": b"{}"}])
def test_a_folder_with_one_file_comes_back_as_a_folder_or_a_file(cli, name, others):
    data = save({"a": normal(100, 64)})
    cli.write(f"model/{name}", data)
    for other, text in others.items():
        cli.write(f"model/{other}", text)
    assert cli.run("pack", "model", "packed").stderr == ""
    for source in ("model", "packed"):
        report = cli.json("inspect", source, "--verify")
        assert (report["members"], report["tensors"][0]["name"]) == (sorted([name, *others]), "a")
    for folder in ("new", "new", "new.safetensors/"):
        cli.run("unpack", "packed", folder)
        assert contents(cli.folder / folder) == {name: data} | others
    cli.write("empty", b"")
    for file in ("weights.safetensors", "empty"):
        cli.run("unpack", "packed", file)
        assert cli.read(file) == data
    assert cli.run("unpack", "packed", "/dev/stdout", encoding=None).stdout == data
    cli.fails("pack", "model", f"model/{name}", "--force", cause="same file", status=2)


def test_a_folder_must_have_weights(cli):
    cli.write("model/pytorch_model.bin", b"")
    cli.fails("pack", "model", "packed", cause="no safetensors file", status=2)
    cli.write("model/model.safetensors", LFS_POINTER)
    cli.fails("pack", "model", "packed", cause="'model.safetensors': this is a Git LFS pointer")


def test_the_name_of_a_folders_one_file_is_never_a_path(cli):
    cli.write("model/model.safetensors", save({"a": normal(9)}))
    cli.run("pack", "model", "packed")
    start, member, *rest = read_records(cli.read("packed"))
    member = member._replace(payload=member.payload[:8] + b"../outside")
    cli.write("packed", write_records([start, member, *rest]))
    cli.fails("unpack", "packed", "model", cause="not a plain file name")
