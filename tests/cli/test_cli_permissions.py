"""An output is open to the same people as its input."""

import json
import os
import stat
import struct

import pytest
from cli_inputs import INDEX, normal, npy_of, npz_of
from safetensors.numpy import save

FILES = {"npy": npy_of(normal(9)), "npz": npz_of({"a": normal(9)}), "st": save({"a": normal(9)})}
ACL = "system.posix_acl_access"


def mode_of(cli, name):
    return stat.S_IMODE((cli.folder / name).stat().st_mode)


@pytest.fixture
def model(cli):
    cli.write("model/a.safetensors", FILES["st"]).chmod(0o644)
    index = json.dumps({"weight_map": {"a": "a.safetensors"}}).encode()
    cli.write(f"model/{INDEX}", index).chmod(0o644)
    (cli.folder / "model").chmod(0o755)
    return cli.folder / "model"


@pytest.mark.parametrize("kind", FILES)
@pytest.mark.parametrize(("mode", "umask"), [(0o600, 0), (0o640, 0o22), (0o444, 0o77)])
def test_the_mode_survives_a_round_trip(cli, kind, mode, umask):
    cli.write("in", FILES[kind]).chmod(mode | stat.S_ISUID)
    (cli.folder / "link").symlink_to("in")
    cli.run("pack", "link", "packed", umask=umask)
    cli.run("unpack", "packed", "out", umask=umask)
    assert mode_of(cli, "packed") == mode_of(cli, "out") == mode


@pytest.mark.parametrize(("source", "earlier"), [(0o600, 0o666), (0o666, 0o600)])
def test_a_replaced_file_gets_the_stricter_mode(cli, model, source, earlier):
    for name in (INDEX, "a.safetensors"):
        (model / name).chmod(source)
    cli.write("packed", b"").chmod(earlier)
    cli.run("pack", "model", "packed")
    assert mode_of(cli, "packed") == 0o600

    (cli.folder / "packed").chmod(source)
    cli.write("out/a.safetensors", b"").chmod(earlier)
    (cli.folder / "out").chmod(0o775)
    cli.run("unpack", "packed", "out")
    assert (mode_of(cli, "out/a.safetensors"), mode_of(cli, "out")) == (0o600, 0o775)


@pytest.mark.parametrize(
    ("name", "mode", "files", "folder"),
    [
        (".", 0o755, 0o644, 0o755),
        (".", 0o700, 0o600, 0o700),
        (INDEX, 0o640, 0o640, 0o750),
        ("a.safetensors", 0o400, 0o400, 0o700),
    ],
)
def test_a_model_is_as_private_as_its_most_private_part(cli, model, name, mode, files, folder):
    (model / name).chmod(mode)
    cli.run("pack", "model", "packed", umask=0)
    cli.run("unpack", "packed", "out", umask=0)
    assert {mode_of(cli, path) for path in ("packed", f"out/{INDEX}", "out/a.safetensors")} == {
        files
    }
    assert mode_of(cli, "out") == folder


def test_the_group_is_kept_or_else_shut_out(cli, model):
    groups = {4242} if os.geteuid() == 0 else set(os.getgroups()) - {os.getegid()}
    if not groups:
        pytest.skip("needs a second group")
    shard, group = model / "a.safetensors", groups.pop()
    os.chown(shard, -1, group)
    shard.chmod(0o640)
    cli.run("pack", shard, "packed")
    assert ((cli.folder / "packed").stat().st_gid, mode_of(cli, "packed")) == (group, 0o640)
    cli.run("pack", "model", "mixed")
    assert mode_of(cli, "mixed") == 0o600


def test_an_access_control_list_is_kept(cli):
    # The ACL's entries: the owner, one more user, the group, the mask and the others. The mode
    # reads as 0640.
    entries = [(1, 6, -1), (2, 4, 4242), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(cli.write("in", FILES["npy"]), ACL, acl)
    except OSError:
        pytest.skip("needs a file system with access control lists")
    cli.run("pack", "in", "packed")
    assert os.getxattr(cli.folder / "packed", ACL) == acl
