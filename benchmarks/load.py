"""Load a checkpoint with weight_loader and its peers, and compare them with the bare hardware."""

import argparse
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch
from safetensors import SafetensorError

from benchmarks import arguments, chart, data, limits, loaders, machine, report, targets, trials
from benchmarks.trials import Comparison


@dataclass(frozen=True)
class Case:
    label: str
    cold: bool = False
    cast: bool = False
    small: bool = False
    mapped: bool = False


CASES = {
    "cached": Case("Cached"),
    "cached-cast": Case("Cached, with a cast", cast=True),
    "small": Case("Cached, 32 KiB tensors", small=True),
    "cold": Case("Cold", cold=True),
    "cold-cast": Case("Cold, with a cast", cold=True, cast=True),
    "mapped": Case("Mapped, cached", mapped=True),
    "mapped-cold": Case("Mapped, cold", cold=True, mapped=True),
}

_METHOD = (
    "Each loader first loads 1 MB, so that imports and kernel builds are not timed; opening the "
    "checkpoint is. Names, dtypes, shapes and a digest of the bytes must equal safetensors'. Rates "
    "count the checkpoint's bytes. A cast is to f16 (to bf16 from an f16 checkpoint). Tensors end "
    "in memory that the process owns, so a peer's mapped or borrowed tensors are cloned, unless a "
    "cast copies them anyway; the mapped cases touch every page instead. The bare disk is eight 8 "
    "MiB O_DIRECT reads in flight, with the data thrown away. The bare read is pread of the whole "
    "files into new huge pages, on a thread for each core. fastsafetensors and Run:ai's streamer "
    "bypass the page cache by default, so the cached cases also run them tuned to read through it "
    "('buffered'). Run:ai's streamer runs both with owned=True, which hands over views of its own "
    "large buffers, and with its default borrowed tensors cloned. The fastest peer, and so each "
    "target, counts all of those runs."
)


def main(argv: Sequence[str] | None = None) -> int:
    """Exits with 1 if weight_loader failed or was wrong. A missed target is only reported."""
    options, named = _parse(argv)
    reference = cache(loaders.reference)
    rehearsal = data.rehearsal(options.data)
    # All data is written before the first trial, so that no trial competes with writeback.
    workloads = {
        name: data.small_tensors(options.data, options.size)
        if CASES[name].small
        else named or data.llm(options.data, options.size)
        for name in options.cases
    }
    comparisons = []
    for name, workload in workloads.items():
        case = CASES[name]
        other = torch.bfloat16 if workload.dtype == "F16" else torch.float16
        job = loaders.Job(workload, options.device, other if case.cast else None)
        conditions = trials.Conditions(
            workload.files, workload.nbytes, case.cold, options.device, options.spawn
        )
        contenders = (
            loaders.mapping(job, rehearsal)
            if case.mapped
            else loaders.owning(job, rehearsal, case.cold) + limits.on_path(conditions)
        )
        expected = reference(job)
        comparisons.append(trials.compare(name, contenders, conditions, expected, options.trials))
    _report(options, comparisons, workloads)
    return int(any(comparison.ours_failed for comparison in comparisons))


def _parse(argv: Sequence[str] | None) -> tuple[argparse.Namespace, data.Workload | None]:
    parser = arguments.parser("load", __doc__)
    add = parser.add_argument
    add("checkpoint", nargs="?", help="a safetensors file, folder or hub id; else generated data")
    add(
        "--size",
        type=arguments.gigabytes,
        default=data.DEFAULT_GB,
        metavar="GB",
        help="to generate",
    )
    add("--cases", metavar="A,B", help=f"some of {','.join(CASES)}; else all that apply")
    add("--device", default="cpu", help="cpu or cuda:N")
    options = parser.parse_args(argv)

    if options.device == "cuda":
        options.device = "cuda:0"
    devices = ["cpu"]
    if options.device != "cpu":
        devices += [f"cuda:{i}" for i in range(torch.cuda.device_count())]
    if options.device not in devices:
        parser.error(f"no device {options.device}; this machine has {', '.join(devices)}")

    possible = [name for name, case in CASES.items() if options.device == "cpu" or not case.mapped]
    usual = [name for name in possible if not (options.checkpoint and CASES[name].small)]
    options.cases = options.cases.split(",") if options.cases else usual
    if unknown := [name for name in options.cases if name not in possible]:
        parser.error(f"no case {unknown[0]!r} on {options.device}; there are {', '.join(possible)}")
    try:
        return options, data.named(options.checkpoint) if options.checkpoint else None
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        parser.error(f"cannot read {options.checkpoint} as a safetensors checkpoint: {error}")


def _report(
    options: argparse.Namespace,
    comparisons: Sequence[Comparison],
    workloads: Mapping[str, data.Workload],
) -> None:
    inputs = {
        "generated small tensors"
        if CASES[name].small
        else options.checkpoint or "generated LLM": workload
        for name, workload in workloads.items()
    }
    read = "\n".join(f"- {name}: {workload}" for name, workload in inputs.items())
    peaks = report.comparison_table(
        comparisons, lambda _, result: report.mebibytes(result.peak_bytes), ratios=False
    )
    sections = {
        f"Loading to {options.device}, GB/s": f"{read}\n\n{report.comparison_table(comparisons)}",
        "Peak resident memory over the baseline, MiB": f"Mapped pages count too.\n\n{peaks}",
    }
    first_name, first = next(iter(inputs.items()))
    facts = machine.describe(first.files[0], options.device)
    method = f"{trials.method(options.trials, options.spawn)} {_METHOD}"
    stem: Path = options.out / "load"
    goals = targets.for_loading(comparisons, options.device)
    report.write(stem, sections, comparisons, goals, method, facts)

    if not importlib.util.find_spec("matplotlib"):
        print("No chart: matplotlib is not installed.", file=sys.stderr)
        return
    # Mapping copies nothing, so its rates do not belong on the same axis as the others.
    drawn = [c for c in comparisons if not CASES[c.case].mapped] or comparisons
    place = facts.get("GPU", "host memory")
    chart.draw(
        stem,
        {CASES[c.case].label: c for c in drawn},
        f"Loading a checkpoint into {place}",
        f"{Path(first_name).name}, {first.nbytes / 1e9:.3g} GB of {first.dtype.lower()}; "
        f"{facts['cores']} cores of {facts['CPU']}; median of {options.trials}",
    )


if __name__ == "__main__":
    sys.exit(main())
