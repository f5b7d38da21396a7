"""Open a checkpoint of very many tensors and read every shape, beside safetensors' safe_open."""

import json
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

from safetensors import safe_open

from benchmarks import arguments, data, machine, report, targets, trials
from benchmarks.data import Workload
from benchmarks.digests import Digests
from benchmarks.targets import Target
from benchmarks.trials import Comparison, Contender, Timed

Shapes = Mapping[str, Sequence[int]]

_TENSORS_PER_SHARD = 625  # 160 shards for 100,000 tensors
_METHOD = (
    "The files are cached, and each contender first opens a tiny checkpoint. safe_open is handed "
    "the list of shards; only its second column also parses the index, as weight_loader does."
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.parser("open", __doc__)
    parser.add_argument(
        "--tensors", type=arguments.count, default=100_000, help="also run at a tenth and twice"
    )
    options = parser.parse_args(argv)
    rehearsal = data.rehearsal(options.data)
    runs = {}
    for count in (max(1, options.tensors // 10), options.tensors, 2 * options.tensors):
        shapes = data.expert_shapes(count, (8, 16))
        shards = -(-count // _TENSORS_PER_SHARD)
        workload = data.generate(options.data / f"open-{count}", shapes, shards)
        ready = partial(partial, _rehearsed, workload=workload, rehearsal=rehearsal)
        contenders = [
            Contender("weight_loader", "ours", ready(_ours), "weight_loader"),
            Contender("safe_open", "peer", ready(_safe_open)),
            Contender("safe_open and index", "peer", ready(_safe_open_with_index)),
        ]
        conditions = trials.Conditions(
            (*workload.files, workload.source / data.INDEX),
            workload.nbytes,
            spawn=options.spawn,
            fingerprint=_spelled,
        )
        case = f"{count:,} tensors in {shards} shards"
        runs[count] = trials.compare(case, contenders, conditions, _spelled(shapes), options.trials)

    comparisons = list(runs.values())
    times = report.comparison_table(comparisons, lambda _, result: result.seconds * 1e3)
    report.write(
        options.out / "open",
        {"Opening and reading every shape, ms": times},
        comparisons,
        _targets(runs),
        f"{trials.method(options.trials, options.spawn)} {_METHOD}",
        machine.describe(options.data),
    )
    return int(any(comparison.ours_failed for comparison in comparisons))


def _targets(runs: Mapping[int, Comparison]) -> list[Target]:
    found = [
        Target(f"{count:,} tensors, against safe_open", run.against_peer, targets.OPEN_SPEEDUP)
        for count, run in runs.items()
    ]
    each = {n: ours.seconds / n for n, run in runs.items() for ours in run.finished("ours")}
    for few, many in pairwise(runs):
        growth = each[many] / each[few] if few in each and many in each else None
        what = f"time per tensor, {many:,} against {few:,}"
        found.append(Target(what, growth, targets.LINEAR_GROWTH, at_most=True))
    return found


def _rehearsed(
    read: Callable[[Workload], Shapes], workload: Workload, rehearsal: Workload
) -> Timed:
    read(rehearsal)
    return partial(read, workload)


def _ours(workload: Workload) -> Shapes:
    import weight_loader

    with weight_loader.open(workload.source) as checkpoint:
        return {name: info.shape for name, info in checkpoint.items()}


def _safe_open(workload: Workload) -> Shapes:
    return _shapes_in(workload.files)


def _safe_open_with_index(workload: Workload) -> Shapes:
    shards = json.loads((workload.source / data.INDEX).read_bytes())["weight_map"].values()
    return _shapes_in(workload.source / shard for shard in set(shards))


def _shapes_in(files: Iterable[Path]) -> Shapes:
    shapes = {}
    for path in files:
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                shapes[name] = file.get_slice(name).get_shape()
    return shapes


def _spelled(shapes: Shapes) -> Digests:
    return {name: str(list(shape)) for name, shape in shapes.items()}


if __name__ == "__main__":
    sys.exit(main())
