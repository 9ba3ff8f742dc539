"""calibrate and evaluate up to where a model is needed. tests/python runs them on real ones."""

import os
import sys

import pytest

PYTHON = os.environ | {"WIDELANE_PYTHON": sys.executable}
CALIBRATE = ("calibrate", "--model", "./model", "--text", "text")
EVALUATE = ("evaluate", "--model", "./model", "--text", "text")


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (CALIBRATE, 2, "--out is required"),
        ((*CALIBRATE, "--out", "p", "--tp", "0"), 2, "--tp takes a whole number"),
        ((*CALIBRATE, "--out", "p", "--dtype", "int8"), 2, "--dtype takes"),
        ((*CALIBRATE, "--out", "old"), 1, "--force"),
        ((*CALIBRATE, "--out", "text", "--force"), 2, "would be overwritten"),
        ((*CALIBRATE, "--out", "nowhere/p"), 1, "cannot write nowhere/p"),
        ((*CALIBRATE, "--out", "old", "--force"), 1, "cannot load the model ./model"),
        (("calibrate", "--model", "./model", "--out", "p"), 1, "cannot load the model"),
        (("calibrate", "--model", "./model", "--out", "p", "--only-text"), 2, "needs --text"),
        ((*CALIBRATE, "old", "--out", "old", "--force"), 2, "would be overwritten"),
        ((*EVALUATE, "missing", "--codec", "raw"), 1, "cannot read the text missing"),
        (EVALUATE, 2, "--codec is required"),
        ((*EVALUATE, "--codec", "fixed:4", "calibrated:1"), 2, "needs a profile"),
        ((*EVALUATE, "--codec", "raw", "--plot", "x.gif"), 2, "--plot takes"),
        ((*EVALUATE, "--codec", "calibrated:1", "--profile", "old"), 1, "not a Widelane profile"),
        ((*EVALUATE, "--codec", "fixed:6", "--tp", "1"), 2, "from 2 to 8"),
        ((*EVALUATE, "--codec", "fixed:6", "--tp", "9"), 2, "from 2 to 8"),
        ((*EVALUATE, "--codec", "fixed:6", "--tp", "2", "--split", "1"), 2, "tp and split"),
        ((*EVALUATE, "--codec", "fixed:6", "--tp", "2", "--profile", "old"), 2, "used with tp"),
        ((*EVALUATE, "--codec", "calibrated:1", "--tp", "2"), 2, "calibrated:1 cannot carry"),
        ((*EVALUATE, "--codec", "video:22", "--tp", "2"), 2, "video:22 cannot carry"),
        (("pack", "text", "out", "--codec", "calibrated:1.5"), 2, "dump_cache"),
        (("bench", "text", "--codec", "calibrated:1.5"), 2, "dump_cache"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_lost(cli, arguments, status, message):
    cli.write("text", b"words")
    cli.write("old", b"kept")
    (cli.folder / "model").mkdir()
    result = cli.run(*arguments, status=status, env=PYTHON)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert sorted(path.name for path in cli.folder.iterdir()) == ["model", "old", "text"]
    assert (cli.read("text"), cli.read("old")) == (b"words", b"kept")


def test_without_python_or_torch_it_says_what_to_install(cli):
    arguments = (*CALIBRATE, "--out", "p")
    result = cli.run(*arguments, status=1, env={"WIDELANE_PYTHON": "/no/python"})
    assert "cannot run /no/python" in result.stderr
    cli.write("hiding/torch.py", b"raise ImportError('no torch here')")
    paths = os.pathsep.join([str(cli.folder / "hiding"), *sys.path])
    result = cli.run(*arguments, status=1, env=PYTHON | {"PYTHONPATH": paths})
    assert "widelane[transformers]" in result.stderr


def test_nothing_is_imported_from_the_current_folder(cli):
    cli.write("torch.py", b"open('imported', 'w')")
    result = cli.run(*CALIBRATE, "--out", "p", status=1, env=PYTHON)
    assert "cannot read the text" in result.stderr
    assert not (cli.folder / "imported").exists()
