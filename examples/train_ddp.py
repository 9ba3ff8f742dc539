"""Trains a language model on a text, with DDP's gradients compressed.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/train_ddp.py LICENSE
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer

import widelane.distributed as wd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="its last tenth is held out")
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--codec", default="fixed:4", help='or "none" for plain DDP')
    parser.add_argument("--error-feedback", action="store_true")
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--tokens", type=int, default=64, help="for each rank and step")
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    rank, gpus = dist.get_rank(), torch.cuda.device_count()
    device = f"cuda:{rank % gpus}" if gpus else "cpu"
    text = arguments.text.read_text(encoding="utf-8-sig")
    ids = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    windows = torch.tensor(ids, device=device).unfold(0, arguments.tokens, arguments.tokens)
    training, held_out = windows.tensor_split([len(windows) * 9 // 10])

    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32).to(device)
    model.get_input_embeddings().requires_grad_(False)
    replica = DistributedDataParallel(model)
    if arguments.codec != "none":
        state = wd.CompressionState(arguments.codec, error_feedback=arguments.error_feedback)
        replica.register_comm_hook(state, wd.compression_hook)

    @torch.no_grad()
    def report(when: str) -> None:
        losses = [model(x[None], labels=x[None]).loss for x in held_out[:32]] if rank == 0 else []
        if losses:
            print(f"held-out loss {when}: {torch.stack(losses).mean():.4f}")

    report("before")
    optimizer = torch.optim.AdamW(replica.parameters(), lr=2e-5, fused=True)
    order = torch.Generator().manual_seed(rank)
    for _ in range(arguments.steps):
        batch = training[torch.randint(len(training), (1,), generator=order)]
        replica(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    report("after")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
