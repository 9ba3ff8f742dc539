"""One process reads a document, and any other answers questions about it without reading it again.

python examples/shared_document.py LICENSE
python examples/shared_document.py LICENSE "What is this licence called?"
"""

import argparse
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import widelane as wl
import widelane.transformers as wt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("document", type=Path)
    parser.add_argument("question", nargs="?")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--tier", default="disk", help="such as disk:DIR or valkey://127.0.0.1:6379"
    )
    parser.add_argument("--codec", default="lossless")
    arguments = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype).to(device)
    chat = [{"role": "system", "content": arguments.document.read_text(encoding="utf-8-sig")}]
    if arguments.question:
        chat.append({"role": "user", "content": arguments.question})
    ids = tokenizer.apply_chat_template(
        chat, add_generation_prompt=bool(arguments.question), return_tensors="pt"
    ).input_ids.to(device)

    with wl.Store([arguments.tier], arguments.codec) as store, torch.no_grad():
        start = time.perf_counter()
        cache, reused = wt.load_prefix(store, model, ids)
        if arguments.question:
            out = model.generate(ids, past_key_values=cache, max_new_tokens=32)
            print(tokenizer.decode(out[0, ids.shape[1] :], skip_special_tokens=True))
        else:
            model(ids[:, reused:], past_key_values=cache, logits_to_keep=1)
            wt.save_prefix(store, model, ids, cache)
        print(f"reused {reused} of {ids.shape[1]} tokens; {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
