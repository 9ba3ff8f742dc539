"""Splits a language model by tensors over the cards of one host, with its sums compressed.

torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/tensor_parallel.py LICENSE
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.distributed import DistributedConfig

import widelane.distributed as wd


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="the model reads its start, and continues it")
    parser.add_argument(
        "--model",
        default="HuggingFaceTB/SmolLM2-1.7B-Instruct",
        help="the number of ranks must divide its heads",
    )
    parser.add_argument("--codec", default="lossless", help="fixed:6 is faster, and lossy")
    parser.add_argument("--tokens", type=int, default=2048, help="to read")
    arguments = parser.parse_args()

    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("widelane", pg_options=wd.GroupOptions(arguments.codec))
    model = AutoModelForCausalLM.from_pretrained(
        arguments.model,
        dtype="auto" if torch.cuda.is_available() else torch.float32,
        distributed_config=DistributedConfig(tp_size=dist.get_world_size()),
    )
    layers = wd.overlap_sums(model)

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    text = arguments.text.read_text(encoding="utf-8-sig")
    ids = tokenizer(text, return_tensors="pt").input_ids[:, : arguments.tokens].to(model.device)
    out = model.generate(ids, max_new_tokens=12, do_sample=False)
    dist.barrier()  # It raises if a sum has failed.
    if dist.get_rank() == 0:
        print(f"{layers} layers overlap their sums. After {ids.shape[1]} tokens:")
        print(tokenizer.decode(out[0, ids.shape[1] :]))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
