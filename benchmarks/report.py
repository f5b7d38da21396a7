"""Results as Markdown for people and JSON for programs."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path

from benchmarks.targets import Target
from benchmarks.trials import Comparison, Result


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Markdown that also lines up in a terminal: labels to the left, figures to the right."""
    lines = [header, *rows]
    first, *widths = (max(3, *map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    return "\n".join(
        f"| {' | '.join([label.ljust(first), *map(str.rjust, cells, widths)])} |"
        for label, *cells in lines
    )


def figure(value: float | None, unit: str = "") -> str:
    return "" if value is None else f"{value:,.{2 if abs(value) < 10 else 1}f}{unit}"


def mebibytes(nbytes: int | None) -> float | None:
    return None if nbytes is None else nbytes / 2**20


def comparison_table(
    comparisons: Sequence[Comparison],
    value: Callable[[Comparison, Result], float | None] = Comparison.rate,
    *,
    ratios: bool = True,
) -> str:
    """A row for each case and a column for each contender; GB/s unless `value` says otherwise."""
    names = list(dict.fromkeys(result.name for c in comparisons for result in c.results))
    rows = []
    for c in comparisons:
        cells = {
            result.name: result.problem.split(":")[0]
            if result.problem
            else figure(value(c, result))
            for result in c.results
        }
        rows.append([c.case, *(cells.get(name, "") for name in names)])
    tuned = any(c.finished("tuned") for c in comparisons)
    for heading, column in (
        ("vs fastest peer", [c.against_peer for c in comparisons]),
        ("vs untuned peers", [c.against_fastest("peer") for c in comparisons if tuned]),
        ("vs baseline", [c.against_fastest("baseline") for c in comparisons]),
        ("vs hardware", [c.against_limit for c in comparisons]),
    ):
        if ratios and any(column):
            names.append(heading)
            for row, ratio in zip(rows, column, strict=True):
                row.append(figure(ratio, "x"))
    return table(["case", *names], rows)


def write(
    stem: Path,
    sections: Mapping[str, str],
    comparisons: Sequence[Comparison],
    targets: Sequence[Target],
    method: str,
    machine: Mapping[str, str],
) -> None:
    """Write `stem`.md and `stem`.json, and print the first. `sections` maps heading to text."""
    problems = _problems(comparisons)
    sections = {
        **sections,
        "Targets": _target_table(targets),
        "Problems": "\n".join(f"- {problem}" for problem in problems),
        "Method": method,
        "Machine": "\n".join(f"- {name}: {fact}" for name, fact in machine.items()),
    }
    text = "\n".join(f"## {heading}\n\n{body}\n" for heading, body in sections.items() if body)
    record = {
        "machine": machine,
        "method": method,
        "cases": [_record(comparison) for comparison in comparisons],
        "targets": [asdict(target) | {"verdict": target.verdict} for target in targets],
        "problems": problems,
    }
    stem.parent.mkdir(parents=True, exist_ok=True)
    stem.with_suffix(".md").write_text(text, encoding="utf-8")
    stem.with_suffix(".json").write_text(json.dumps(record, indent=2) + "\n")
    print(text)


def _target_table(targets: Sequence[Target]) -> str:
    rows = [
        [
            target.what,
            f"{'at most' if target.at_most else 'at least'} {target.bound:.4g}{target.unit}",
            _measured(target),
            target.verdict,
        ]
        for target in targets
    ]
    return table(["target", "bound", "measured", "verdict"], rows) if rows else ""


def _measured(target: Target) -> str:
    """With more digits where rounding would make a near miss look like the bound."""
    text = figure(target.measured, target.unit)
    close = text == figure(target.bound, target.unit)
    return f"{target.measured:.6g}{target.unit}" if close else text


def _problems(comparisons: Sequence[Comparison]) -> list[str]:
    cases: dict[str, list[str]] = {}
    for c in comparisons:
        found = [f"{result.name}: {result.problem}" for result in c.results if result.problem]
        shares = [sample.cached_share for result in c.results for sample in result.samples]
        if c.conditions.cold and max(shares, default=0) > 0.05:
            found.append(f"not truly cold: up to {max(shares):.0%} stayed in the page cache")
        if not c.conditions.cold and min(shares, default=1) < 0.95:
            found.append(f"not truly cached: as little as {min(shares):.0%} was in the page cache")
        for problem in found:
            cases.setdefault(problem, []).append(c.case)
    return [f"{problem} ({', '.join(names)})" for problem, names in cases.items()]


def _record(comparison: Comparison) -> dict[str, object]:
    results = [
        asdict(result)
        | {
            "seconds": result.seconds if result.samples else None,
            "gb_per_second": comparison.rate(result) if result.samples else None,
        }
        for result in comparison.results
    ]
    return {
        "case": comparison.case,
        "bytes": comparison.conditions.nbytes,
        "cold": comparison.conditions.cold,
        "device": comparison.conditions.device,
        "against_peer": comparison.against_peer,
        "against_limit": comparison.against_limit,
        "results": results,
    }
