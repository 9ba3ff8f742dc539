"""`widelane bench --report`: whole runs, and its handling of checks that go wrong."""

import getpass
import inspect
import json
import os
import pkgutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import report_fakes as fakes
import torch
from markdown_it import MarkdownIt

import widelane as wl
from widelane._report import bench_results, machine, video_back_end
from widelane._report.checks import codecs, models, transfers, video
from widelane._report.page import page
from widelane._report.results import Check, Failed, Outcome, Skipped, Status, Verdict
from widelane._report.runner import Runner
from widelane._report.schedule import Schedule, choose_pairs
from widelane._wire import Wire
from widelane.distributed import _bench
from widelane.distributed._connect import share_memory
from widelane.distributed._meeting import Meeting

HEADING = "## Widelane hardware report\n"


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    monkeypatch.setenv("WIDELANE_PYTHON", sys.executable)
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)


def statuses(report):
    return {(c["check"], *c["devices"]): c["status"] for c in report["checks"]}


def test_the_whole_report_on_the_cpu(cli):
    cli.write("widelane-report.md", HEADING.encode() + b"an earlier report")
    report = cli.json("bench", "--report", "--devices", "cpu")
    skipped = [c for c in report["checks"] if c["status"] != "passed"]
    assert {c["detail"] for c in skipped} == {"no GPU"}
    assert len(report["checks"]) - len(skipped) == 16
    text = cli.read("widelane-report.md").decode()
    assert text.startswith(HEADING)
    assert "No GPU was checked" in text
    assert "encoded by x265" in text
    assert "by NVENC" not in text
    for private in (socket.gethostname(), getpass.getuser(), str(cli.folder), sys.prefix):
        assert private not in text.split()
    assert "/" not in text.replace("GB/s", "")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_whole_report_with_one_gpu_as_both_ends(cli):
    report = cli.json("bench", "--report", "--devices", "0,0", "--out", "page.md")
    assert report["seconds"] < 300
    for check in report["checks"]:
        may_be_absent = check["check"].startswith(("NVENC", "NVDEC", "Peer-to-peer"))
        assert check["status"] == "passed" or may_be_absent, check
    assert statuses(report)["Collectives against NCCL", "cuda:0", "cuda:0"] == "passed"
    text = cli.read("page.md").decode()
    assert torch.cuda.get_device_name(0) in text
    assert str(torch.cuda.get_device_properties(0).uuid) not in text


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--out page.md", "--out needs --report"),
        ("--report notes.md", "does not take FILE"),
        ("--report --collectives", "does not take --collectives"),
        ("--report --devices 0,cpu", "cpu or a list of GPUs"),
        ("--report --devices 99", "cannot use cuda:99"),
        ("--report --out notes.md", "is not a hardware report"),
        ("--report --out link.md", "is a link"),
        ("--report --devices cpu --out absent/page.md", "cannot write"),
    ],
)
def test_bad_usage_changes_no_file(cli, options, cause):
    cli.write("notes.md", b"# My notes\n")
    (cli.folder / "link.md").symlink_to(cli.write("earlier.md", HEADING.encode()))
    cli.fails("bench", *options.split(), cause=cause, status=1 if "absent" in options else 2)


@pytest.fixture
def start_report(tmp_path):
    """Starts the Python side without torch, on a fake driver and a fake `widelane bench`."""
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libcuda.so.1"]
    program = tmp_path / "widelane"
    program.write_text(f"#!{sys.executable}\nimport report_fakes\nreport_fakes.bench()\n")
    program.chmod(0o755)
    (tmp_path / "temporary").mkdir()
    script = (
        "import signal, sys; sys.modules['torch'] = None\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "from widelane._report.command import main; sys.exit(main(*sys.argv))"
    )

    def start(devices, **environment):
        if devices != "cpu":
            subprocess.run(compiler, input=fakes.DRIVER, text=True, check=True)
            (tmp_path / "libnvidia-ml.so.1").symlink_to("libcuda.so.1")
        options = [f"--program={program}", f"--devices={devices}", "--out=page.md", "--json="]
        environment |= {"LD_LIBRARY_PATH": str(tmp_path), "TMPDIR": str(tmp_path / "temporary")}
        return subprocess.Popen(
            [sys.executable, "-c", script, *options],
            cwd=tmp_path,
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    return start


def test_three_cards_without_torch(start_report, tmp_path):
    process = start_report("0,1,2")
    output, terminal = process.communicate(timeout=60)
    assert process.returncode == 1, terminal
    report, text = json.loads(output), (tmp_path / "page.md").read_text()
    found = statuses(report)
    # The library itself cannot use the fake driver, so the checks of the video engines fail too.
    failed = [key[0] for key in found if found[key] == "failed"]
    assert failed == ["NVDEC: stored frames", "NVENC: self-test", "Moves, 1MiB"]
    assert found["Moves, 64MiB", "cuda:0", "cuda:1"] == "passed"
    assert found["Host transfers, 16MiB", "cuda:1"] == "passed"
    assert found["offload_weights", "cuda:0"] == "skipped"
    assert [key for key in found if "cuda:2" in key] == [("The driver opens the card", "cuda:2")]
    for wanted in (
        "torch is not installed",
        "not enough free memory",
        "580.1.2, CUDA 13.1",
        "| 8.9 | 24 | Gen 3 x4 | Gen 4 x16 |",
        "staged through the host: plain copy 20.0, lossless 30.0 (1.50x)",
        "**FAILED** | the process exited with status 1: ncclSystemError; out of memory",
    ):
        assert wanted in text
    for private in fakes.PRIVATE.values():
        assert private in terminal
        assert private not in text + output


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def wait_until(condition):
    deadline = time.monotonic() + 20
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_child_outlives_the_command(start_report, tmp_path, ending):
    pids = tmp_path / "pids"
    (tmp_path / "page.md").write_text(HEADING)
    process = start_report("cpu", PIDS=str(pids))
    wait_until(lambda: pids.exists() and pids.read_text())
    assert all(map(is_running, pids.read_text().split()))
    process.send_signal(ending)
    process.communicate(timeout=20)
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))
    assert (tmp_path / "page.md").read_text() == HEADING
    if ending != signal.SIGKILL:
        assert process.returncode == 130
        assert not list((tmp_path / "temporary").iterdir())


def run_fakes(runner, *names, **options):
    batch = {Check(str(i), ("cpu",)): f"report_fakes:{name}" for i, name in enumerate(names)}
    runner.run_functions(batch, **options)
    return [runner.outcomes[check] for check in batch]


def test_a_wrong_result_an_error_and_a_crash_each_become_a_row(capsys):
    names = ("passes", "is_absent", "passes", "is_wrong", "raises", "crashes", "passes")
    first, absent, second, wrong, error, crash, last = run_fakes(Runner("unused"), *names)
    assert first.status is last.status is Status.PASSED
    assert first.detail == second.detail != last.detail
    assert (absent.status, absent.detail) == (Status.SKIPPED, "no such engine")
    assert wrong.status is error.status is crash.status is Status.FAILED
    assert wrong.detail == "wrong bits in a tensor"
    assert error.detail.startswith("OSError at _report/worker.py:")
    assert error.detail.endswith(": ncclSystemError; out of memory")
    assert "signal 9" in crash.detail
    assert fakes.LEAKY_ERROR in capsys.readouterr().err


def test_a_hang_becomes_a_row_and_is_killed(tmp_path):
    pids = tmp_path / "pids"
    options = {"environment": {"PIDS": str(pids)}, "seconds": 3}
    hang, after = run_fakes(Runner("unused"), "hangs", "passes", **options)
    assert (hang.status, after.status) == (Status.FAILED, Status.PASSED)
    assert "no answer in 3 s" in hang.detail
    wait_until(lambda: not any(map(is_running, pids.read_text().split())))


def test_the_budget_ends_every_check(tmp_path):
    runner, late = Runner("unused", budget_seconds=0.3), Check("late", ("cpu",))
    run_fakes(runner, "hangs", "passes", environment={"PIDS": str(tmp_path / "pids")})
    runner.run_bench(late, [], bench_results.kernels)
    assert len(runner.outcomes) == 3
    assert all(
        o.status is Status.SKIPPED and "ran out" in o.detail for o in runner.outcomes.values()
    )


def test_text_stays_text_and_versions_lose_their_suffixes(monkeypatch):
    markup = "a | `b` <img src=x> [c](d) *e* _f_ ~~g~~ &amp; \\\n# h"
    monkeypatch.setattr("platform.release", lambda: "6.8.12-jkowalski")
    monkeypatch.setattr("importlib.metadata.version", lambda _: "2.11.0+jkowalski")
    check = {"check": "one", "devices": ["cpu"], "status": "failed", "detail": markup}
    host = machine.describe_host() | {"cpu": markup}
    text = page({"host": host, "uses_gpu": True, "cards": [], "checks": [check], "seconds": 1})
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(text)
    parts = [(part.type, part.content) for token in tokens for part in token.children or ()]
    assert {kind for kind, _ in parts} == {"text", "code_inline", "strong_open", "strong_close"}
    assert ("text", markup.replace("\n", "?")) in parts
    assert ("code_inline", "a ? ?b? <img src=x> [c](d) *e* _f_ ~~g~~ &amp; ??# h") in parts
    assert "| 6.8.12 |" in text
    assert "jkowalski" not in text


def outcome_of(judge, report):
    try:
        return judge(report)
    except Verdict as verdict:
        return verdict.outcome


@pytest.mark.parametrize("encoder", ["NVENC", "x265", "NVENC and x265"])
def test_software_never_passes_for_nvenc(encoder):
    report = fakes.bench_json(["cuda:0"], ["video:14"], encoder=encoder)
    outcome = outcome_of(bench_results.nvenc_in_software, report)
    assert outcome.status is (Status.PASSED if encoder == "NVENC" else Status.FAILED)


def test_the_engines_are_checked_only_where_software_cannot_stand_in():
    assert "encoded by x265" in video_back_end.encoder_self_test("cpu")
    with pytest.raises(Failed, match="software back end is loaded"):
        video_back_end.encoder_self_test("cuda:0")
    runner, check = Runner("unused"), Check("video", ("cpu",))
    function = f"{video_back_end.__name__}:stored_frames"
    runner.run_functions({check: function}, video_back_end.WITHOUT_SOFTWARE)
    assert runner.outcomes[check] == Outcome(Status.SKIPPED, "the FFmpeg module is not installed")


@pytest.mark.parametrize(
    ("obstacle", "raised"),
    [
        ("this GPU has no NVENC", Skipped),
        ("the driver's video library is missing or too old (/home/me/lib)", Skipped),
        ("NVENC could not open a session: status 8", wl.Error),
        ("NVENC failed its test, and is not used: a picture of 8 bits came back wrong", wl.Error),
    ],
)
def test_an_absent_engine_is_skipped_and_a_faulty_one_fails(monkeypatch, obstacle, raised):
    def fail(*_):
        raise wl.Error(f"{obstacle}; and the software video back end cannot be loaded")

    monkeypatch.setattr(video_back_end, "decode", fail)
    with pytest.raises(raised) as caught:
        video_back_end.encoder_self_test("cuda:0")
    assert raised is wl.Error or "/home" not in str(caught.value)


class PassingRunner(Runner):
    """Passes every check without running it, once it has found the check's function."""

    def run_functions(self, functions, environment=None):
        for check, function in functions.items():
            inspect.signature(pkgutil.resolve_name(function)).bind(*check.devices)
            assert ("video" in function) == (environment == video_back_end.WITHOUT_SOFTWARE)
            model = "5090" if check.devices == ("cuda:3",) else "4090"
            self.outcomes[check] = Outcome(Status.PASSED, "", {"model": model})

    def run_bench(self, check, *_):
        self.outcomes[check] = Outcome(Status.PASSED, "")


def test_the_schedule_for_eight_cards_of_two_models():
    runner, cards = PassingRunner("unused"), [f"cuda:{index}" for index in range(8)]
    Schedule(runner).run(cards)

    def places(title):
        return [check.place for check in runner.outcomes if title in check.title]

    for title in ("offload_weights", "live pictures", "decoded in software"):
        assert places(title) == ["cuda:0", "cuda:3"]
    assert set(places("ost transfers")) == set(cards)
    for title in ("attach", "Moves, 64MiB", "Peer-to-peer"):
        assert places(title) == [f"cuda:0, cuda:{other}" for other in (1, 7, 3)]
    assert places("Collectives") == ["cuda:0, cuda:1", ", ".join(cards)]


@pytest.mark.parametrize(
    ("peer", "status"),
    [("used", "passed"), ("slower", "passed"), ("unavailable", "skipped"), ("corrupts", "failed")],
)
def test_the_peer_paths_verdict(peer, status):
    report = fakes.bench_json(["cuda:0", "cuda:1"], ["lossless"], peer)
    assert outcome_of(bench_results.peer_path, report).status == status


@pytest.mark.parametrize(
    ("change", "wanted"),
    [
        ({}, "all_reduce 2.00x"),
        ({"differences": ["broadcast of 8 KiB, raw"]}, "differ from NCCL's in broadcast"),
        ({"sum_error": 0.2}, "has an error of 20.00%"),
        ({"sends_are_exact": False}, "arrived changed"),
    ],
)
def test_the_collectives_verdict(change, wanted):
    row = {"operation": "all_reduce", "bytes": 8192, "seconds": {"nccl": 4e-5, "raw": 2e-5}}
    codec = {"codec": "fixed:6", "differences": [], "sum_error": 0.025, "times": [row]} | change
    report = {"shares_a_card": False, "sends_are_exact": True, "codecs": [codec]} | change
    outcome = outcome_of(bench_results.collectives, report)
    assert wanted in outcome.detail
    assert outcome.status is (Status.FAILED if change else Status.PASSED)


def test_sums_and_sends_are_compared_with_the_cpus_values():
    store, cpu = torch.distributed.HashStore(), torch.device("cpu")

    def rank(number):
        meeting = Meeting(store, "test", number, 2, 30)
        communicator = share_memory(meeting)
        wires = Wire.of("lossless"), Wire.of("fixed:6")
        errors = [_bench.sum_error(meeting, communicator, wire, cpu) for wire in wires]
        return (*errors, _bench.sends_are_exact(meeting, communicator, cpu))

    with ThreadPoolExecutor(2) as pool:
        ((exact, lossy, are_exact),) = set(pool.map(rank, range(2)))
    assert 0 < exact < 2**-8 < 0.02 < lossy < 0.03
    assert are_exact


def test_eight_cards_make_at_most_three_pairs():
    cards = [f"cuda:{index}" for index in range(8)]
    alike = dict.fromkeys(cards, "4090")
    assert choose_pairs(cards, alike) == [("cuda:0", "cuda:1"), ("cuda:0", "cuda:7")]
    assert choose_pairs(cards, alike | {"cuda:4": "5090"})[2] == ("cuda:0", "cuda:4")
    assert len(choose_pairs(cards, {card: card for card in cards})) == 3
    assert choose_pairs(["cuda:0"] * 2, alike) == [("cuda:0", "cuda:0")]


@pytest.mark.parametrize(
    ("module", "check"),
    [
        (codecs, codecs.lossless_floats),
        (codecs, codecs.fixed),
        (codecs, codecs.bounded),
        (transfers, transfers.between_devices),
        (video_back_end, video_back_end.stored_frames),
        (video, video.tensors),
    ],
)
def test_a_check_notices_wrong_values(monkeypatch, module, check):
    monkeypatch.setattr(
        module, "decode", lambda *arguments: wl.decode(*arguments[:2], "torch").roll(7)
    )
    with pytest.raises(Failed):
        check("cpu")


def test_the_check_of_weights_notices_a_changed_model(monkeypatch):
    def offload_lossily(model, budget, _, device):
        return wl.torch.offload_weights(model, budget, "fixed:8", device=device)

    monkeypatch.setattr(models, "offload_weights", offload_lossily)
    with pytest.raises(Failed, match="wrong bits"):
        models.offloaded_weights("cpu")
