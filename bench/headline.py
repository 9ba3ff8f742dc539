"""Draws the README's picture from the output of `widelane bench FILE --devices 0,0 --json`."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

CODECS = {
    "copy": ("plain copy", "#8c959f"),
    "lossless": ("lossless, bit for bit", "#0969da"),
    "fixed:4": ("fixed:4, lossy", "#bc4c00"),
}
ROUTES = ("GPU to host", "Host to GPU")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    report = json.loads(arguments.report.read_text())
    speeds = {row["codec"]: row["transfer_gb_per_s"] for row in report["codecs"]}

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "0"})
    figure, panels = plt.subplots(1, 2, figsize=(8, 1.6), sharey=True, layout="constrained")
    names, colours = zip(*CODECS.values(), strict=True)
    for route, panel in enumerate(panels):
        found = [speeds[codec][route] for codec in CODECS]
        labels = [f"{speed:.0f} GB/s, {speed / found[0]:.2f}x" for speed in found]
        labels[0] = labels[0].partition(",")[0]
        panel.bar_label(panel.barh(names, found, color=colours), labels, padding=4)
        panel.set(title=ROUTES[route], xticks=[], xlim=(0, 1.6 * max(found)), frame_on=False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    figure.savefig(arguments.picture, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
