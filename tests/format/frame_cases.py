"""Small tensors that between them reach every part of the frame format.

`python frame_cases.py FOLDER` writes them as golden frames. Those in tests/golden/frames stand for
frames that users have stored, so add to them and never replace them.
"""

import hashlib
import json
import struct
import sys
from pathlib import Path

import torch
from reference_decoder import checksum

import widelane as wl


def cases(seed):
    """Returns, by name: a tensor, a codec and a channel axis."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        values, spread, mean = (
            torch.randn(s, generator=generator, dtype=torch.float64)
            for s in (shape, shape[-1], shape[-1])
        )
        return (values + mean) * (spread / 2).exp()

    def spoilt(t):
        specials = torch.tensor([float("nan"), float("inf"), -0.0, 1e-39, -3e4], dtype=t.dtype)
        t.view(-1)[-500::100] = specials
        return t

    zero_signs = normal(20, 64).half()
    lossless = {
        "bfloat16": spoilt(normal(130, 64).bfloat16()),
        "float16": spoilt(normal(1001).half()),
        "float32": spoilt(normal(9, 64).float()),
        "float64": spoilt(normal(1500)),
        "dropped-bits": normal(700).half().double(),
        "float16-dropped-bits": normal(900).bfloat16().half(),
        "sparse": normal(1500).relu().bfloat16(),
        "sparse-negative-zeros": zero_signs * (zero_signs.abs() > 1),
        "complex": torch.view_as_complex(normal(500, 2).float()),
        "planes": (normal(600) * 300).int().abs(),
        "float8": normal(3000).to(torch.float8_e4m3fn),
        "constant-bands-and-groups": torch.arange(2.0).view(2, 1, 1).expand(2, 600, 128) + 0.5,
        "merged-groups-and-fold": (normal(8, 65, 3) > 2).repeat(1, 17, 1),
        "scalar": torch.tensor(7),
        "empty": torch.zeros(3, 0),
    }
    made = {f"lossless-{name}": (t, "lossless", -1) for name, t in lossless.items()}
    made["lossless-channel-axis"] = (
        normal(1, 12, 12, 64).relu().bfloat16().movedim(-1, 1),
        "lossless",
        1,
    )
    made["raw"] = (torch.arange(16391).to(torch.uint8), "raw", -1)
    made["fixed-by-channel"] = (spoilt(normal(2, 65, 64).bfloat16()), "fixed:4", -1)
    made["fixed-one-row-each"] = (normal(70, 1, 63).half(), "fixed:3", -1)
    made["fixed-channel-axis"] = (normal(1, 64, 8, 9).float(), "fixed:2", 1)
    for bits in range(2, 9):
        dtype = (torch.float32, torch.float16, torch.bfloat16)[bits % 3]
        made[f"fixed-{bits}"] = (
            spoilt(normal(2100 if bits == 2 else 600).to(dtype)),
            f"fixed:{bits}",
            -1,
        )
    made |= panel_cases(generator) | video_cases(generator)
    raw_strings = normal(70, 64).relu().half()
    raw_strings[:, 6:8] = (
        torch.randint(-(2**15), 2**15, (70, 2), generator=generator).short().view(torch.half)
    )
    made["lossless-raw-strings"] = (raw_strings, "lossless", -1)
    made["lossless-short-bands"] = (normal(260, 64).relu().bfloat16().float(), "lossless", -1)
    made["lossless-last-of-short-tiles"] = (torch.ones(2**14, 64).half(), "lossless", -1)
    tall = torch.cat([normal(400, 64).relu(), torch.zeros(2**14 - 399, 64)]).bfloat16()
    made["lossless-first-of-tall-tiles"] = (tall, "lossless", -1)
    eighths = normal(41_003).to(torch.float8_e5m2)
    lane = eighths.view(torch.uint8)[:8192].view(64, 128)[:, 8:12]
    lane[:] = torch.randint(256, lane.shape, generator=generator)
    made["lossless-float8-prefix-codes"] = (eighths, "lossless", -1)
    stored = torch.randint(256, (77,), generator=generator)
    ends = torch.cat([torch.full((2**20,), 56), stored]).byte().view(torch.float8_e4m3fnuz)
    made["lossless-float8-constant-and-stored"] = (ends, "lossless", -1)
    return made


def panel_cases(generator):
    def noise(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    def field(*shape):
        values = noise(*shape)
        for axis in range(len(shape)):
            values = values.cumsum(axis)
        return values

    gaps = field(20, 70).float()
    gaps[3, 5:9], gaps[7, 7], gaps[9, 1], gaps[11, 2] = torch.nan, -torch.inf, -1e30, 3e20
    ends = torch.tensor([-(2**63), 2**63 - 1]).repeat_interleave(300)
    slopes = torch.arange(40.0)[:, None] * torch.arange(900.0)
    lossless = {
        "picture": (field(20, 40, 1) + noise(20, 40, 3) + 128).clamp(0, 255).byte(),
        "tiles": slopes.int(),
        "stored": (noise(17, 18, 2) * 1e9).long().to(torch.uint8),
        "byte-planes": (noise(20, 50) > 0).short() * 21845,
        "timestamps": (field(700) * 1e3).long() + 10**10 * torch.arange(700),
    }
    bounded = {
        "series": (field(1000).cumsum(0), 1e-3),
        "columns": ((field(150, 1) + noise(150, 7) / 9).float(), 0.01),
        "volume": ((field(6, 16, 35) * 9).short(), 3),
        "gaps": (gaps, 0.05),
        "float16": (field(30, 30).half(), 0.004),
        "bfloat16": (field(2, 3, 16, 16).bfloat16(), 0.3),
        "float8": (field(900).to(torch.float8_e4m3fn), 1),
        "wide": (field(600), 1e-14),
        "exact": (field(900).cumsum(0).float(), 0),
        "whole-numbers": (field(25, 25).round().float(), 1),
        "ends": (ends - ends.sign() * (noise(600).abs() * 50).long(), 20),
        "clamped": ((noise(40, 40) * 200).clamp(0, 255).byte(), 50),
        "constant": (noise(40, 40).float(), 100),
        "empty": (torch.zeros(0, 4), 1),
    }
    made = {f"lossless-panels-{name}": (t, "lossless", -1) for name, t in lossless.items()}
    made["lossless-panels-channel-axis"] = (field(3, 20, 20).to(torch.int8), "lossless", 0)
    return made | {f"bounded-{name}": (t, f"bounded:{e}", -1) for name, (t, e) in bounded.items()}


def video_cases(generator):
    def noise(*shape):
        return torch.randn(shape, generator=generator)

    def scene(*shape):
        return noise(*shape).cumsum(1).cumsum(2).div(20).sin()

    tokens = noise(2, 70, 64) * noise(64).exp()
    tokens[1, 30, 5], tokens[1, 40, 6] = 1e4, torch.nan
    depths = scene(2, 33, 70, 1)
    depths[1, 5, 66] = torch.inf
    made = {
        "tiles": (tokens.bfloat16(), 26, -1),
        "tiles-flat": (noise(1001), 8, -1),
        "tiles-integers": ((noise(9, 20) * 90).short(), 0, -1),
        "tiles-all-exact": (noise(70).half(), 51, -1),
        "empty": (torch.zeros(0, 3), 22, -1),
        "colour": ((scene(1, 41, 151, 3).expand(6, -1, -1, -1) * 200).clamp(0, 255).byte(), 32, -1),
        "planar": ((scene(3, 32, 40) * 99).to(torch.int8), 30, -1),
        "scan": ((scene(3 + 1, 32, 32) * 3000).short(), 30, -1),
        "gaps": (depths, 30, -1),
        "four-channels": (scene(1, 32, 32, 4).half().movedim(-1, 1), 30, 1),
    }
    return {f"video-{name}": (t, f"video:{qp}", axis) for name, (t, qp, axis) in made.items()}


def bytes_of(t):
    return t.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()


def refused(frame):
    """Returns, by a word that the error must contain, variants of a frame of one coded chunk."""

    def changed(at, byte, resealed=False):
        data = bytearray(frame)
        data[at] = byte
        if resealed:
            seed = checksum(bytes(data[:24]), 0, 0)
            struct.pack_into("<Q", data, 24, seed)
            struct.pack_into("<Q", data, 40, checksum(bytes(data[48:]), seed, 0))
        return bytes(data)

    return {
        "WLNF": changed(0, 0),
        "version": changed(4, 255, True),
        "unknown": changed(6, 200, True),
        "shortest": changed(20, 1, True),
        "header": changed(11, 3),
        "index": changed(32, frame[32] ^ 1),
        "checksum": changed(100, frame[100] ^ 1),
        "rules": changed(48, 9, True),
        "truncated": frame[:-16],
        "followed": frame + b"\0",
    }


def write(folder):
    (folder / "refused").mkdir(parents=True)
    expected = {}
    for name, (t, codec, axis) in cases(0).items():
        frame = wl.encode(t, codec, channel_axis=axis)
        (folder / f"{name}.wlf").write_bytes(bytes(frame))
        digest = hashlib.sha256(bytes_of(wl.decode(frame) if ":" in codec else t)).hexdigest()
        expected[name] = {
            "dtype": str(t.dtype).removeprefix("torch."),
            "shape": t.shape,
            "sha256": digest,
        }
    lines = (f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in expected.items())
    (folder / "expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for word, data in refused((folder / "lossless-float16.wlf").read_bytes()).items():
        (folder / "refused" / f"{word}.wlf").write_bytes(data)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
