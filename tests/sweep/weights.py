"""Checks offload_weights on a tiny model of every architecture, in place and from a checkpoint.

python tests/sweep/weights.py [FAMILY...]

It prints each family whose logits are not the plain model's, bit for bit, and then fails.
"""

import collections
import copy
import sys
import tempfile
import warnings

import families
import torch
import transformers as tf

from widelane.torch import offload_weights

SAME, UNTESTED = "the same bits", "not run by transformers"


def logits(model, ids, inputs):
    torch.manual_seed(0)
    with torch.inference_mode():
        return model(ids, **inputs).logits


def in_place(model, _folder):
    return model, copy.deepcopy(model), {}


def from_checkpoint(model, folder):
    model.save_pretrained(folder)
    # The copy is aligned. Weights that are mapped from a file may not be, and take other kernels.
    plain = copy.deepcopy(type(model).from_pretrained(folder, dtype=model.dtype))
    with torch.device("meta"):
        empty = type(model)(copy.deepcopy(plain.config))
    return plain, empty.eval(), {"checkpoint": folder}


def outcome(name, prepare):
    with tempfile.TemporaryDirectory() as folder:
        try:
            plain, model, options = prepare(families.make(name), folder)
            prompt = families.prompt(name, plain, 40)[:2]
            wanted = logits(plain, *prompt)
        except Exception:
            return UNTESTED
        try:
            offload_weights(model, device="cpu", **options)
            found = logits(model, *prompt)
        except Exception as error:
            return f"{type(error).__name__}: {error}"
    return SAME if torch.equal(found.nan_to_num(), wanted.nan_to_num()) else "other logits"


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity(tf.logging.CRITICAL)
    tf.logging.disable_progress_bar()
    counts = collections.Counter()
    for family in sys.argv[1:] or families.every_family():
        for way in (in_place, from_checkpoint):
            result = outcome(family, way)
            counts[way.__name__, result if result in (SAME, UNTESTED) else "failed"] += 1
            if result not in (SAME, UNTESTED):
                print(f"{family}, {way.__name__}: {result}", flush=True)
    print(*(f"{way}, {result}: {n}" for (way, result), n in sorted(counts.items())), sep="\n")
    results = {result for _, result in counts}
    sys.exit("failed" in results or SAME not in results)
