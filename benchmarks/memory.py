"""Hold weight_loader to its promises on peak memory and on reading only what was selected."""

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from benchmarks import arguments, data, loaders, machine, report, targets, trials
from benchmarks.digests import Digests, digest
from benchmarks.loaders import Job, Tensors
from benchmarks.targets import Target
from benchmarks.trials import Comparison, Conditions, Contender

_LAYER = "model.layers.7."
_METHOD = (
    "The figures here are the worst trial's, not the median. Peak memory is the process's "
    "resident high-water mark over what it held after loading 1 MB. The stream's consumer digests "
    "each tensor and drops it. Bytes read are the larger of rchar and read_bytes in /proc/self/io, "
    "and include opening the checkpoint."
)


def main(argv: Sequence[str] | None = None) -> int:
    parser = arguments.parser("memory", __doc__)
    add = parser.add_argument
    add("--size", type=arguments.gigabytes, default=3.0, metavar="GB", help="to generate")
    add("--staging", type=arguments.count, default=128, metavar="MIB", help="the stream's budget")
    parser.set_defaults(trials=1)
    options = parser.parse_args(argv)

    rehearsal = data.rehearsal(options.data)
    llm = Job(data.llm(options.data, options.size))
    cast = replace(llm, dtype=torch.float16)
    small = Job(data.small_tensors(options.data, options.size / 2))
    sizes = {name: 2 * math.prod(shape) for name, shape in data.llm_shapes(options.size).items()}
    expected = {job: loaders.reference(job) for job in (llm, cast, small)}
    layer = {name: value for name, value in expected[llm].items() if name.startswith(_LAYER)}
    stream = partial(_stream, staging_bytes=options.staging << 20)
    comparisons: list[Comparison] = []

    def run(
        case: str, load: Callable[[Job], object], job: Job, state: Conditions, right: Digests
    ) -> Comparison:
        prepare = partial(loaders.rehearsed, load, job, rehearsal)
        ours = Contender("weight_loader", "ours", prepare, "weight_loader")
        case = f"{case}, {'cold' if state.cold else 'cached'}"
        comparisons.append(trials.compare(case, [ours], state, right, options.trials))
        return comparisons[-1]

    found = []
    for cold in (False, True):
        state = Conditions(llm.workload.files, llm.workload.nbytes, cold, spawn=options.spawn)
        for case, job in (("load", llm), ("load with a cast", cast), ("small tensors", small)):
            own = replace(state, files=job.workload.files, nbytes=job.workload.nbytes)
            found.append(_overhead(run(case, loaders.ours, job, own, expected[job])))
        streamed = run("stream", stream, llm, replace(state, fingerprint=dict), expected[llm])
        found.append(_stream_peak(streamed, (options.staging << 20) + max(sizes.values())))
        one_layer = replace(state, nbytes=sum(sizes[name] for name in layer))
        found.append(_excess_read(run("one layer", _load_layer, llm, one_layer, layer)))

    report.write(
        options.out / "memory",
        {"Memory and bytes read": f"- LLM: {llm.workload}\n- small tensors: {small.workload}"},
        comparisons,
        found,
        f"{trials.method(options.trials, options.spawn)} {_METHOD}",
        machine.describe(options.data),
    )
    return int(any(comparison.ours_failed for comparison in comparisons))


def _overhead(run: Comparison) -> Target:
    peak = run.results[0].peak_bytes
    over = None if peak is None else peak - run.conditions.nbytes  # bf16 and f16 are one size
    what = f"{run.case}: peak over the output"
    return Target(what, report.mebibytes(over), targets.LOAD_OVERHEAD_MIB, " MiB", at_most=True)


def _stream_peak(run: Comparison, allowed_bytes: int) -> Target:
    what = f"{run.case}: peak, against staging plus the largest tensor"
    peak = report.mebibytes(run.results[0].peak_bytes)
    return Target(what, peak, allowed_bytes / 2**20, " MiB", at_most=True)


def _excess_read(run: Comparison) -> Target:
    samples, wanted = run.results[0].samples, run.conditions.nbytes
    read = max((n or 0 for s in samples for n in (s.read_call_bytes, s.storage_bytes)), default=0)
    # Fewer bytes than the layer has means that the counters missed the reads.
    excess = 100 * (read / wanted - 1) if read >= wanted else None
    what = f"{run.case}: read beyond its {wanted / 1e6:.3g} MB"
    return Target(what, excess, targets.LAYER_READ_EXCESS_PERCENT, "%", at_most=True)


def _stream(job: Job, staging_bytes: int) -> Digests:
    import weight_loader

    digests = {}
    with weight_loader.open(job.workload.source) as checkpoint:
        for name, tensor in checkpoint.stream(staging_bytes=staging_bytes):
            digests[name] = digest(tensor)
            del tensor  # or the loop would hold it while the next one is read
    return digests


def _load_layer(job: Job) -> Tensors:
    import weight_loader

    return weight_loader.load(job.workload.source, _LAYER)


if __name__ == "__main__":
    sys.exit(main())
