"""Real SGLang: the time to fill a new model's parameters, with our loader and with its own.

Run it in the environment that `make test-sglang` builds.
"""

import os
import statistics
import tempfile
from functools import partial
from importlib import import_module
from pathlib import Path

from benchmarks import arguments, machine, report
from benchmarks.filling import OURS, Case, Sample, alternate, timed_load
from benchmarks.process import call_fresh
from benchmarks.targets import SGLANG_SPEEDUPS, Target
from tests.engines.sglang.serving import ENVIRONMENT
from tests.engines.vllm.serving import download

DEFAULT = "default"
# Each contender's server arguments, and its extra config.
PEERS = {
    DEFAULT: ({}, {}),
    "one thread": ({}, {"enable_multithread_load": False}),
    "prefetch": ({"weight_loader_prefetch_checkpoints": True}, {}),
    "no mmap": ({"weight_loader_disable_mmap": True}, {}),
}
METHOD = (
    "Medians. Loading is the loader's load_weights, with its post-processing, into a newly made "
    "model in a new process. The loaders alternate, and must agree."
)


def main() -> None:
    parser = arguments.parser("sglang", __doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    given = parser.parse_args()
    os.environ.update(ENVIRONMENT)
    folder = Path(given.model) if Path(given.model).is_dir() else download(given.model)
    samples = call_fresh(partial(_trials, folder, given.trials), spawn=True)

    rows, targets = [], []
    for case, own in samples.items():
        seconds = {name: statistics.median(s.seconds for s in each) for name, each in own.items()}
        speedups = seconds[DEFAULT] / seconds[OURS], min(map(seconds.get, PEERS)) / seconds[OURS]
        rows.append([case, *map(report.figure, seconds.values())])
        rows[-1] += [report.figure(speedup, "x") for speedup in speedups]
        targets.append(Target(f"{case}, against the default", speedups[0], SGLANG_SPEEDUPS[case]))
    table = report.table(["case", *samples["cached"], "vs default", "vs its best"], rows)
    sections = {"Model": given.model, "Loading the weights, in seconds": table}
    facts = machine.describe(folder, packages=["sglang"])
    report.write(given.out / "sglang", sections, [], targets, METHOD, facts)


def _trials(folder: Path, trials: int) -> dict[str, dict[str, list[Sample]]]:
    for module in ("tests.engines.sglang.building", "weight_loader.engines.sglang.scheduler"):
        import_module(module)  # here, and not in each trial
    import_module("sglang.srt.models.registry")
    cases = Case("cold", folder, True), Case("cached", folder, False)
    return {case.name: alternate(case, list(PEERS), trials, _trial) for case in cases}


def _trial(case: Case, name: str) -> Sample:
    from tests.engines.sglang.building import new_model, set_up

    settings, extra = PEERS.get(name, ({}, {}))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE"] = f"file://{scratch}/ranks"
        config = set_up(case.folder, **settings)
        return timed_load(case, *new_model(config, OURS if name == OURS else "auto", **extra))


if __name__ == "__main__":
    main()
