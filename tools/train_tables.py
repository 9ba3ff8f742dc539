"""Trains the 16 tables of the lossless codec, and prints src/codec/lossless/frequencies.hpp.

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
TABLES, SYMBOLS, SLOTS, ESCAPE = 16, 64, 1024, 31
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
    return 2 * shape + (half & 1), negative > 0.5, np.maximum((half >> 1) - CENTRE, 0)


def symbols(bits: np.ndarray, flip: np.ndarray, exponent: np.ndarray) -> np.ndarray:
    distance = ((bits >> 6) - (flip * 512 + 2 * exponent)) & 1023
    step = distance & 511
    return np.where(step >= ESCAPE, ESCAPE, step + 32 * (distance >> 9))


def frequencies(counts: np.ndarray) -> np.ndarray:
    """Shares the slots for the least expected size. A symbol with none is sent as an escape."""
    best, least = np.zeros(SYMBOLS, np.int64), np.inf
    for rare in (2e-5, 5e-5, 1e-4, 2e-4, 4e-4):
        share = counts / counts.sum()
        dropped = share < rare
        dropped[ESCAPE] = True
        escaped = share[dropped].sum() + 1e-4
        share[dropped] = 0
        share[ESCAPE] = escaped
        slots = (share > 0).astype(np.int64)
        while slots.sum() < SLOTS:
            slots[np.argmax(share * np.log1p(1 / np.maximum(slots, 1)))] += 1
        cost = 10 * escaped - (share * np.log2(np.maximum(slots, 1) / SLOTS)).sum()
        if cost < least:
            best, least = slots, cost
    return best


def main() -> None:
    counts = np.zeros(TABLES * SYMBOLS)
    for matrix in samples(Path(sys.argv[1]).read_text()):
        bits = matrix.detach().bfloat16().view(torch.uint16).numpy().astype(np.int64)
        table, flip, exponent = classify(bits[1::3])
        cells = table * SYMBOLS + symbols(bits, flip, exponent)
        counts += np.bincount(cells[(bits & 0x7FFF) != 0], minlength=counts.size)
    print(
        "// The slots of each symbol in each table of the float coder, from tools/train_tables.py."
    )
    print("// They are part of the frame format.\n#pragma once\n")
    print('#include "core/portable.hpp"\n\nnamespace widelane::lossless {\n\n// clang-format off')
    print(f"inline constexpr u16 kFrequencies[{TABLES}][{SYMBOLS}] = {{")
    for row in counts.reshape(TABLES, SYMBOLS):
        lines = [",".join(f"{f:4d}" for f in line) for line in frequencies(row).reshape(-1, 16)]
        print("  {" + ",\n   ".join(lines) + "},")
    print("};\n// clang-format on\n\n}  // namespace widelane::lossless")


if __name__ == "__main__":
    main()
