"""Shows the results of an evaluation, as a table and as a plot."""

from pathlib import Path
from typing import Any

from ._evaluate import Damage


def table(results: list[Damage]) -> str:
    """A row for each codec. Several texts add the worst figures, and a table for each text."""
    width = max(len(result.codec) for result in results)

    def rows(own: list[Damage]) -> list[str]:
        return [
            f"{'codec':{width}}   bits        KL   top-1  perplexity  recall",
            *(
                f"{r.codec:{width}}  {r.bits:5.2f}  {r.kl:8.5f}  {r.top1:6.1%}  "
                f"{r.perplexity_change:+10.2%}  {'-' if r.recall is None else f'{r.recall:.1%}':>6}"
                for r in own
            ),
        ]

    texts = results[0].by_text
    if not texts:
        return "\n".join(rows(results))
    lines = []
    for name in texts:
        lines += ["", name, *rows([result.by_text[name] for result in results])]
    worst = ["  most bits  worst KL  on"]
    for result in results:
        name = next(name for name, own in result.by_text.items() if own is result.worst)
        where = f"  {name}" if result.worst.kl else ""
        worst.append(f"  {_most_bits(result):9.2f}  {result.worst.kl:8.5f}{where}")
    lines += ["", f"The mean of the {len(texts)} texts, and the worst"]
    return "\n".join(lines + [a + b for a, b in zip(rows(results), worst, strict=True)])


def fields(result: Damage) -> dict[str, Any]:
    """One codec's result as JSON has it."""
    own = {name: value for name, value in vars(result).items() if name != "by_text"}
    if result.by_text:
        own["most_bits"], own["worst_kl"] = _most_bits(result), result.worst.kl
        own["by_text"] = {name: fields(each) for name, each in result.by_text.items()}
    return own


def _most_bits(result: Damage) -> float:
    return max((own.bits for own in result.by_text.values()), default=result.bits)


def plot(results: list[Damage], title: str, path: Path) -> None:
    """Damage against bits, with a line for each family of codecs. Exact ones are left out.

    Of several texts it draws the worst KL at the most bits, and the means faintly.
    """
    # Only plots need matplotlib.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    families: dict[str, list[Damage]] = {}
    for result in sorted(results, key=lambda result: result.bits):
        if result.kl > 0:
            families.setdefault(result.codec.partition(":")[0], []).append(result)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    texts = len(results[0].by_text)
    for family, members in families.items():
        style = "o-" if ":" in members[0].codec else "s"
        worst = [_most_bits(m) for m in members], [m.worst.kl for m in members]
        (line,) = axes.plot(*worst, style, label=family)
        if texts:
            means = [m.bits for m in members], [m.kl for m in members]
            axes.plot(*means, style, color=line.get_color(), alpha=0.25)
    axes.set(xlabel="bits a value", ylabel="KL divergence (lower is better)", yscale="log")
    axes.set_xlim(left=0)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend(title=f"Worst of {texts} texts (faint: mean)" if texts else None)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "widelane"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix.lower() == ".svg" else None)
