"""`widelane calibrate` and `widelane evaluate`, after the executable has parsed the arguments."""

import importlib.util
import os
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

from .._command_line import Options, Result, UsageError, check_output, run
from .._native import Error
from .._profile import Profile
from ._calibrate import calibrate
from ._evaluate import evaluate, read_codecs
from ._model import Model, name_of
from ._report import fields, plot, table


def main(command: str, *arguments: str) -> int:
    return run({"calibrate": _calibrate, "evaluate": _evaluate}[command], arguments)


def _calibrate(options: Options) -> Result:
    texts, out = _texts(options), options.path("out")
    check_output(out, texts)
    if out.exists() and "force" not in options.all:
        raise Error(f"{out} exists; pass --force to replace it")
    model, tokenizer = load_model(options)
    start = time.monotonic()
    sizes = options.integers("tokens", "tp", "pp")
    profile = calibrate(
        model, texts or None, tokenizer, only_text="only-text" in options.all, **sizes
    )
    profile.save(out)
    notes = profile._notes
    summary = {
        "profile": str(out),
        "fingerprint": profile.fingerprint,
        "bytes": profile.nbytes,
        "seconds": time.monotonic() - start,
        "groups": len(notes["groups"]),
        "lossless_layers": sorted(map(int, notes["lossless"])),
    } | {name: notes[name] for name in ("model", "tokens", "tp", "pp")}
    return (
        f"Wrote {out}: {profile.nbytes / 2**20:.1f} MiB, {summary['groups']} groups, from "
        f"{notes['tokens']:,} tokens in {summary['seconds']:.0f} s"
    ), summary


def _evaluate(options: Options) -> Result:
    codecs, split, picture = options.all["codec"], options.get("split"), options.get("plot")
    tp = options.integers("tp").get("tp")
    weights = "weights" in options.all
    try:
        read_codecs(codecs, "profile" in options.all, split is not None, tp is not None, weights)
    except Error as error:
        raise UsageError(error) from None
    texts = _texts(options)
    if picture is not None:
        if Path(picture).suffix.lower() not in (".svg", ".png", ".pdf"):
            raise UsageError("--plot takes a file that ends in .svg, .png or .pdf")
        if not importlib.util.find_spec("matplotlib"):
            raise Error("--plot needs matplotlib: pip install matplotlib")
        check_output(Path(picture), texts)
    profile = Profile(options.path("profile")) if "profile" in options.all else None
    model, tokenizer = load_model(options)
    sizes = options.integers("windows", "prefix", "tail", "facts")
    results = evaluate(
        model,
        texts or None,
        codecs,
        tokenizer,
        profile=profile,
        split=split,
        tp=tp,
        weights=weights,
        **sizes,
    )

    site = "KV cache"
    if split is not None:
        site = f"hidden state at {split}"
    elif tp is not None:
        site = f"sums of {tp} tensor-parallel ranks"
    elif weights:
        site = "weights"
    title = f"{name_of(model)}: {site}"
    if picture is not None:
        plot(results, title, Path(picture))
    note = f"\nThe profile takes {profile.nbytes / 2**20:.1f} MiB, once." if profile else ""
    return f"{title}\n{table(results)}{note}", {
        "model": name_of(model),
        "site": site,
        "profile_bytes": profile.nbytes if profile else None,
        "results": [fields(result) for result in results],
    }


def load_model(options: Options) -> tuple[Model, Any]:
    if not sys.stderr.isatty():
        transformers.utils.logging.disable_progress_bar()
    name = options.all["model"][0]
    placement = options.get("device-map") or ("cuda" if torch.cuda.is_available() else "cpu")
    if placement == "cuda" and "device-map" not in options.all and torch.cuda.device_count() > 1:
        placement = "auto" if importlib.util.find_spec("accelerate") else placement
    spread = placement in ("auto", "balanced", "balanced_low_0", "sequential")
    try:
        device = None if spread else torch.device(placement)
    except RuntimeError:
        raise UsageError(f"--device-map takes auto, cpu or cuda:N, not {placement!r}") from None
    # Most CPUs are far slower in 16 bits.
    dtype = options.get("dtype") or ("float32" if placement == "cpu" else "auto")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        model: Model = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=dtype, device_map=placement if spread else None, trust_remote_code=False
        )
        return model if spread else model.to(device), tokenizer
    except Exception as cause:
        raise Error(f"cannot load the model {name}: {cause}") from cause


def _texts(options: Options) -> list[Path]:
    paths = [Path(name) for name in options.all.get("text", [])]
    for path in paths:
        if not os.access(path, os.R_OK):
            raise Error(f"cannot read the text {path}: it does not exist, or is not readable")
    return paths
