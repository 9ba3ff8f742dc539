"""Trains the 16 tables of the lossless codec, and prints src/codec/lossless/symbols.hpp.

The tables are part of the frame format: changing them needs a new format version. The classes here
mirror choose_shape() in src/codec/lossless/float_model.hpp.

    python tools/train_tables.py calibration.txt
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
TABLES, CELLS, OUTSIDE, CODE_BITS = 16, 64, 31, 7
ESCAPE_BITS = CODE_BITS + 10  # In place of a cell, a bfloat16 then needs all its top ten bits.
CENTRE = 9  # Octaves from the bottom of a table's window to a channel's typical magnitude.


def samples(text: str) -> Iterator[torch.Tensor]:
    """Yields [rows, channels] matrices: KV, hidden states, weights, gradients and ReLU outputs."""
    for name in MODELS:
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
        ids = AutoTokenizer.from_pretrained(name)(text[:4000], return_tensors="pt").input_ids
        out = model(ids[:, :512], labels=ids[:, :512], use_cache=True, output_hidden_states=True)
        out.loss.backward()
        for layer in out.past_key_values.layers:
            yield from layer.keys[0, :3]
            yield from layer.values[0, :3]
        for hidden in out.hidden_states[1::3]:
            yield hidden[0]
        yield out.hidden_states[4][0].relu()
        for weight in [p for p in model.parameters() if p.ndim == 2][2::9]:
            yield weight[:512, :128]
            yield weight.grad[:512, :128]


def classify(bits: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The table, sign flip and window exponent of each column of bfloat16 bit patterns."""
    live = (bits & 0x7FFF) != 0
    count = np.maximum(live.sum(0), 1)
    octave = ((bits & 0x7FFF) >> 4) / 8
    mean = (octave * live).sum(0) / count
    variance = ((octave - mean) ** 2 * live).sum(0) / count
    negative = ((bits >> 15) * live).sum(0) / count
    minority = np.minimum(negative, 1 - negative)
    shape = np.select(
        [
            (minority >= 0.39) & (variance < 3.1),
            minority >= 0.39,
            minority >= 0.28,
            minority >= 0.15,
            variance < 0.2,
            variance < 0.8,
            (minority < 0.01) & (variance >= 1.6),
        ],
        [0, 1, 2, 3, 6, 5, 7],
        4,
    )
    half = (2 * mean).astype(np.int64)
    return 2 * shape + (half & 1), negative > 0.5, (half >> 1) - CENTRE


def cells(bits: np.ndarray, flip: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    distance = ((bits >> 6) - (flip * 512 + 2 * exponent)) & 1023
    return np.minimum(distance & 511, OUTSIDE) + 32 * (distance >> 9)


def symbols(counts: np.ndarray) -> list[int]:
    """The complete code of least expected size, by dynamic programming over cells and code space.

    A cell at which a symbol of 2^k cells starts gets 10 k plus its code's length.
    """
    share = counts / counts.sum() + 2e-6
    space = 2**CODE_BITS - 1  # The escape has the last code.
    best: list[dict[int, tuple[float, list[int]]]] = [{} for _ in range(CELLS + 1)]
    best[0][0] = (0.0, [])
    for cell in range(CELLS):
        choices = [(0, share[cell] * ESCAPE_BITS, [0])] + [
            (
                2 ** (CODE_BITS - length),
                share[cell : cell + 2**k].sum() * (length + k),
                [10 * k + length] + [0] * (2**k - 1),
            )
            for k in range(5)
            if cell % 32 + 2**k <= OUTSIDE
            for length in range(1, CODE_BITS + 1)
        ]
        for used, (cost, chosen) in best[cell].items():
            for more, price, entries in choices:
                ahead = best[cell + len(entries)]
                if used + more <= space and cost + price < ahead.get(used + more, (np.inf,))[0]:
                    ahead[used + more] = (cost + price, chosen + entries)
    return best[CELLS][space][1]


def main() -> None:
    counts = np.zeros(TABLES * CELLS)
    for matrix in samples(Path(sys.argv[1]).read_text()):
        bits = matrix.detach().bfloat16().view(torch.uint16).numpy().astype(np.int64)
        table, flip, exponent = classify(bits[1::3])
        found = table * CELLS + cells(bits, flip, exponent)
        counts += np.bincount(found[(bits & 0x7FFF) != 0], minlength=counts.size)
    print(
        "// The float coder's symbols, from tools/train_tables.py. "
        "They are part of the frame format."
    )
    print("// A cell at which a symbol of 2^k cells starts has 10 k plus the length of its code.")
    print('#pragma once\n\n#include "core/portable.hpp"\n\nnamespace widelane::lossless {\n')
    print(f"// clang-format off\ninline constexpr u8 kSymbols[{TABLES}][{CELLS}] = {{")
    for row in counts.reshape(TABLES, CELLS):
        lines = [",".join(f"{s:2d}" for s in line) for line in np.reshape(symbols(row), (2, -1))]
        print("  {" + ",\n   ".join(lines) + "},")
    print("};\n// clang-format on\n\n}  // namespace widelane::lossless")


if __name__ == "__main__":
    main()
