"""Prints src/codec/fixed/levels.hpp: the least-squares quantisers of a unit normal distribution."""

from itertools import pairwise
from statistics import NormalDist

UNIT = 4096
NORMAL = NormalDist()


def positive_levels(count: int) -> list[int]:
    # Asymptotically, the best levels have the density of a normal with three times the variance.
    # Starting from those, Lloyd's iteration converges quickly.
    levels = [3**0.5 * NORMAL.inv_cdf(0.5 + (i + 0.5) / (2 * count)) for i in range(count)]
    for _ in range(40_000):
        edges = [0.0, *((a + b) / 2 for a, b in pairwise(levels)), 40.0]
        levels = [
            (NORMAL.pdf(a) - NORMAL.pdf(b)) / (NORMAL.cdf(-a) - NORMAL.cdf(-b))
            for a, b in pairwise(edges)
        ]
    return [round(level * UNIT) for level in levels]


def main() -> None:
    print("// The positive Lloyd-Max levels of a unit normal distribution in 4096ths, from")
    print("// tools/lloyd_max.py. They are part of the frame format.\n#pragma once\n")
    print('#include "core/portable.hpp"\n\nnamespace widelane::fixed {\n')
    print("/// The 2^(B - 1) levels for B bits start at index 2^(B - 1) - 2.\n// clang-format off")
    print("inline constexpr u16 kLevels[254] = {")
    for bits in range(2, 9):
        levels = positive_levels(1 << (bits - 1))
        print(f"  // {bits} bits")
        for start in range(0, len(levels), 12):
            print("  " + " ".join(f"{level:5d}," for level in levels[start : start + 12]))
    print("};\n// clang-format on\n\n}  // namespace widelane::fixed")


if __name__ == "__main__":
    main()
