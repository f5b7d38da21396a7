"""Sharded .bin files beside torch.load, and CkptDatabase layer by layer and by single look-ups."""

import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file

from benchmarks import arguments, data, machine, report, targets, trials
from benchmarks.data import Workload
from benchmarks.digests import digest_all
from benchmarks.targets import Target
from benchmarks.trials import Comparison, Conditions, Contender, Timed

Tensors = dict[str, torch.Tensor]


_SHARDS = 3
_LOOKUPS = 500
_METHOD = (
    "The files are cached, and each contender first loads a tiny checkpoint. Opening is on the "
    "clock against torch.load, and off it in the CkptDatabase cases. A look-up is one call each of "
    "get_tensor_type, get_tensor_order, load_tensor and load_tensors_by_prefix."
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.parser("pytorch", __doc__)
    add = parser.add_argument
    add("source", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="in safetensors")
    add("--tensors", type=arguments.count, default=100_000, help="for the look-ups")
    options = parser.parse_args(argv)

    small = _as_bin(data.rehearsal(options.data), options.data / "bin-rehearsal")
    workload = data.named(options.source)
    folder = _as_bin(workload, options.data / ("bin-" + re.sub(r"\W+", "-", options.source)))
    expected = digest_all(_torch_load(folder))
    conditions = Conditions(tuple(folder.iterdir()), workload.nbytes, spawn=options.spawn)

    def compare(case: str, *contenders: Contender) -> Comparison:
        return trials.compare(case, contenders, conditions, expected, options.trials)

    whole = compare(
        "sharded .bin",
        Contender("weight_loader", "ours", partial(_rehearsed, _ours, folder, small)),
        Contender("torch.load", "peer", partial(_rehearsed, _torch_load, folder, small)),
    )
    layered = compare(
        "load_tensors_by_prefix",
        Contender("layer by layer", "ours", partial(_by_prefix, folder, small, True)),
        Contender("in one call", "peer", partial(_by_prefix, folder, small, False)),
    )
    few, many = (
        _lookups(count, options.data, options.trials, options.spawn)
        for count in (max(1, options.tensors // 100), options.tensors)
    )
    cost = 1 / layered.against_peer if layered.against_peer else None
    times = [result.seconds for run in (few, many) for result in run.finished("ours")]
    growth = times[1] / times[0] if len(times) == 2 else None
    comparisons = [whole, layered, few, many]
    report.write(
        options.out / "pytorch",
        {
            "PyTorch checkpoints, GB/s": report.comparison_table([whole]),
            "CkptDatabase, GB/s": report.comparison_table([layered], ratios=False),
            "A look-up, microseconds": report.comparison_table(
                [few, many], lambda _, result: result.seconds / _LOOKUPS * 1e6
            ),
        },
        comparisons,
        [
            Target("sharded .bin, against torch.load", whole.against_peer, targets.PYTORCH_SPEEDUP),
            Target("layer by layer, time over one call", cost, targets.LAYERED_COST, at_most=True),
            Target(
                f"a look-up, {many.case} over {few.case}",
                growth,
                targets.LINEAR_GROWTH,
                at_most=True,
            ),
        ],
        f"{trials.method(options.trials, options.spawn)} {_METHOD}",
        machine.describe(options.data),
    )
    return int(any(comparison.ours_failed for comparison in comparisons))


def _as_bin(workload: Workload, folder: Path) -> Path:
    """The same tensors, saved again by torch.save in shards with an index. Reused if there."""
    if not folder.exists():
        draft = folder.with_name(f"{folder.name}.partial")
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        tensors = {name: t for file in workload.files for name, t in load_file(file).items()}
        weight_map = {
            name: f"pytorch_model-{number * _SHARDS // len(tensors) + 1:05}-of-{_SHARDS:05}.bin"
            for number, name in enumerate(tensors)
        }
        for shard in set(weight_map.values()):
            own = {name: t.clone() for name, t in tensors.items() if weight_map[name] == shard}
            torch.save(own, draft / shard)
        (draft / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": weight_map}))
        os.replace(draft, folder)
    return folder


def _rehearsed(load: Callable[[Path], Tensors], folder: Path, small: Path) -> Timed:
    load(small)
    return partial(load, folder)


def _ours(folder: Path) -> Tensors:
    import weight_loader

    return weight_loader.load(folder)


def _torch_load(folder: Path) -> Tensors:
    shards = [torch.load(shard, weights_only=True) for shard in sorted(folder.glob("*.bin"))]
    return {name: tensor for shard in shards for name, tensor in shard.items()}


def _by_prefix(folder: Path, small: Path, layered: bool) -> Timed:
    import weight_loader

    weight_loader.CkptDatabase(small).load_tensors_by_prefix("", "cpu", False)
    database = weight_loader.CkptDatabase(folder)
    layers = (re.sub(r"(\.\d+\.).*", r"\1", name) for name in database.get_pretrain_tensor_names())
    prefixes = list(dict.fromkeys(layers)) if layered else [""]
    return lambda: {
        name: tensor
        for prefix in prefixes
        for name, [tensor] in database.load_tensors_by_prefix(prefix, "cpu", False).items()
    }


def _lookups(count: int, root: Path, rounds: int, spawn: bool) -> Comparison:
    shapes = data.expert_shapes(count, (8, 16))
    workload = data.generate(root / f"lookup-{count}", shapes, -(-count // 625))
    names = (list(shapes)[:: max(1, count // _LOOKUPS)] * _LOOKUPS)[:_LOOKUPS]
    stored = {name: t for file in workload.files for name, t in load_file(file).items()}
    return trials.compare(
        f"{count:,} tensors",
        [Contender("weight_loader", "ours", partial(_look_up, workload.source, names))],
        Conditions(workload.files, workload.nbytes, spawn=spawn),
        digest_all({name: stored[name] for name in names}),
        rounds,
    )


def _look_up(folder: Path, names: list[str]) -> Timed:
    import weight_loader

    database = weight_loader.CkptDatabase(folder)

    def look_up(name: str) -> torch.Tensor:
        database.get_tensor_order(name)
        database.load_tensors_by_prefix(name, "cpu", False)
        return database.load_tensor(name, database.get_tensor_type(name))[0]

    look_up(names[0])
    return lambda: {name: look_up(name) for name in names}


if __name__ == "__main__":
    sys.exit(main())
