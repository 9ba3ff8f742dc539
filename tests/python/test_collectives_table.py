"""The two variables of collectives, and the table that timings give."""

import pytest

import widelane as wl
from widelane._wire import Wire
from widelane.distributed._bench import describe, fields_of
from widelane.distributed._contest import Results
from widelane.distributed._table import Setting, Table

KIB = 1024


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("", None),
        (" Lossless\r", "lossless"),
        ("auto", "lossless"),
        ("lossless,send", "lossless"),
        ("FIXED:6 , Send, all_gather,all_reduce,", "fixed:6,all_gather,send"),
    ],
)
def test_the_codecs_variable(text, wanted, monkeypatch):
    monkeypatch.setenv("WIDELANE_COLLECTIVES", text)
    wire = Wire.from_variable()
    assert (wire and str(wire)) == wanted


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("", "on", "unknown codec"),
        ("", "video:22", "cannot carry collectives"),
        ("", "fixed:6,gather", "'gather' is not an operation"),
        ("_TABLE", "fastest", "'fastest' is not one of nccl"),
        ("_TABLE", "sum=raw", "'sum' is not one of all_reduce"),
        ("_TABLE", "raw,2MiB", "rising sizes"),
        ("_TABLE", "raw,2\udcff,coded", "a size"),
        ("", "fixed\udcff", "unknown codec"),
        ("_TABLE", "raw,2MiB,coded,1MiB,nccl", "rising sizes"),
        ("_TABLE", "raw,big,coded", "a size"),
        ("_TABLE", "raw/coded", "two rows"),
    ],
)
def test_a_bad_value_is_refused_with_its_variable(name, text, message, monkeypatch):
    monkeypatch.setenv(f"WIDELANE_COLLECTIVES{name}", text)
    with pytest.raises(wl.Error, match=f"WIDELANE_COLLECTIVES{name}: .*{message}"):
        (Setting if name else Wire).from_variable()


TIMES = {
    8 * KIB: {"nccl": 40, "direct": 6, "raw": 30, "coded": 50},
    32 * KIB: {"nccl": 40, "direct": 39, "raw": 45, "coded": 50},
    128 * KIB: {"nccl": 90, "direct": 70, "raw": 60, "coded": 80},
    512 * KIB: {"nccl": 200, "raw": 100, "coded": 90},
}


def test_nccl_keeps_every_size_at_which_we_have_not_been_seen_to_win():
    measured = Results({"all_reduce": TIMES}).table()
    sizes = [1, 8 * KIB, 9 * KIB, 32 * KIB, 127 * KIB, 128 * KIB, 256 * KIB, 257 * KIB, 1 << 40]
    wanted = ["direct"] * 2 + ["nccl"] * 3 + ["raw"] * 2 + ["coded"] * 2
    for table in (measured, Table.parse(str(measured))):
        assert [table.way_for("all_reduce", size) for size in sizes] == wanted
        assert table.way_for("all_gather", 8 * KIB) == "nccl"
        assert not table.is_all_nccl


def test_nvlink_and_a_difference_in_results_leave_everything_to_nccl():
    fast = {size: times | {"nccl": 5} for size, times in TIMES.items()}
    assert Results({"all_reduce": fast}).table().is_all_nccl
    assert Results({"all_reduce": TIMES}, ["all_reduce of 8 KiB, raw"]).table().is_all_nccl


def test_the_benchmarks_report():
    seconds = {size: {way: t / 1e6 for way, t in times.items()} for size, times in TIMES.items()}
    results = [(Wire("fixed:6"), Results({"all_reduce": seconds}))]
    text = describe({"cards": ["A", "B"], "shares_a_card": False} | fields_of(results))
    assert text.splitlines()[3].split() == [
        "all_reduce",
        "8",
        "KiB",
        "40.0",
        "6.0",
        "30.0",
        "50.0",
        "6.67x",
    ]
    assert "WIDELANE_COLLECTIVES=fixed:6 WIDELANE_COLLECTIVES_TABLE=all_reduce=direct,8KiB," in text
