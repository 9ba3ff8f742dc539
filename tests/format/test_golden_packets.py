"""Stored live packets open as they did, and as docs/video-format.md says."""

import hashlib
import struct
from pathlib import Path

import numpy as np
import pytest
import reference_video
import torch
from reference_decoder import checksum

import widelane as wl

PACKETS = [path.read_bytes() for path in sorted(Path(__file__).parents[1].glob("golden/packets/*"))]
SHA256 = "5519d8bbcf07cfe7e1b6aa81759a6e4d9ef15d0b57a9d7a9ec66e19c1c119e39"


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_stored_packets_decode_to_the_same_bits(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    decoder = wl.VideoDecoder(device)
    pictures = torch.stack([decoder.decode(packet) for packet in PACKETS])
    assert hashlib.sha256(pictures.cpu().numpy()).hexdigest() == SHA256


def test_the_page_describes_them():
    for number, packet in enumerate(PACKETS):
        assert struct.unpack_from("<4sB5x3H8xQ", packet) == (b"WLNV", 1, 40, 50, 0, number)
        assert packet[-8:] == struct.pack("<Q", checksum(packet[:-8], 0, 0))
    stream = b"".join(packet[32:-8] for packet in PACKETS)
    planes = reference_video.planes_of(stream, len(PACKETS), 144, 144, 8)
    assert hashlib.sha256(np.uint8(planes[:, 0, :40, :50]).tobytes()).hexdigest() == SHA256
