"""The size and error of `fixed` on the last 1, 16, 64 and all rows of each tensor in a file."""

import argparse
from pathlib import Path

from safetensors.torch import load_file

import widelane as wl


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    tensors = load_file(parser.parse_args().file).values()
    for rows in (1, 16, 64, None):
        parts = [t[..., -rows:, :] if rows else t for t in tensors]
        cells = []
        for bits in (2, 4, 6, 8):
            frames = [wl.encode(t, f"fixed:{bits}") for t in parts]
            size = 8 * sum(frame.nbytes for frame in frames) / sum(t.numel() for t in parts)
            # Row by row, so that a few huge exact rows cannot hide the others' error.
            errors = [
                (
                    (wl.decode(frame).float() - t.float()).norm(dim=-1) / t.float().norm(dim=-1)
                ).mean()
                for frame, t in zip(frames, parts, strict=True)
            ]
            cells.append(f"fixed:{bits} {size:5.2f} bits {sum(errors) / len(errors):6.2%}")
        print(f"{rows or 'all':>3} rows:", " | ".join(cells))


if __name__ == "__main__":
    main()
