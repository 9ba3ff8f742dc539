"""The readers that are written in Python, each with its seeds and a way to mutate them."""

import contextlib
import functools
import json
import random
import resource
import struct
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import hybrids
import torch
import transformers as tf

import widelane as wl
import widelane.transformers as wt
from widelane import _native
from widelane.distributed._table import Table
from widelane.transformers._dump_file import DumpWriter, read_dump
from widelane.transformers._identity import Identity

GOLDEN = Path(__file__).parents[1] / "golden/kv"
MOST_GROWTH_KIB = 256 << 10
ODD_VALUES = [
    *(None, True, "", "keys", "hybrid", "indexed", "dummy", "int8", "Tensor", [], {}, [[]], 0.5),
    *(float("inf"), float("nan"), -1, 0, 1, 2, 3, 65, 1 << 16, 1 << 22, 1 << 31, 1 << 63, 10**400),
]


@dataclass(frozen=True)
class Parser:
    seeds: Callable[[], list[bytes]]
    #: Goes as far as a user's call would. It may raise a widelane.Error, and nothing else.
    read: Callable[[bytes], object]
    #: Takes an input, a source of randomness, and a function that changes bytes blindly.
    mutate: Callable[[bytes, random.Random, Callable[[bytes], bytes]], bytes]

    def accepts(self, data):
        """Raises if the reader lets a foreign exception out, or takes much memory to refuse."""
        # Linux can reset the peak, so that an earlier and higher one does not hide this input's.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        before = _peak_kib()
        try:
            self.read(data)
        except wl.OutOfMemoryError:
            raise
        except wl.Error:
            assert _peak_kib() - before < MOST_GROWTH_KIB, "a refused input took much memory"
            return False
        return True


def _peak_kib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@functools.cache
def _models():
    """An attention model and a hybrid one, each with its fingerprint."""
    golden = tf.AutoModelForCausalLM.from_pretrained(GOLDEN / "model", dtype=torch.float32)
    return [(Identity(m).fingerprint, m) for m in (golden, hybrids.model_of("qwen3_5_text"))]


@functools.cache
def _profiles():
    return [wl.Profile(path) for path in sorted(GOLDEN.glob("*.profile"))]


def _named_in(data, pairs):
    """The value whose fingerprint the dump names, or else the first."""
    return next((value for name, value in pairs if name.encode() in data), pairs[0][1])


def load_dump(data):
    profile = _named_in(data, [(each.fingerprint, each) for each in _profiles()])
    # load_cache's decorator turns any exception into an Error, which would hide the findings.
    return wt.load_cache.__wrapped__(data, _named_in(data, _models()), profile=profile)


def sealed(version, text, frames):
    """A dump with this description, and the right length and checksum for it."""
    head = struct.pack("<4sII", b"WLNC", version, len(text)) + text
    return head + struct.pack("<Q", _native.checksum(memoryview(head))) + frames


def split(dump):
    """The inverse of `sealed`."""
    version, length = struct.unpack_from("<II", dump, 4)
    return version, dump[12 : 12 + length], dump[20 + length :]


def _dumps():
    model, ids = _models()[1][1], torch.arange(3, 15).view(2, 6)
    with torch.no_grad():
        hybrid = wt.dump_cache(model(ids, use_cache=True).past_key_values, model, ids)
    dumps = [*(path.read_bytes() for path in sorted(GOLDEN.glob("*.dump"))), hybrid]
    # Checking a witness takes a forward pass, so only the first seed keeps its own.
    return [(GOLDEN / "v2-fixed-4.dump").read_bytes(), *map(_without_witness, dumps)]


def _without_witness(dump):
    version, text, frames = split(dump)
    return sealed(version, json.dumps(json.loads(text) | {"witness": None}).encode(), frames)


def _places_in(node):
    """Every (container, key) of a JSON tree."""
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from _places_in(node[key])


def _mutate_tree(description, rng):
    places = list(_places_in(description))
    (holder, key), (other, other_key) = rng.choice(places), rng.choice(places)
    old, odd = holder[key], json.loads(json.dumps(rng.choice(ODD_VALUES)))
    match rng.randrange(6):
        case 0:
            del holder[key]
        case 1:
            holder[key] = json.loads(json.dumps(other[other_key]))
        case 2 if isinstance(holder, list):
            holder.insert(key, old)
        case 2 if isinstance(other_key, str):
            holder[other_key] = holder.pop(key)
        case 3 if isinstance(old, int):
            # A size is repeated across the description, and may only be believed if all agree.
            for each, at in places:
                if each[at] == old and rng.random() < 0.9:
                    each[at] = odd
        case _:
            holder[key] = odd


def _mutate_dump(dump, rng, mutate_bytes):
    """Mostly repairs the checksums, so that a change reaches the code behind them."""
    with contextlib.suppress(wl.Error, LookupError, struct.error):
        version, text, rest = split(dump)
        _, description, frames = read_dump(dump)
        match rng.randrange(10):
            case 0:
                return mutate_bytes(dump)
            case 1 | 2:
                return sealed(version, mutate_bytes(text), rest)
            case 3:
                writer, chosen = DumpWriter(), rng.choice(frames)
                for frame in frames:
                    writer.add(memoryview(mutate_bytes(bytes(frame))) if frame is chosen else frame)
                return sealed(version, *split(writer.finish(description))[1:])
            case _:
                # The list of frames is long, and a change to it is nearly always refused at once.
                spared = {"frames": description.pop("frames")} if rng.random() < 0.9 else {}
                _mutate_tree(description, rng)
                return sealed(version, json.dumps(description | spared).encode(), rest)
    return mutate_bytes(dump)


def _read_table(data):
    table = Table.parse(data.decode(errors="surrogateescape"))
    table.way_for("all_reduce", 1 << 20)
    # Ranks compare their tables as text, and users copy that text into the variable.
    try:
        again = Table.parse(str(table))
    except wl.Error as cause:
        raise AssertionError(f"{table} cannot be read back") from cause
    assert again.rows == table.rows
    assert again.row_for("") == table.row_for("")


PARSERS = {
    "dump": Parser(_dumps, load_dump, _mutate_dump),
    "table": Parser(
        lambda: [b"all_reduce=direct,256KiB,raw,1.5MB,coded/all_gather=widelane/nccl", b"raw"],
        _read_table,
        lambda data, rng, mutate_bytes: mutate_bytes(data),
    ),
}
