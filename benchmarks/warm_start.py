"""Warm-start a layer of very many features, and see that the time grows linearly."""

import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from benchmarks import arguments, machine, report, targets, trials
from benchmarks.digests import Digests, digest_all
from benchmarks.targets import Target
from benchmarks.trials import Comparison, Contender, Timed

_WIDTH = 32
_METHOD = (
    f"One float32 tensor has a row of {_WIDTH} for each feature. The new list is shuffled, and a "
    "tenth of it is new and drawn at random. The time covers matching the names, reading, moving, "
    "hashing, writing and fsync. Every kept row is checked."
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.parser("warm_start", __doc__)
    parser.add_argument(
        "--features", type=arguments.count, default=1_000_000, help="also run at half and twice"
    )
    options = parser.parse_args(argv)
    options.data.mkdir(parents=True, exist_ok=True)
    runs = {}
    for count in (max(1, options.features // 2), options.features, 2 * options.features):
        with tempfile.TemporaryDirectory(dir=options.data) as scratch:
            source = Path(scratch, "old.safetensors")
            rows = torch.arange(count, dtype=torch.float32)[:, None].repeat(1, _WIDTH)
            save_file({"kernel": rows}, source)
            order = _order(count)
            expected = digest_all({"kept": rows[order[order < count]]})
            conditions = trials.Conditions(
                (source,), rows.nbytes, spawn=options.spawn, fingerprint=partial(_kept, count)
            )
            ours = Contender("weight_loader", "ours", partial(_ours, source, count))
            case = f"{count:,} features"
            runs[count] = trials.compare(case, [ours], conditions, expected, options.trials)

    comparisons = list(runs.values())
    times = report.comparison_table(comparisons, lambda _, result: result.seconds)
    report.write(
        options.out / "warm_start",
        {"Warm start, seconds": times},
        comparisons,
        _targets(runs, options.features),
        f"{trials.method(options.trials, options.spawn)} {_METHOD}",
        machine.describe(options.data),
    )
    return int(any(comparison.ours_failed for comparison in comparisons))


def _targets(runs: Mapping[int, Comparison], count: int) -> list[Target]:
    seconds = {n: ours.seconds for n, run in runs.items() for ours in run.finished("ours")}
    found = [Target(f"{count:,} features", seconds.get(count), targets.REMAP_SECONDS, " s", True)]
    for few, many in pairwise(runs):
        measured = few in seconds and many in seconds
        growth = seconds[many] / many / (seconds[few] / few) if measured else None
        what = f"time per feature, {many:,} against {few:,}"
        found.append(Target(what, growth, targets.LINEAR_GROWTH, at_most=True))
    return found


def _order(count: int) -> torch.Tensor:
    """The new list, as numbers. Those from `count` on are new features."""
    return torch.from_numpy(np.random.default_rng(0).permutation(count) + count // 10)


def _ours(source: Path, count: int) -> Timed:
    import weight_loader

    lists = tuple([f"feature.{n}" for n in each] for each in (range(count), _order(count).tolist()))
    dest = source.with_name(f"new-{os.getpid()}.safetensors")

    def run() -> Path:
        weight_loader.warm_start(source, dest, {"inputs": lists}, {"kernel": {0: "inputs"}})
        return dest

    return run


def _kept(count: int, dest: Path) -> Digests:
    kept = load_file(dest)["kernel"][_order(count) < count]
    dest.unlink()
    return digest_all({"kept": kept})


if __name__ == "__main__":
    sys.exit(main())
