"""Denoises with a FLUX transformer that is split over two devices.

python examples/split_diffusion.py --codec fixed:4 [--model FOLDER]

Without --model, the transformer is a small one with random weights. It needs diffusers.
"""

import argparse

import torch
from diffusers import FluxTransformer2DModel

from widelane.torch import attach

SIDE, TEXT_TOKENS, BATCH, STEPS = 16, 32, 2, 4


def small_transformer() -> FluxTransformer2DModel:
    return FluxTransformer2DModel(
        num_layers=2,
        num_single_layers=4,
        num_attention_heads=4,
        attention_head_dim=32,
        axes_dims_rope=(8, 12, 12),
        joint_attention_dim=64,
        pooled_projection_dim=32,
    )


@torch.no_grad()
def denoise(model: FluxTransformer2DModel, device: str) -> torch.Tensor:
    config, seeded = model.config, torch.Generator().manual_seed(0)

    def noise(*shape: int) -> torch.Tensor:
        return torch.randn(BATCH, *shape, generator=seeded).to(device, model.dtype)

    side = torch.arange(SIDE, device=device)
    conditions = {
        "encoder_hidden_states": noise(TEXT_TOKENS, config.joint_attention_dim),
        "pooled_projections": noise(config.pooled_projection_dim),
        "img_ids": torch.cartesian_prod(side[:1], side, side),
        "txt_ids": side.new_zeros(TEXT_TOKENS, 3),
        "guidance": torch.full((BATCH,), 3.5, device=device) if config.guidance_embeds else None,
    }
    latents = noise(SIDE * SIDE, config.in_channels)
    for step in range(STEPS):
        time = torch.full((BATCH,), 1 - step / STEPS, device=device)
        latents = latents - model(latents, timestep=time, **conditions).sample / STEPS
    return latents.float().cpu()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", help="the folder of a FluxTransformer2DModel")
    parser.add_argument("--codec", default="auto")
    arguments = parser.parse_args()

    torch.manual_seed(0)
    if arguments.model:
        model = FluxTransformer2DModel.from_pretrained(arguments.model, torch_dtype=torch.bfloat16)
    else:
        model = small_transformer().eval()
    gpus = torch.cuda.device_count()
    devices = ["cuda:0", f"cuda:{min(gpus - 1, 1)}"] if gpus else ["cpu", "cpu"]

    results = {}
    for codec in ("raw", arguments.codec):
        with attach(model, codec, devices=devices, micro_batches=2) as attached:
            results[codec] = denoise(model, devices[0])
    for place, traffic in attached.statistics.items():
        print(f"{place}: {traffic.tensors} tensors, {traffic.bytes / 2**20:.1f} MiB")
    error = (results[arguments.codec] - results["raw"]).norm() / results["raw"].norm()
    print(f"relative error against raw transfers: {error:.4f}")


if __name__ == "__main__":
    main()
