"""The program of `widelane pilot --model NAME`: a long prompt, and a short greedy answer."""

import sys
from pydoc_data.topics import topics

import torch

from widelane._command_line import Options, say
from widelane._native import Error
from widelane.transformers._commands import load_model
from widelane.transformers._model import context_of

_NEW_TOKENS = 16


def main(name: str, tokens: int) -> None:
    model, tokenizer = load_model(Options([f"--model={name}"]))
    tokens = min(tokens, context_of(model) - _NEW_TOKENS)
    # Real text, which every Python has. Random ids would make a cache unlike any real one.
    prose = "\n".join(topics.values())
    ids = tokenizer(prose[: 8 * tokens], return_tensors="pt", verbose=False).input_ids
    ids = ids.repeat(1, tokens // ids.shape[1] + 1)[:, :tokens].to(model.device)
    lengths = {"min_new_tokens": _NEW_TOKENS, "max_new_tokens": _NEW_TOKENS}
    model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)


if __name__ == "__main__":
    try:
        main(sys.argv[1], int(sys.argv[2]))
    except Error as error:
        say(str(error))
        sys.exit(1)
