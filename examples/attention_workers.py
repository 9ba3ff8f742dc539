"""Rank 0 has the model, and the other ranks keep its KV cache and answer its queries.

GLOO_SOCKET_IFNAME=lo torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 3 \
    examples/attention_workers.py
"""

import argparse
import os

import torch
import torch.distributed as dist

import widelane.attention

PROMPT = "The days of the week are Monday, Tuesday, Wednesday, Thursday, Friday and so on. " * 40


def generate(arguments: argparse.Namespace) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    import widelane.transformers as wt

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    ids = tokenizer(PROMPT + "The days of the week", return_tensors="pt").input_ids.to(device)
    workers = [f"rank:{rank}" for rank in range(1, dist.get_world_size())]
    with wt.offload_attention(model, workers, arguments.codec) as offloaded:
        out = model.generate(ids, max_new_tokens=12, return_dict_in_generate=True)
        print(tokenizer.decode(out.sequences[0, ids.shape[1] :]))
        held = " and ".join(f"{size / 2**20:.0f} MiB" for size in offloaded.held_bytes)
        print(f"the workers hold {held}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--codec", default="raw")
    arguments = parser.parse_args()
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo")
    if dist.get_rank() == 0:
        generate(arguments)
    else:
        widelane.attention.serve()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
