"""The command-line options that every benchmark takes."""

import argparse
import math
from pathlib import Path

from benchmarks import data


def parser(module: str, description: str | None) -> argparse.ArgumentParser:
    result = argparse.ArgumentParser(
        f"python -m benchmarks.{module}",
        description=description,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = result.add_argument
    add("--trials", type=count, default=3, metavar="N", help="trials of each contender")
    add("--out", type=Path, default=Path("build/bench"), metavar="DIR", help="where reports go")
    add("--data", type=Path, default=data.DEFAULT_ROOT, metavar="DIR", help="for generated data")
    add("--spawn", action="store_true", help="a new interpreter for each trial, not a fork: slow")
    return result


def count(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not 1 or more")
    return int(text)


def gigabytes(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a size above 0")
    return float(text)
