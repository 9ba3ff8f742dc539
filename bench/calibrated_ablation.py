"""What weighting and token prediction are worth: the bits that the same KL takes without them."""

import argparse
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import widelane as wl
import widelane.transformers as wt
from widelane.transformers._calibrate import Method, calibrate_with


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", type=wl.Profile, help="the model's default profile")
    parser.add_argument("texts", type=Path, nargs="+")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    def damage(profile: wl.Profile, rates: tuple[float, ...]) -> list[wt.Damage]:
        codecs = [f"calibrated:{rate}" for rate in rates]
        results = wt.evaluate(model, arguments.texts, codecs, tokenizer, profile=profile, facts=0)
        return results[-len(rates) :]

    off = Method(weighting=False, prediction=False)
    plain = calibrate_with(off, model, None, tokenizer, None, 1, 1)
    curve = damage(plain, (5, 3.5, 2.5, 1.5))
    for point in curve:
        print(f"without: {point.bits:.2f} bits, KL {point.kl:.5f}")
    for ours in damage(arguments.profile, (1.5, 0.75)):
        logs, bits = np.log([point.kl for point in curve]), [point.bits for point in curve]
        needed = np.interp(np.log(ours.kl), logs, bits, left=np.nan, right=np.nan)
        print(
            f"with: {ours.bits:.2f} bits, KL {ours.kl:.5f}; that KL takes {needed:.2f} bits "
            f"without, {needed / ours.bits:.2f} times as many"
        )


if __name__ == "__main__":
    main()
