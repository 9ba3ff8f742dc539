"""Takes every architecture through every feature. Exits with 1 on a wrong result or a crash."""

import argparse
import collections
import json
import sys
import textwrap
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
_CELLS = {trials.WORKS: "yes", trials.MISS: "no gain", trials.UNJUDGED: "?"}
_TABLE_MARK = "<!-- tests/sweep/sweep.py writes the rest of this page. -->"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--features", nargs="+", choices=trials.FEATURES, default=trials.FEATURES)
    parser.add_argument("--families", nargs="+", help='model types, or "popular" (default: all)')
    parser.add_argument("--json", type=Path, help="write the outcomes and their reasons here")
    parser.add_argument("--table", type=Path, help="rewrite the table at the end of this page")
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
        introduction = arguments.table.read_text().partition(_TABLE_MARK)[0]
        arguments.table.write_text(f"{introduction}{_TABLE_MARK}\n\n{table([*others, results])}")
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


def table(versions):
    """Returns Markdown with one row for all the families that have the same outcomes."""
    groups = collections.defaultdict(list)
    for name in sorted({name for version in versions for name in version["families"]}):
        groups[tuple(_cell(versions, name, feature) for feature in _TITLES)].append(name)
    tested = " and ".join(version["transformers"] for version in versions)
    lines = [
        *textwrap.wrap(f"With transformers {tested}. CI runs the families in bold.", 100),
        "",
        f"| {' | '.join(_TITLES.values())} | Families, by `model_type` |",
        "|---" * (len(_TITLES) + 1) + "|",
    ]
    for cells in sorted(groups, key=lambda cells: (-cells.count("yes"), -len(groups[cells]))):
        names = (f"**{name}**" if name in families.POPULAR else name for name in groups[cells])
        lines.append(f"| {' | '.join(cells)} | {', '.join(names)} |")
    return "\n".join(lines) + "\n"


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
