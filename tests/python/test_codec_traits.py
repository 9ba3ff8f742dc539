"""The adapters ask the library what a codec does."""

import pytest
import torch

from widelane._arguments import parse_codec
from widelane._torch import LOSSY_DTYPES

TRAITS = (
    "is_raw",
    "is_auto",
    "is_lossy",
    "is_calibrated",
    "uses_profile",
    "knows_size",
    "runs_in_graph",
)


@pytest.mark.parametrize(
    ("spec", "bits", "traits"),
    [
        ("raw", 0, {"is_raw", "knows_size", "runs_in_graph"}),
        ("auto", 0, {"is_auto"}),
        ("lossless", 0, {"runs_in_graph"}),
        ("fixed:5", 5, {"is_lossy", "knows_size", "runs_in_graph"}),
        ("bounded:0", 0, {"runs_in_graph"}),
        ("bounded:0.5", 0, {"is_lossy", "runs_in_graph"}),
        ("calibrated:2", 0, {"is_lossy", "is_calibrated", "uses_profile"}),
        ("video:22", 0, {"is_lossy", "uses_profile"}),
    ],
)
def test_each_codec_has_its_traits(spec, bits, traits):
    codec = parse_codec(spec, -1)
    assert {name for name in TRAITS if getattr(codec, name)} == traits
    assert codec.bits == bits


def test_the_lossy_dtypes_are_the_floats_of_16_and_32_bits():
    assert set(LOSSY_DTYPES) == {torch.bfloat16, torch.float16, torch.float32}
