"""Shows the results of an evaluation, as a table and as a plot."""

from pathlib import Path

from ._evaluate import Damage


def table(results: list[Damage]) -> str:
    width = max(len(result.codec) for result in results)
    lines = [f"{'codec':{width}}   bits        KL   top-1  perplexity  recall"]
    for r in results:
        recall = "-" if r.recall is None else f"{r.recall:.1%}"
        lines.append(
            f"{r.codec:{width}}  {r.bits:5.2f}  {r.kl:8.5f}  {r.top1:6.1%}  "
            f"{r.perplexity_change:+10.2%}  {recall:>6}"
        )
    return "\n".join(lines)


def plot(results: list[Damage], title: str, path: Path) -> None:
    """Damage against bits, with a line for each family of codecs. Exact ones are left out."""
    # Only plots need matplotlib.
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    families: dict[str, list[Damage]] = {}
    for result in sorted(results, key=lambda result: result.bits):
        if result.kl > 0:
            families.setdefault(result.codec.partition(":")[0], []).append(result)
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for family, members in families.items():
        style = "o-" if ":" in members[0].codec else "s"
        axes.plot([m.bits for m in members], [m.kl for m in members], style, label=family)
    axes.set(xlabel="bits a value", ylabel="KL divergence (lower is better)", yscale="log")
    axes.set_xlim(left=0)
    axes.set_title(title, parse_math=False)
    axes.grid(alpha=0.3)
    axes.legend()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "widelane"}):
        figure.savefig(path, metadata={"Date": None} if path.suffix.lower() == ".svg" else None)
