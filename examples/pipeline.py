"""Generates with GPT-2's first layers in one process and its last ones in another.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/pipeline.py --codec fixed:6
"""

import argparse

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import widelane.distributed as wd

PROMPT = "The days of the week are Monday, Tuesday, Wednesday, Thursday and Friday. " * 4


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--prompt", default=PROMPT + "The days of the week are")
    parser.add_argument("--codec", default="lossless")
    parser.add_argument("--tokens", type=int, default=6)
    arguments = parser.parse_args()

    dist.init_process_group("gloo")
    rank, gpus = dist.get_rank(), torch.cuda.device_count()
    device = f"cuda:{rank % gpus}" if gpus else "cpu"
    tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    body = model.transformer
    half = len(body.h) // 2
    body.h = body.h[half:] if rank else body.h[:half]
    model.to(device)

    ids = tokenizer(arguments.prompt, return_tensors="pt").input_ids.to(device)
    cache, seen, answer = DynamicCache(), 0, []
    for _ in range(arguments.tokens):
        if rank == 0:
            hidden = body.wte(ids) + body.wpe(torch.arange(ids.shape[1], device=device) + seen)
        else:
            hidden = torch.empty(*ids.shape, model.config.n_embd, device=device)
            wd.recv(hidden, 0, arguments.codec)
        for block in body.h:
            hidden = block(hidden, cache)
        seen += ids.shape[1]
        if rank == 0:
            wd.send(hidden, 1, arguments.codec)
            ids = ids.new_empty(1, 1)
            wd.recv(ids, 1)
        else:
            ids = model.lm_head(body.ln_f(hidden[:, -1:])).argmax(-1)
            wd.send(ids, 0)
        answer.append(int(ids))
    if rank == 0:
        print(tokenizer.decode(answer))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
