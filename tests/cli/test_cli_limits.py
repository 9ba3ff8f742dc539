"""Past each limit of docs/limits.md, an input is refused before memory is spent on it."""

import json
import resource
import struct

import pytest
from cli_inputs import npy_with_header, safetensors_of, zip_of

PLAN = ("plan", "fetch", "--tokens", "8k", "--link", "10Gbps")
CONFIG = {
    "model_type": "llama",
    "intermediate_size": 128,
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "vocab_size": 99,
}
READERS = {
    "tensors": ("inspect", "input"),
    "index": ("inspect", "model.safetensors.index.json"),
    "config": (*PLAN, "--gpu", "H100", "--model", "input"),
    "machine": (*PLAN, "--model", "config.json", "--machine", "input"),
    "trace": ("replay", "input", "--model", "config.json", "--gpu", "H100", "--tier", "ram:1GiB"),
}
DEEP = b'{"a":' * 1_000_000
GIB = 1 << 30


def one_tensor(shape):
    return safetensors_of({"t": {"dtype": "U8", "shape": shape, "data_offsets": [0, 1]}}, b"x")


# Each case has a reader, the first bytes of its input, the input's length if it is longer than
# those, and the text that the error must contain.
CASES = {
    "safetensors header": ("tensors", struct.pack("<Q", GIB) + b"{", GIB + 8, "100"),
    "safetensors nesting": ("tensors", safetensors_of(DEEP), 0, "32"),
    "dimensions": ("tensors", one_tensor([1] * 65), 0, "64"),
    "elements": ("tensors", one_tensor([1 << 20, 1 << 21]), 0, "2^40"),
    "shard index": ("index", b'{"weight_map": {', GIB, "100"),
    "npy header": (
        "tensors",
        b"\x93NUMPY\2\0" + struct.pack("<I", GIB) + b"{",
        GIB + 12,
        "1048576",
    ),
    "npy nesting": ("tensors", npy_with_header("{'descr': " + "[" * 60_000), 0, "32"),
    "member's name": ("tensors", zip_of({"x" * 5000: b""}), 0, "4096"),
    "config": ("config", b"{", GIB, "16 MiB"),
    "config nesting": ("config", DEEP, 0, "32"),
    "nesting behind a comment": ("config", b'/* 24" */' + DEEP, 0, "32"),
    "layers": ("config", json.dumps(CONFIG | {"num_hidden_layers": 10**9}).encode(), 0, "4096"),
    "machine": ("machine", b"{", GIB, "16 MiB"),
    "machine nesting": ("machine", DEEP, 0, "32"),
    "trace": ("trace", b"{", 2 * GIB, "1 GiB"),
    "trace nesting": ("trace", DEEP, 0, "32"),
}


def cap_memory():
    resource.setrlimit(resource.RLIMIT_DATA, (128 << 20, 128 << 20))


@pytest.mark.parametrize("case", CASES)
def test_the_refusal_names_the_limit(cli, case):
    reader, start, length, limit = CASES[case]
    cli.write("config.json", json.dumps(CONFIG).encode())
    with cli.write(READERS[reader][1] if reader == "index" else "input", start).open("ab") as file:
        file.truncate(max(length, len(start)))
    assert limit in cli.run(*READERS[reader], status=1, preexec_fn=cap_memory).stderr
