import json
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
from cli_runner import PROGRAM
from test_cli_plan import CONFIG

GOLDEN = Path(__file__).parents[1] / "golden" / "store"
TRACES = Path(__file__).resolve().parents[3] / "shared" / "data" / "traces"
BLOCK_MIB = 64


@pytest.fixture
def folder(cli):
    return Path(shutil.copytree(GOLDEN, cli.folder / "kv caché"))


def test_stats_verify_and_clear(cli, folder):
    def chunks(*options):
        return cli.json("store", "stats", f"disk:{folder}", *options)["tiers"][0]["chunks"]

    everything, of_acme = chunks(), chunks("--tenant", "acme")
    assert 0 < of_acme < everything == chunks("--model", "model") == len(list(folder.glob("*/*/*")))
    assert chunks("--model", "another") == 0
    assert "0 damaged" in cli.run("store", "verify", folder).stdout
    cli.run("store", "clear", folder, "--tenant", "acme")
    assert chunks() == everything - of_acme
    next(folder.glob("*/*/*")).write_bytes(b"spoiled")
    assert "1 damaged" in cli.run("store", "verify", folder, status=1).stdout
    assert cli.json("store", "clear", folder)["tiers"][0]["chunks"] == everything - of_acme - 1
    assert chunks() == 0


def test_damage_that_hides_a_models_name_is_counted(cli, folder):
    chunks = list(folder.glob("*/*/*"))
    for chunk in chunks:
        chunk.write_bytes(b"spoiled")
    said = cli.run("store", "verify", folder, "--model", "publisher/model", status=1).stdout
    assert f"{len(chunks)} damaged and 0 incomplete" in said


def test_what_is_no_store_is_refused_and_not_made(cli):
    cli.fails("store", "stats", "disk:typo", cause="no store in typo", status=2)
    cli.fails("store", "clear", "ram:1GiB", cause="belongs to the process", status=2)
    cli.fails(
        "store", "stats", "valkey://:hidden@127.0.0.1:1", cause="127.0.0.1:1: Connection refused"
    )


@pytest.mark.parametrize(
    "words",
    [
        "store URL",
        "store stat URL",
        "stor stats URL",
        "URL",
        "store stats --tier=URL",
        "store stats --json=URL",
        "store stats disk:kv,URL",
        "store stats --password=hidden redis://127.0.0.1:1",
        "store -a hidden stats",
        "store stats -ahidden",
        "store redis://:hidden",
        "store :hidden@127.0.0.1:1",
        "inspect URL",
        "replay URL --tier URL",
    ],
)
def test_no_slip_prints_a_password(cli, words):
    words = words.replace("URL", "redis://:hidden@127.0.0.1:1").split()
    result = subprocess.run([PROGRAM, *words], cwd=cli.folder, capture_output=True, check=False)
    assert result.returncode in (1, 2)
    assert b"hidden" not in result.stdout + result.stderr


def request(time, *blocks, tokens=None):
    return json.dumps(
        {"timestamp": time, "input_length": tokens or 512 * len(blocks), "hash_ids": blocks}
    )


def replay(cli, lines, *options):
    cli.write("config.json", json.dumps(CONFIG).encode())
    if not isinstance(lines, Path):
        lines = cli.write("trace", lines if isinstance(lines, bytes) else "\n".join(lines).encode())
    return cli.json("replay", lines, "--model", ".", *options)


TRACE = [request(0, 1, 2, 3), request(9000, 7, 8), request(18000, 1, 2, 4), request(27000, 5, 2, 3)]


def test_replay_reuses_prefixes_as_far_as_they_fit(cli):
    def reused(blocks):
        return replay(cli, TRACE, "--tier", f"ram:{blocks * BLOCK_MIB}MiB")["hit_rate"] * 11

    assert [reused(blocks) for blocks in (100, 4, 3, 2)] == pytest.approx([2, 2, 1, 0])


def test_replay_takes_files_as_people_have_them(cli):
    dressed = ("\r\n" + "\r\n\r\n".join(reversed(TRACE)) + "\r\n").encode("utf-8-sig")
    assert replay(cli, dressed, "--tier", "RAM:1 GiB") == replay(cli, TRACE, "--tier", "ram:1GiB")


def test_nodes_share_only_the_pool_and_a_slow_one_is_not_used(cli):
    together = [request(0, *range(40))] * 2 + [request(0, *range(41))]
    options = (
        "--nodes",
        "1000",
        "--tier",
        "ram:64MiB",
        "--tier",
        "pool:1TiB",
        "--plot",
        "plot.svg",
    )
    fast, slow = (replay(cli, together, *options, "--link", link) for link in ("400Gbps", "1Mbps"))
    assert fast["hit_rate"] == slow["hit_rate"] == pytest.approx(80 / 121, rel=1e-3)
    assert fast["hit_rate_by_tier"]["ram"] == 0
    assert fast["prefill_saved_share"] > 0.5 > slow["prefill_saved_share"] == 0
    assert slow["decisions"]["recompute"] == 2
    assert ElementTree.fromstring(cli.read("plot.svg")).tag.endswith("svg")


@pytest.mark.parametrize(
    ("name", "blocks", "everything", "lru"),
    [("conversation", 182_790, 0.374, 0.284), ("synthetic", 43_924, 0.651, 0.265)],
)
def test_the_published_traces(cli, name, blocks, everything, lru):
    if not TRACES.is_dir():
        pytest.skip("needs the published traces")

    def hit_rate(room, *options):
        tier = f"ram:{room * BLOCK_MIB}MiB"
        return replay(cli, TRACES / f"{name}_trace.jsonl", "--tier", tier, *options)["hit_rate"]

    assert round(hit_rate(blocks), 3) == everything
    plain = hit_rate(blocks // 10, "--policy", "lru")
    assert plain == pytest.approx(lru, rel=0.01)
    assert hit_rate(blocks // 10) > 1.04 * plain


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("{", "line 2 is not JSON"),
        ('{"timestamp": 1, "input_length": 5}', "line 2: hash_ids is missing"),
        (request(-1, 1), "timestamp"),
        (request(1, 1, 2, tokens=100), "--block-tokens"),
    ],
)
def test_a_broken_trace_names_its_line(cli, line, cause):
    cli.write("config.json", json.dumps(CONFIG).encode())
    cli.write("trace", f"{TRACE[0]}\n{line}\n".encode())
    cli.fails("replay", "trace", "--model", ".", "--tier", "ram:1GiB", cause=cause)
    cli.fails("replay", "trace", "--model", ".", "--tier", "ram:8", cause="--tier", status=2)
