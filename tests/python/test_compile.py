import pytest
import torch

import widelane as wl


@pytest.mark.parametrize("codec", ["lossless", "fixed:4"])
def test_a_compiled_graph_codes_in_its_middle(codec, device):
    def zeros(length, dtype=torch.uint8):
        return torch.zeros(length, dtype=dtype, device=device)

    x = torch.randn(200, 64, device=device)
    frame, workspace = zeros(wl.max_frame_bytes(x, codec)), zeros(wl.workspace_bytes([x], codec))
    sizes, statuses = zeros(1, torch.int64), zeros(1, torch.int32)

    @torch.compile(fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    def step(x):
        out = torch.empty_like(x)
        wl.encode_into([x * 2], [frame], sizes, workspace, codec)
        wl.decode_into([frame], [out], statuses, workspace, codec)
        return out + 1

    for _ in range(2):
        expected = wl.encode(x.normal_() * 2, codec)
        assert torch.equal(step(x), wl.decode(expected) + 1)
        assert bytes(frame[: int(sizes)].tolist()) == bytes(expected)
    wl.check(statuses)
