"""Draws a picture with a diffusers pipeline that is larger than the GPU memory it may use.

python examples/diffusion_in_a_budget.py out.png [--model black-forest-labs/FLUX.1-dev]
    [--prompt TEXT] [--budget 18GiB] [--codec lossless]

Without --model, the pipeline is a small one with random weights, and draws noise.
"""

import argparse

import torch
from diffusers import (
    AutoencoderKL,
    DiffusionPipeline,
    FlowMatchEulerDiscreteScheduler,
    FluxPipeline,
    FluxTransformer2DModel,
)

from widelane.torch import offload_weights


def small_pipeline() -> tuple[FluxPipeline, dict[str, object]]:
    """It has no text encoders, so it comes with the arguments that stand in for a prompt."""
    torch.manual_seed(0)
    transformer = FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=4,
        num_attention_heads=4,
        attention_head_dim=32,
        axes_dims_rope=(8, 12, 12),
        joint_attention_dim=64,
        pooled_projection_dim=32,
    )
    vae = AutoencoderKL(shift_factor=0.0)
    pipeline = FluxPipeline(
        FlowMatchEulerDiscreteScheduler(), vae, None, None, None, None, transformer
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return pipeline.to(torch.bfloat16), {
        "prompt_embeds": torch.randn(1, 16, 64).to(device, torch.bfloat16),
        "pooled_prompt_embeds": torch.randn(1, 32).to(device, torch.bfloat16),
        "height": 32,
        "width": 32,
        "num_inference_steps": 4,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", help="the picture to write")
    parser.add_argument("--model", help="a pipeline's hub name or folder")
    parser.add_argument("--prompt", default="A lighthouse at dusk")
    parser.add_argument("--budget", help="GPU memory for weights (default: most of what is free)")
    parser.add_argument("--codec", default="lossless")
    arguments = parser.parse_args()

    if arguments.model:
        pipeline = DiffusionPipeline.from_pretrained(arguments.model, torch_dtype=torch.bfloat16)
        inputs: dict[str, object] = {"prompt": arguments.prompt}
    else:
        pipeline, inputs = small_pipeline()
    handle = offload_weights(pipeline, arguments.budget, arguments.codec)
    pipeline(**inputs, generator=torch.Generator().manual_seed(0)).images[0].save(arguments.out)

    now = handle.statistics
    print(
        f"{now.model_bytes >> 10:,} KiB of weights: {now.resident_raw_bytes >> 10:,} raw, "
        f"{now.resident_coded_bytes >> 10:,} coded and {now.host_bytes >> 10:,} streamed"
    )


if __name__ == "__main__":
    main()
