"""What packs take, on disk and in memory."""

import resource
from pathlib import Path

import numpy as np
import pytest
from cli_inputs import entry, members_of, noise, normal, npz_of, safetensors_of, sparse_safetensors

TENSORS = Path(__file__).resolve().parents[3] / "shared" / "data" / "tensors"
FIXED_HEADER = 256

# For each data set: the ratio that is promised, and the better ratio of zstd -3 and nvCOMP's ANS.
RATIOS = {
    "kv-smollm2": (1.50, 1.46),
    "hidden-smollm2": (1.48, 1.46),
    "features-resnet50": (2.4, 2.25),
    "kv-gpt2": (1, 1.15),
    "hidden-vit": (1, 1.16),
    "weights-smollm2": (1, 1.50),
    "gradients-smollm2": (1, 1.19),
}


def real(name):
    if not TENSORS.is_dir():
        pytest.skip(f"needs real tensors in {TENSORS}")
    return TENSORS / f"{name}.safetensors"


@pytest.mark.parametrize("name", RATIOS)
def test_lossless_ratio_of_real_tensors(cli, name):
    promised, peer = RATIOS[name]
    assert cli.restores(real(name).read_bytes())["ratio"] >= max(promised, 0.99 * peer)


@pytest.mark.parametrize("bits", range(2, 9))
@pytest.mark.parametrize("name", ["kv-smollm2", "hidden-smollm2"])
def test_fixed_size_of_real_tensors(cli, name, bits):
    report = cli.json("pack", real(name), "packed", "--codec", f"fixed:{bits}")
    values = sum(np.prod(tensor["shape"]) for tensor in report["tensors"])
    assert 8 * len(cli.read("packed")) / values <= bits + 0.6


@pytest.mark.parametrize("codec", ["lossless", "raw"])
@pytest.mark.parametrize(("dtype", "width"), [("U8", 1), ("BF16", 2), ("F32", 4)])
@pytest.mark.parametrize(("count", "size"), [(1, 0), (1, 4), (1, 5000), (200, 8192), (1, 3 << 20)])
def test_random_bytes_grow_by_at_most_a_hundredth(cli, count, size, dtype, width, codec):
    header = {str(i): entry(i * size, (i + 1) * size, dtype, [size // width]) for i in range(count)}
    file = safetensors_of(header, noise(count * size))
    assert cli.restores(file, "--codec", codec)["packed_bytes"] <= 1.01 * len(file) + FIXED_HEADER


def test_a_compressed_npz_of_repeats_does_not_grow(cli):
    file = npz_of({"tiled": np.tile(normal(64), (2000, 1))}, np.savez_compressed)
    restored, report = cli.round_trip(file)
    assert members_of(restored) == members_of(file)
    assert report["packed_bytes"] <= 1.01 * len(file) + FIXED_HEADER


@pytest.mark.parametrize(("tensors", "rows"), [(1, 1 << 16), (1 << 10, 1 << 6)])
def test_a_file_of_twice_the_memory_limit_streams(cli, tensors, rows):
    def limit():
        resource.setrlimit(resource.RLIMIT_DATA, (256 << 20, 256 << 20))

    sparse_safetensors(cli.folder / "large", tensors, rows)
    # Threads' stacks count against the limit.
    cli.run("pack", "large", "packed", "--threads", 2, preexec_fn=limit)
    result = cli.run("unpack", "packed", "/dev/null", "--threads", 2, preexec_fn=limit)
    assert "safetensors, 512" in result.stdout
