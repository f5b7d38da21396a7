"""A bar chart of rates: a group for each case, a bar for each contender. Needs matplotlib."""

from collections.abc import Mapping
from itertools import cycle
from pathlib import Path

from benchmarks.trials import Comparison, Role

_COLOURS: dict[Role, tuple[str, ...]] = {
    "ours": ("#e4572e",),
    "baseline": ("#f2b5a0",),
    "peer": ("#2f4b66", "#5b7f9f", "#8fb0c9", "#c3d5e3", "#8d7fb0"),
    "tuned": ("#4f9d8f", "#9fd0c7"),
    "limit": ("#6b6b6b", "#a8a8a8"),
}


def draw(stem: Path, groups: Mapping[str, Comparison], title: str, subtitle: str) -> None:
    """Write `stem`.svg and `stem`.png. `groups` maps each label on the axis to its results."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(7.5, 2.4 * len(groups)), 4.4), layout="constrained")
    axes = figure.subplots()
    palettes = {role: cycle(colours) for role, colours in _COLOURS.items()}
    colours: dict[str, str] = {}
    width = 0.88 / max(len(comparison.results) for comparison in groups.values())
    for place, comparison in enumerate(groups.values()):
        for i, result in enumerate(comparison.results):
            ours, bare = result.role == "ours", result.role == "limit"
            first = result.name not in colours
            if first:
                colours[result.name] = next(palettes[result.role])
            rate = comparison.rate(result) if result.samples else 0
            bar = axes.bar(
                place + (i - (len(comparison.results) - 1) / 2) * width,
                rate,
                width * 0.88,
                label=result.name if first else None,
                color="white" if bare else colours[result.name],
                edgecolor=colours[result.name],
                hatch="////" if bare else None,
                linewidth=0.7,
            )
            axes.bar_label(
                bar,
                [result.problem.split(":")[0] if result.problem else f"{rate:.1f}"],
                padding=2,
                rotation=90 if result.problem else 0,
                fontsize=9.5 if ours else 8,
                fontweight="bold" if ours else "normal",
            )
    labels = [
        f"{label}\n{c.against_peer:.1f}x the fastest peer" if c.against_peer else label
        for label, c in groups.items()
    ]
    axes.set_xticks(range(len(groups)), labels)
    axes.set_ylabel("GB/s (higher is better)")
    axes.margins(x=0.02, y=0.08)
    axes.tick_params(length=0, pad=6)
    axes.grid(axis="y", color="#e8e8e8")
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_title(title, loc="left", pad=24, fontweight="bold", fontsize=13)
    axes.text(0, 1.03, subtitle, transform=axes.transAxes, fontsize=9, color="#555555")
    figure.legend(loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.savefig(stem.with_suffix(".svg"), metadata={"Date": None}, bbox_inches="tight")
    figure.savefig(stem.with_suffix(".png"), dpi=160, bbox_inches="tight")
