"""Draw the README's chart from the tables of docs/benchmarks.md. Needs matplotlib."""

from dataclasses import dataclass
from pathlib import Path

_DOCS = Path(__file__).parents[1] / "docs"


@dataclass(frozen=True)
class Panel:
    title: str
    section: str  # its first table is drawn
    column: str  # of ratios
    rows: tuple[str, ...]


_PANELS = (
    Panel("Into vLLM, on a CPU", "vLLM", "Speed-up", ("Cached", "Cold", "A mixture, cached")),
    Panel("Into SGLang, on a CPU", "SGLang", "Over its fastest setting", ("Cached", "Cold")),
    Panel(
        "Into host memory",
        "Loading",
        "Over the fastest peer",
        ("Cached", "Cold", "Cached, with a cast", "Tensors of 32 KiB"),
    ),
    Panel(
        "Onto an H200",
        "On a GPU",
        "Over the fastest peer",
        ("Cached", "Cold", "Cached, with a cast", "Tensors of 32 KiB"),
    ),
)


def ratios(page: str, panel: Panel) -> list[float]:
    section = page.split(f"\n## {panel.section}\n")[1]
    table = next(block for block in section.split("\n\n") if block.lstrip().startswith("|"))
    header, _, *rows = (
        [cell.strip() for cell in line.strip("|").split("|")] for line in table.strip().splitlines()
    )
    cells = {row[0]: row[header.index(panel.column)] for row in rows}
    return [float(cells[label].removesuffix("×")) for label in panel.rows]  # noqa: RUF001


def main() -> None:
    from matplotlib.figure import Figure

    page = (_DOCS / "benchmarks.md").read_text(encoding="utf-8")
    figure = Figure(figsize=(9, 3.9), layout="constrained")
    figure.suptitle("Load speed over the fastest alternative (the line is a tie)", weight="bold")
    grid = figure.subplots(2, 2, sharex=True, height_ratios=(3, 4))
    for axes, panel in zip(grid.flat, _PANELS, strict=True):
        values = ratios(page, panel)
        colours = ["#e4572e" if value >= 1 else "#8fb0c9" for value in values]
        axes.barh(panel.rows, values, 0.62, color=colours)
        for place, value in enumerate(values):
            axes.text(max(value, 1) + 0.08, place, f"{value:.2f}x", va="center", fontsize=9.5)
        axes.axvline(1, color="#333333", linewidth=0.9)
        axes.set(xticks=[], ylim=(2.5 if len(values) < 4 else 3.5, -0.5))
        axes.margins(x=0.15)
        axes.set_title(panel.title, loc="left", fontsize=11, weight="bold")
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    figure.savefig(_DOCS / "load.png", dpi=160)


if __name__ == "__main__":
    main()
