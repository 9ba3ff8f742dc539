"""Seeded tensors, and exact comparison of them."""

import math

import torch

FLOATS = [torch.bfloat16, torch.float16, torch.float32]
DTYPES = [
    *FLOATS,
    torch.float64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
    torch.float4_e2m1fn_x2,
    torch.complex32,
    torch.complex64,
    torch.complex128,
    torch.bool,
    torch.uint8,
    torch.int8,
    torch.uint16,
    torch.int16,
    torch.uint32,
    torch.int32,
    torch.uint64,
    torch.int64,
]


def activations(shape=(3, 200, 64), dtype=torch.bfloat16, device="cpu", seed=0):
    """Like a KV cache: each channel has a mean and spread of its own."""
    generator = torch.Generator().manual_seed(seed)
    mean, log_spread = torch.randn((2, *shape[-1:]), generator=generator)
    values = torch.randn(shape, generator=generator) * (log_spread / 2).exp() + mean
    return values.to(dtype).to(device)


def random_bits(shape, dtype, device="cpu", seed=0):
    """Every bit pattern, NaN payloads and subnormals among them."""
    generator = torch.Generator().manual_seed(seed)
    count = math.prod(shape)
    high = 2 if dtype == torch.bool else 256
    data = torch.randint(high, (count + 1, dtype.itemsize), generator=generator, dtype=torch.uint8)
    return data.to(device).view(dtype)[:count].reshape(shape)


def bits(tensor):
    """The tensor's bytes in row-major order, on the host."""
    plain = tensor.detach().resolve_conj().resolve_neg()
    if plain.dtype == torch.complex128:
        plain = torch.view_as_real(plain)
    # Torch can copy integers of every width, which is not so for its rarer dtypes.
    integer = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[plain.itemsize]
    return plain.view(integer).cpu().numpy().tobytes()


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    identical = bits(actual) == bits(expected)  # Named, or pytest would diff megabytes.
    assert identical


def relative_error(actual, expected):
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    return float((actual - expected).norm() / expected.norm())


class Foreign:
    """An array of no known framework: it has only the DLPack protocol."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()
