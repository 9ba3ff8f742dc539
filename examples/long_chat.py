"""Answers questions about a long document, with its KV cache compressed in host memory.

python examples/long_chat.py LICENSE "What is this licence called?" "Does it give a warranty?"
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import widelane.transformers as wt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("document", type=Path)
    parser.add_argument("questions", nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--codec", default="lossless")
    parser.add_argument("--tokens", type=int, default=48, help="the most in an answer")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    cache = wt.OffloadedCache(model, arguments.codec)

    chat = [{"role": "system", "content": arguments.document.read_text(encoding="utf-8-sig")}]
    cached = torch.empty(0, dtype=torch.int64, device=device)
    for question in arguments.questions:
        chat.append({"role": "user", "content": question})
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        ).to(device)
        # An answer may be split into other tokens when it is read back.
        ids = inputs.input_ids[0]
        shared = int((ids[: len(cached)] == cached[: len(ids)]).cumprod(0).sum())
        cache.crop(shared - len(cached))
        out = model.generate(**inputs, past_key_values=cache, max_new_tokens=arguments.tokens)[0]
        cached = out[: cache.get_seq_length()]
        answer = tokenizer.decode(out[len(ids) :], skip_special_tokens=True)
        chat.append({"role": "assistant", "content": answer})
        print(f"> {question}\n{answer}\n")
    print(f"{len(cached)} tokens take {cache.host_bytes / 2**20:.1f} MiB on the host")


if __name__ == "__main__":
    main()
