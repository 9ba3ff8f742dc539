"""Takes every architecture through every feature. Exits with 1 on a wrong result or a crash."""

import argparse
import collections
import json
import sys
import warnings
from pathlib import Path

import families
import transformers as tf
import trials

_TITLES = {
    "dump": "Dumps",
    "store": "Store",
    "offloaded": "`OffloadedCache`",
    "attention": "`offload_attention`",
}
_CELLS = {trials.WORKS: "yes", trials.MISS: "no gain", trials.UNJUDGED: "unknown"}
#: What a reader calls each of `families.POPULAR`, in the order of the page's first table.
_NAMES = {
    "deepseek_v3": "DeepSeek-V3",
    "gemma2": "Gemma 2",
    "gemma3_text": "Gemma 3 (text model)",
    "gemma3": "Gemma 3 with images",
    "gemma4_text": "Gemma 4 (text model)",
    "glm4_moe": "GLM-4.5",
    "gpt2": "GPT-2",
    "gpt_oss": "gpt-oss",
    "lfm2": "LFM2",
    "llama": "Llama 2 and 3, SmolLM2",
    "llama4_text": "Llama 4 (text model)",
    "llava": "LLaVA",
    "mamba2": "Mamba 2",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "nemotron_h": "Nemotron-H",
    "phi3": "Phi-3",
    "qwen2": "Qwen2 and Qwen2.5",
    "qwen2_5_vl": "Qwen2.5-VL",
    "qwen3": "Qwen3",
    "qwen3_moe": "Qwen3 MoE",
    "qwen3_next": "Qwen3-Next",
    "qwen3_vl": "Qwen3-VL",
    "qwen3_5_text": "Qwen3.5 (text model)",
}
assert _NAMES.keys() == set(families.POPULAR)
#: The families that test_engines.py or test_connector_on_gpu.py, in tests/vllm, serves with the
#: connector. The sweep itself does not run vLLM.
_TESTED_IN_VLLM = {
    "llama",
    "mistral",
    "gemma2",
    "gemma3_text",
    "gemma4_text",
    "qwen3_5_text",
    "nemotron_h",
}
_START_MARK = "<!-- tests/sweep/sweep.py writes the page from here. -->"
_END_MARK = "<!-- tests/sweep/sweep.py writes the page up to here. -->"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", nargs="+", choices=trials.FEATURES, default=trials.FEATURES)
    parser.add_argument("--families", nargs="+", help='model types, or "popular" (default: all)')
    parser.add_argument("--json", type=Path, help="write the outcomes and their reasons here")
    parser.add_argument("--table", type=Path, help="rewrite the tables in this page")
    parser.add_argument(
        "--beside", type=Path, help="the --json of another version of transformers, for the table"
    )
    arguments = parser.parse_args()
    names = arguments.families or families.every_family()
    if names == ["popular"]:
        names = families.POPULAR
    if unknown := set(names) - set(families.every_family()):
        parser.error(f"transformers {tf.__version__} has no family {min(unknown)}")
    warnings.simplefilter("ignore")
    tf.logging.set_verbosity(tf.logging.CRITICAL)

    results = {"transformers": tf.__version__, "families": sweep(names, arguments.features)}
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))
    if arguments.table:
        others = [json.loads(arguments.beside.read_text())] if arguments.beside else []
        write_page(arguments.table, [*others, results])
    counts = collections.Counter(
        kind for row in results["families"].values() for kind, _ in row.values()
    )
    print(f"transformers {tf.__version__}:", ", ".join(f"{n} {k}" for k, n in counts.items()))
    return int(counts[trials.WRONG] + counts[trials.CRASH] > 0)


def sweep(names, features):
    rows = {}
    for name in names:
        trial = trials.Trial(name)
        rows[name] = {feature: trials.outcome_of(feature, trial) for feature in features}
        for feature, (kind, reason) in rows[name].items():
            print(f"{name:26} {feature:10} {kind:9} {reason}", flush=True)
    return rows


def write_page(page, versions):
    """Replaces the text between the page's two marks. `versions` lists each sweep's results."""
    before, _, rest = page.read_text().partition(_START_MARK)
    after = rest.partition(_END_MARK)[2]
    names = sorted({name for version in versions for name in version["families"]})
    cells = {name: tuple(_cell(versions, name, feature) for feature in _TITLES) for name in names}
    tested = " and ".join(version["transformers"] for version in versions)
    parts = [
        _START_MARK,
        "## Popular models",
        f"The sweep ran with transformers {tested}. CI retests the families in this table.",
        _popular_table(cells),
        "## All other families",
        "Families with the same results share a row. Search this page for your `model_type`.",
        _grouped_table({name: cells[name] for name in names if name not in _NAMES}),
        _END_MARK,
    ]
    page.write_text(before + "\n\n".join(parts) + after)


def _popular_table(cells):
    rows = [
        [title, f"`{name}`", *cells[name], "yes" if name in _TESTED_IN_VLLM else "not tested"]
        for name, title in _NAMES.items()
        if name in cells
    ]
    return _markdown(["Model", "`model_type`", *_TITLES.values(), "vLLM"], rows)


def _grouped_table(cells):
    """One row for all the families that have the same outcomes, the best outcomes first."""
    groups = collections.defaultdict(list)
    for name, outcomes in cells.items():
        groups[outcomes].append(name)
    order = sorted(groups, key=lambda outcomes: (-outcomes.count("yes"), -len(groups[outcomes])))
    rows = [[*outcomes, ", ".join(groups[outcomes])] for outcomes in order]
    return _markdown([*_TITLES.values(), "`model_type`"], rows)


def _markdown(header, rows):
    first, *others = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *others])


def _cell(versions, name, feature):
    """One cell of the table. Versions of transformers that cannot judge the family are ignored."""
    kinds = {
        version["transformers"]: version["families"][name][feature][0]
        for version in versions
        if feature in version["families"].get(name, ())
    }
    words = {v: _CELLS.get(kind, kind) for v, kind in kinds.items() if kind != trials.UNJUDGED}
    if len(set(words.values())) > 1:
        return ", ".join(f"{word} in {version}" for version, word in words.items())
    return next(iter(words.values()), _CELLS[trials.UNJUDGED])


if __name__ == "__main__":
    sys.exit(main())
