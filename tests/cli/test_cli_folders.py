"""Packs of a whole model's folder."""

import os
import stat

import pytest
from cli_inputs import LFS_POINTER, flipped, normal
from pack_records import MEMBER, read_records, write_records
from safetensors.numpy import save

FILES = {
    "model_index.json": b"{}",
    "empty": b"",
    "tokenizer/vocab é.txt": b"word\n" * 5000,
    "transformer/config.json": b'{"layers": 2}',
    "transformer/diffusion_pytorch_model.safetensors": save({"w": normal(100, 64)}),
    "vae/deep/er/model.safetensors": save({"w": normal(50, 64)}),
}


def tree(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


@pytest.fixture
def model(cli):
    for name, data in FILES.items():
        cli.write(f"model/{name}", data)
    return cli.folder / "model"


@pytest.mark.usefixtures("model")
def test_every_file_comes_back(cli):
    report = cli.json("pack", "model", "packed")
    assert (report["container"], report["members"]) == ("folder", sorted(FILES))
    assert [t["member"] for t in report["tensors"]] == list(FILES)[-2:]
    assert report["packed_bytes"] < report["bytes"] == sum(map(len, FILES.values()))
    assert cli.json("inspect", "packed", "--verify")["members"] == sorted(FILES)
    for _ in range(2):
        cli.run("unpack", "packed", "restored")
        assert tree(cli.folder / "restored") == FILES


def test_what_is_left_out(cli, model):
    cli.write("model/.git/config", b"secret")
    cli.write("model/vae/.env", b"secret")
    for _ in range(2):
        assert cli.run("pack", "model", "model/packed").stderr == ""
    os.mkfifo(model / "pipe")
    (model / "vae/loop").symlink_to(model)
    (model / "vae/broken").symlink_to("nowhere")
    assert "leaves out 'pipe' and 2 more" in cli.run("pack", "model", "model/packed").stderr
    assert cli.json("inspect", "model/packed")["members"] == sorted(FILES)


def test_an_edited_file_is_not_replaced_without_force(cli, model):
    cli.run("pack", "model", "packed")
    cli.write("model/transformer/config.json", b'{"layers": 3}')
    (model / "vae").rename(cli.folder / "moved")
    cli.fails("unpack", "packed", "model", cause="not the same as the pack's", status=2)
    cli.write("damaged", flipped(cli.read("packed"), -100))
    cli.fails("unpack", "damaged", "model", "--force", cause="checksum")
    cli.run("unpack", "packed", "model", "--force")
    assert tree(model) == FILES


@pytest.mark.usefixtures("model")
def test_a_file_where_a_subfolder_must_go(cli):
    cli.run("pack", "model", "packed")
    cli.write("out/vae", b"mine")
    cli.fails("unpack", "packed", "out", "--force", cause="vae: it is not a folder")


def test_a_private_subfolder_makes_all_private(cli, model):
    (model / "vae").chmod(0o700)
    cli.run("pack", "model", "packed")
    cli.run("unpack", "packed", "restored")
    for path in (cli.folder / "packed", *(cli.folder / "restored").rglob("*")):
        assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0, path


def test_broken_weights_and_deep_folders_are_named(cli):
    cli.write("model/unet/model.safetensors", LFS_POINTER)
    cli.fails(
        "pack", "model", "packed", cause="'unet/model.safetensors': this is a Git LFS pointer"
    )
    cli.write(f"deep/{'a/' * 16}model.safetensors", save({}))
    cli.fails("pack", "deep", "packed", cause="levels of folders")


@pytest.mark.usefixtures("model")
@pytest.mark.parametrize("name", [b"../x", b"/tmp/x", b"a/../../x", b"a//x", b".git/x", b"a/", b""])
def test_a_name_never_leaves_the_folder(cli, name):
    cli.run("pack", "model", "packed")
    records = read_records(cli.read("packed"))
    assert records[1].type == MEMBER
    records[1] = records[1]._replace(payload=records[1].payload[:8] + name)
    cli.write("packed", write_records(records, version=2))
    cli.fails("unpack", "packed", "out", cause="not the path of a visible file")
