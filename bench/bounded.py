"""Sizes of `bounded` beside zfp, and of `lossless` integers beside zstd and PNG, on real samples.

    pip install --group bench
    python bench/bounded.py
    python bench/bounded.py --save FOLDER  # The samples tiled to 256 MiB, for `widelane bench`.

Sizes are in bits a value, with every header counted.
"""

import argparse
import io
import itertools
import math
from collections.abc import Iterator
from pathlib import Path

import nibabel
import numpy as np
import zfpy
import zstandard
from matplotlib import cbook
from PIL import Image
from skimage import data

import widelane as wl

TILED_BYTES = 256 << 20


def samples() -> dict[str, tuple[np.ndarray, list[float]]]:
    """Returns, by name: an array and the bounds to try."""
    scans = Path(nibabel.__file__).parent / "tests/data"
    anatomy, echo = (
        np.asarray(nibabel.load(scans / name).dataobj).astype(np.int16, order="C")
        for name in ("anatomical.nii", "example4d.nii.gz")
    )
    echo = echo[..., 0].copy()
    prices = cbook.get_sample_data("goog.npz")["price_data"]
    return {
        "astronaut": (data.astronaut(), [1, 4, 16]),
        "coffee": (data.coffee(), [1, 4, 16]),
        "chelsea": (data.chelsea(), [1, 4, 16]),
        "camera": (data.camera(), [1, 4, 16]),
        "astronaut-float": (np.float32(data.astronaut() / 255), [0.001, 0.01]),
        "mr-anatomy": (anatomy, [10, 100, 1000]),
        "mr-echo": (echo, [1, 10, 50]),
        "mr-echo-float": (echo.astype(np.float32), [0.5, 10]),
        "close": (prices["close"].copy(), [0.005, 0.1, 1]),
        "ohlc": (np.stack([prices[k] for k in ("open", "high", "low", "close")], 1), [0.005, 1]),
        "cents": (np.rint(prices["close"] * 100).astype(np.int32), []),
    }


def largest_error(original: np.ndarray, restored: np.ndarray) -> float:
    return float(np.abs(original.astype(np.float64) - restored.astype(np.float64)).max())


def layouts(array: np.ndarray) -> Iterator[list[np.ndarray]]:
    """Yields each order of the axes: whole, flat, and as separate slices."""
    for axes in itertools.permutations(range(array.ndim)):
        moved = np.ascontiguousarray(array.transpose(axes))
        yield [moved]
        if array.ndim > 1:
            yield [moved.ravel()]
            if len(moved) <= 64:
                yield list(moved)


def zfp_trial(parts: list[np.ndarray], tolerance: float) -> tuple[int, float]:
    """Returns the size and the largest error. Only floats have a fixed-accuracy mode, so integers
    go as float32 and are rounded on their way back."""
    size, error = 0, 0.0
    for part in parts:
        floats = part if part.dtype.kind == "f" else part.astype(np.float32)
        stream = zfpy.compress_numpy(floats, tolerance=tolerance)
        restored = zfpy.decompress_numpy(stream)
        if part.dtype.kind != "f":
            restored = np.rint(restored).clip(np.iinfo(part.dtype).min, np.iinfo(part.dtype).max)
        size, error = size + len(stream), max(error, largest_error(part, restored))
    return size, error


def zfp_sizes(array: np.ndarray, bound: float) -> tuple[int, int]:
    """The least sizes at a tolerance of `bound`, and at any tolerance that happens to meet it."""
    asked, loosest = [], []
    for parts in layouts(array):
        # zfp rounds a tolerance down to a power of two, so doubling tries them all.
        trials = [zfp_trial(parts, bound * 2**k) for k in range(8)]
        asked.append(trials[0][0])
        loosest += [size for size, error in trials if error <= bound]
    return min(asked), min(loosest)


def png_size(array: np.ndarray) -> int | None:
    """A volume goes as one 16-bit picture of stacked slices, along its best axis."""
    if array.dtype == np.uint8:
        pictures = [array]
    elif array.dtype == np.int16:
        raised = (array.astype(np.int32) - array.min()).astype(np.uint16)
        orders = itertools.permutations(range(3))
        pictures = [np.concatenate(raised.transpose(axes)) for axes in orders]
    else:
        return None
    sizes = []
    for picture in pictures:
        out = io.BytesIO()
        Image.fromarray(np.ascontiguousarray(picture)).save(out, "PNG", optimize=True)
        sizes.append(out.tell())
    return min(sizes)


def print_row(label: str, array: np.ndarray, sizes: list[int | None]) -> None:
    cells = ("" if size is None else f"{8 * size / array.size:.2f}" for size in sizes)
    print(f"| {label} | {' | '.join(cells)} |", flush=True)


def compare() -> None:
    print("| Sample | Bound | `bounded` | zfp | zfp, loosest |\n|---|---|---|---|---|")
    for name, (array, bounds) in samples().items():
        for bound in bounds:
            frame = wl.encode(array, f"bounded:{bound}")
            if largest_error(array, wl.decode(frame)) > bound:
                raise SystemExit(f"{name} came back outside the bound of {bound}")
            print_row(f"{name} | {bound}", array, [frame.nbytes, *zfp_sizes(array, bound)])

    print("\n| Sample | `lossless` | zstd -3 | zstd -19 | PNG |\n|---|---|---|---|---|")
    for name, (array, _) in samples().items():
        if array.dtype.kind == "f":
            continue
        frame = wl.encode(array, "lossless")
        if not np.array_equal(wl.decode(frame), array):
            raise SystemExit(f"{name} came back changed")
        zstd = [len(zstandard.compress(array.tobytes(), level)) for level in (3, 19)]
        print_row(name, array, [frame.nbytes, *zstd, png_size(array)])


def save_tiled(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, (array, _) in samples().items():
        length = math.ceil(TILED_BYTES / array[0].nbytes)
        np.save(folder / f"{name}.npy", np.resize(array, (length, *array.shape[1:])))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the tiled samples")
    folder = parser.parse_args().save
    if folder:
        save_tiled(folder)
    else:
        compare()


if __name__ == "__main__":
    main()
