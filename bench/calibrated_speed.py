"""`calibrated` across PCIe at Llama-3.1-8B's shape, beside a pinned copy.

The profile is synthetic. Its groups have the spectra of a real profile's, stretched to 4,096
values, so the same share of components is coded at the same rates. The cache is drawn from it.
"""

import argparse
from pathlib import Path

import torch
from llama_shape import CONFIG, race
from safetensors import safe_open
from transformers import LlamaForCausalLM

import widelane as wl
from widelane._arguments import parse_codec
from widelane.transformers._features import UNIT
from widelane.transformers._fit import IMPORTANCE_RANK, basis_tensors
from widelane.transformers._kv import KvLayers, decode_kv, encode_kv
from widelane.transformers._profile_file import ProfileParts
from widelane.transformers._rope import Rotation

LAYERS, FEATURES = 2, 256
HEADS, SIZE = CONFIG.num_key_value_heads, CONFIG.head_dim
VALUES = LAYERS * 2 * HEADS * SIZE


def synthetic(like: Path, ids: torch.Tensor, rotation: Rotation) -> tuple[wl.Profile, KvLayers]:
    with safe_open(like, "pt") as file:
        names = [name for name in file.keys() if name.endswith(".spreads")]  # noqa: SIM118
        real = torch.cat(
            [file.get_tensor(n) / file.get_tensor(n.replace("spreads", "gain")) for n in names]
        )
        steps, rates = (file.get_tensor(name).tolist() for name in ("steps", "rates"))
    spectrum = real.quantile(1 - (torch.arange(VALUES) + 0.5) / VALUES)
    gain = 16 / spectrum[:1]
    features = torch.randn(CONFIG.vocab_size, FEATURES).mul(30).clamp(-127, 127).to(torch.int8)
    groups, cache = [], {}
    for first in range(0, CONFIG.num_hidden_layers, LAYERS):
        components = torch.linalg.qr(torch.randn(VALUES, VALUES, device="cuda")).Q
        fisher = torch.eye(SIZE).expand(VALUES // SIZE, -1, -1).half()
        predicted = torch.randn(FEATURES, VALUES, device="cuda") / 16
        groups.append(
            {
                "layers": torch.arange(first, first + LAYERS, dtype=torch.int32),
                "heads": torch.tensor([0, HEADS], dtype=torch.int32),
                "pairs": rotation.pairs.expand(LAYERS, -1, -1).int(),
                "frequencies": rotation.frequencies.expand(LAYERS, -1),
                "mean": torch.zeros(VALUES),
                "scale": torch.ones(VALUES),
                "gain": gain,
                "fisher": fisher,
                "spreads": spectrum * gain,
                "importance": torch.zeros(1 + FEATURES + IMPORTANCE_RANK),
            }
            | basis_tensors(predicted, components, fisher.cuda())
        )
        drawn = torch.randn(len(ids), VALUES, device="cuda") * (spectrum * gain).cuda()
        rows = features[ids].cuda() * UNIT @ predicted + drawn @ components
        planes = rows.view(len(ids), LAYERS, 2, HEADS, SIZE).permute(1, 2, 3, 0, 4)
        for index, (keys, values) in enumerate(planes, first):
            turned = rotation.undo(keys, -torch.arange(len(ids)))
            cache[index] = turned.bfloat16().contiguous(), values.bfloat16().contiguous()
    return ProfileParts({}, features, torch.ones(len(features)), groups).assemble(
        steps, rates
    ), cache


def measure(profile: wl.Profile, cache: KvLayers, ids: torch.Tensor, bits: float) -> None:
    positions = torch.arange(len(ids))
    cache = {i: (k[:, : len(ids)], v[:, : len(ids)]) for i, (k, v) in cache.items()}
    whole = torch.stack([t for pair in cache.values() for t in pair])
    pinned = torch.empty_like(whole, device="cpu", pin_memory=True).copy_(whole)
    out = torch.empty_like(whole)
    restored = dict(enumerate(zip(out[::2], out[1::2], strict=True)))
    codec = parse_codec(f"calibrated:{bits}", -1)
    frame = encode_kv(profile, codec, cache, ids, positions)
    ms = race(
        {
            "copy in": lambda: out.copy_(pinned, non_blocking=True),
            "decode": lambda: decode_kv(profile, frame.borrow(), restored),
            "copy out": lambda: pinned.copy_(whole, non_blocking=True),
            "encode": lambda: encode_kv(profile, codec, cache, ids, positions),
        }
    )
    error = (out.float() - whole.float()).norm() / whole.float().norm()
    took = 8 * frame.borrow().nbytes / whole.numel()
    print(f"{len(ids):5} tokens, calibrated:{bits:g}: {took:.2f} bits, relative error {error:.3f}")
    for ours, copy in (("decode", "copy in"), ("encode", "copy out")):
        print(
            f"  {ours} {ms[ours]:.2f} ms ({whole.nbytes / ms[ours] / 1e6:.0f} GB/s), {copy} "
            f"{ms[copy]:.2f} ms ({whole.nbytes / ms[copy] / 1e6:.0f} GB/s): "
            f"{ms[copy] / ms[ours]:.2f}x"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("like", type=Path, help="a real model's profile")
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 256])
    parser.add_argument("--bits", type=float, nargs="+", default=[0.75, 1.5, 2.5])
    parser.add_argument(
        "--scale",
        type=float,
        default=1,
        help="multiplies the cache, so that the profile no longer suits it",
    )
    arguments = parser.parse_args()

    with torch.device("meta"):
        shell = LlamaForCausalLM(CONFIG)
    frequencies = type(shell.model.rotary_emb)(CONFIG).inv_freq
    ids = torch.randint(CONFIG.vocab_size, (max(arguments.tokens),))
    rotation = Rotation(torch.arange(SIZE).view(2, -1), frequencies)
    profile, cache = synthetic(arguments.like, ids, rotation)
    for keys, values in cache.values():
        keys.mul_(arguments.scale)
        values.mul_(arguments.scale)
    print(f"{torch.cuda.get_device_name()}; the profile's file is {profile.nbytes / 1e6:.0f} MB")
    for bits in sorted(arguments.bits):
        for tokens in arguments.tokens:
            measure(profile, cache, ids[:tokens], bits)
        held = profile.resident_bytes("cuda:0")
        share = held / 2 / shell.num_parameters()
        print(f"  the profile holds {held / 1e6:.0f} MB: {share:.1%} of the weights")


if __name__ == "__main__":
    main()
