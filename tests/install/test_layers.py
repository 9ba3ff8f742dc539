"""Each folder of src/ includes only those that docs/architecture.md puts to its left."""

import re

import pytest

# What each layer rests on directly.
BELOW = {
    "core": [],
    "format": ["core"],
    "codec": ["format"],
    "plan": ["format"],
    "link": ["codec"],
    "attention": ["codec"],
    "files": ["link"],
    "store": ["link", "plan"],
    "probe": ["link", "attention", "plan"],
}
# The public headers that are not named after their layer.
OWNERS = {
    "error": "core",
    "tensor": "core",
    "codec": "core",
    "frame": "format",
    "calibrated": "format",
    "batch": "codec",
    "video": "codec",
    "paged": "link",
}


def reach(layer):
    return {layer}.union(*map(reach, BELOW[layer]))


def test_every_folder_is_a_layer(checkout):
    assert {path.name for path in (checkout / "src").iterdir() if path.is_dir()} == BELOW.keys()


@pytest.mark.parametrize("layer", BELOW)
def test_it_includes_only_what_is_below_it(checkout, layer):
    for source in (checkout / "src" / layer).rglob("*.[ch]*"):
        for folder, name in re.findall(r'#include "(\w+)/(\w+)', source.read_text()):
            assert (OWNERS.get(name, name) if folder == "widelane" else folder) in reach(layer), (
                source
            )
