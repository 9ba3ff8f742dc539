"""Trains the tables of the residual coder, and prints src/codec/bounded/frequencies.hpp.

The tables are part of the frame format: changing them needs a new format version. The contexts here
mirror src/codec/bounded/residuals.hpp, but ignore the edges of panels. bench/bounded.py reports on
none of these samples. It needs the `bench` dependency group.
"""

from collections.abc import Iterator

import numpy as np
from matplotlib import cbook
from skimage import data

TABLES, SYMBOLS, SLOTS, ESCAPE = 10, 64, 1024, 63
ESCAPE_BITS = 9  # The count, and about as many bits as it counts.


def samples() -> Iterator[np.ndarray]:
    """Yields [rows, columns, planes] arrays that span about 256."""
    for picture in (data.immunohistochemistry(), data.stereo_motorcycle()[0], data.rocket()):
        yield picture.astype(float)
    for picture in (data.brick(), data.coins(), data.grass(), data.page(), data.cell()):
        yield picture[..., None].astype(float)
    yield cbook.get_sample_data("jacksboro_fault_dem.npz")["elevation"][..., None] / 4
    yield np.nan_to_num(data.stereo_motorcycle()[2], posinf=0)[..., None] * 4
    random = np.random.default_rng(0)
    for steps in (random.normal(size=(256, 256, 1)), random.standard_t(4, (256, 256, 1))):
        yield steps.cumsum(1) * 8


def folded_residuals(levels: np.ndarray, above: int, beside: int) -> np.ndarray:
    def weigh(values: np.ndarray, weight: int) -> np.ndarray:
        return values - ((values * (4 - weight) + 1) >> 2)

    differences = np.diff(levels, axis=1)
    left = differences[1:] - weigh(differences[:-1], above)
    left[..., 1:] -= weigh(left[..., :-1], beside)
    return np.where(left < 0, -2 * left - 1, 2 * left)


def count_symbols(levels: np.ndarray) -> np.ndarray:
    choices = (folded_residuals(levels, a, b) for a in (0, 2, 3, 4) for b in (0, 4))
    z = min(choices, key=lambda z: np.log2(1 + z).sum())
    column = 2 * z[1:-1] + z[:-2]
    near = np.concatenate([z[1:-1, :, :1], z[2:, :, :-1]], axis=2)
    total = column[:, :-2] + 2 * column[:, 1:-1] + column[:, 2:] + 4 * near[:, 1:-1]
    half_octave = ((total + 3).astype(np.float32).view(np.int32) >> 22) - 257
    halvings = np.maximum(half_octave - 8, 0) >> 1
    cells = (half_octave - 2 * halvings) * SYMBOLS + np.minimum(z[2:, 1:-1] >> halvings, ESCAPE)
    return np.bincount(cells.ravel(), minlength=TABLES * SYMBOLS) / cells.size


def frequencies(counts: np.ndarray) -> np.ndarray:
    """Assigns rANS slots to minimise the expected size. The symbols past a cut-off are escaped."""
    best, least = np.zeros(SYMBOLS, np.int64), np.inf
    for kept in range(3, SYMBOLS):
        share = counts / counts.sum() + 1e-9
        share[kept:ESCAPE], share[ESCAPE] = 0, share[kept:].sum()
        slots = (share > 0).astype(np.int64)
        while slots.sum() < SLOTS:
            slots[np.argmax(share * np.log1p(1 / np.maximum(slots, 1)))] += 1
        cost = ESCAPE_BITS * share[ESCAPE] - (share * np.log2(np.maximum(slots, 1) / SLOTS)).sum()
        if cost < least:
            best, least = slots, cost
    return best


def main() -> None:
    counts = sum(
        count_symbols(np.rint(sample / step).astype(np.int64))
        for sample in samples()
        for step in (1, 3, 5, 9, 17, 33)
    )
    tables = [frequencies(row) for row in counts.reshape(TABLES, SYMBOLS)]
    tables.append(np.repeat([SLOTS // 32, 0], 32))  # For residuals that may be anything.
    print("// The slots of each symbol in each table of the residual coder, from")
    print("// tools/train_residuals.py. They are part of the frame format.\n#pragma once\n")
    print('#include "core/portable.hpp"\n\nnamespace widelane::bounded {\n\n// clang-format off')
    print(f"inline constexpr u16 kFrequencies[{len(tables)}][{SYMBOLS}] = {{")
    for table in tables:
        lines = [",".join(f"{f:4d}" for f in line) for line in table.reshape(-1, 16)]
        print("  {" + ",\n   ".join(lines) + "},")
    print("};\n// clang-format on\n\n}  // namespace widelane::bounded")


if __name__ == "__main__":
    main()
