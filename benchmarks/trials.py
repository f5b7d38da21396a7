"""Time contenders on one task: a process per trial, interleaved, each result checked."""

import gc
import importlib.util
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch

from benchmarks import host
from benchmarks.digests import Digests, difference, digest_all
from benchmarks.process import TrialError, call_fresh

Role = Literal["ours", "baseline", "peer", "tuned", "limit"]
Timed = Callable[[], Any]


@dataclass(frozen=True)
class Contender:
    """`prepare` runs in the trial's process before the clock, and returns the call to time.

    It is pickled, so it is a module's function or a `partial` of one. A "tuned" one is a peer
    with a setting changed to suit the case. A "limit" is bare hardware, with no result to check.
    """

    name: str
    role: Role
    prepare: Callable[[], Timed]
    module: str = "torch"  # reported as not installed if this is absent


@dataclass(frozen=True)
class Conditions:
    """The state of the machine when the clock starts, and how a result is checked after it."""

    files: tuple[Path, ...]
    nbytes: int
    cold: bool = False
    device: str = "cpu"
    spawn: bool = False
    fingerprint: Callable[[Any], Digests] = digest_all


@dataclass(frozen=True)
class Sample:
    """One trial. A counter is None where the system does not offer it."""

    seconds: float
    cached_share: float  # of the files, when the clock started
    peak_bytes: int | None  # resident, over what the process held when the clock started
    read_call_bytes: int | None  # returned by read calls
    storage_bytes: int | None  # fetched from the disk, by read calls or page faults


@dataclass(frozen=True)
class Result:
    """A contender's trials. One with a `problem` has no samples: a wrong answer has no speed."""

    name: str
    role: Role
    samples: tuple[Sample, ...] = ()
    problem: str | None = None

    @property
    def seconds(self) -> float:
        return statistics.median(sample.seconds for sample in self.samples)

    @property
    def peak_bytes(self) -> int | None:
        return max((s.peak_bytes for s in self.samples if s.peak_bytes is not None), default=None)


@dataclass(frozen=True)
class Comparison:
    """Every contender's result on one task. A ratio above 1 means that we are faster."""

    case: str
    conditions: Conditions
    results: tuple[Result, ...]

    def finished(self, *roles: Role) -> list[Result]:
        """Those of these roles that gave right answers, fastest first."""
        results = [result for result in self.results if result.role in roles and result.samples]
        return sorted(results, key=lambda result: result.seconds)

    def rate(self, result: Result) -> float:
        """GB/s of the checkpoint's bytes."""
        return self.conditions.nbytes / result.seconds / 1e9

    @property
    def against_peer(self) -> float | None:
        return self.against_fastest("peer", "tuned")

    def against_fastest(self, *roles: Role) -> float | None:
        ours, rivals = self.finished("ours"), self.finished(*roles)
        return rivals[0].seconds / ours[0].seconds if ours and rivals else None

    @property
    def against_limit(self) -> float | None:
        """Against the slowest piece of hardware on the path, if all of them were measured."""
        ours, limits = self.finished("ours"), self.finished("limit")
        complete = all(result.samples for result in self.results if result.role == "limit")
        return limits[-1].seconds / ours[0].seconds if ours and limits and complete else None

    @property
    def ours_failed(self) -> bool:
        return any(result.problem for result in self.results if result.role == "ours")


def compare(
    case: str,
    contenders: Sequence[Contender],
    conditions: Conditions,
    expected: Digests,
    trials: int,
) -> Comparison:
    """Run each contender `trials` times, in turns that start one further along each round.

    Where BENCH_BASELINE names a built checkout of another commit, ours also run on that code.
    """
    if baseline := os.environ.get("BENCH_BASELINE"):
        earlier = (
            Contender(f"{c.name}, baseline", "baseline", partial(_on_code_of, baseline, c))
            for c in contenders
            if c.role == "ours"
        )
        contenders = [*contenders, *earlier]
    results = [
        Result(c.name, c.role, (), None if importlib.util.find_spec(c.module) else "not installed")
        for c in contenders
    ]
    for round_ in range(trials):
        for turn in range(len(contenders)):
            i = (round_ + turn) % len(contenders)
            if not results[i].problem:
                results[i] = _add_trial(results[i], contenders[i], conditions, expected)
    for result in results:
        outcome = result.problem or f"{result.seconds:.3f} s"
        print(f"{case}: {result.name}: {outcome}", file=sys.stderr)
    return Comparison(case, conditions, tuple(results))


def method(trials: int, spawn: bool) -> str:
    """The method in words, for a report."""
    origin = (
        "a new interpreter"
        if spawn
        else "a new process, forked from one that has only imported torch, numpy and safetensors, "
        "with its copy-on-write faults taken beforehand"
    )
    return (
        f"Median of {trials} trial(s), contenders interleaved. Each trial runs in {origin}. "
        "Before the clock, the files are read into the page cache or dropped from it with "
        "POSIX_FADV_DONTNEED, and three times their size in memory (less if that is not free) is "
        "touched and freed. Every trial's result is checked after the clock."
    )


def _on_code_of(checkout: str, contender: Contender) -> Timed:
    sys.path.insert(0, checkout := os.path.abspath(checkout))
    if not Path(importlib.import_module("weight_loader").__file__ or "").is_relative_to(checkout):
        raise ValueError(f"weight_loader was not imported from {checkout}")
    return contender.prepare()


def _add_trial(
    result: Result, contender: Contender, conditions: Conditions, expected: Digests
) -> Result:
    try:
        sample, digests = call_fresh(partial(_trial, contender, conditions), spawn=conditions.spawn)
    except TrialError as error:
        return replace(result, samples=(), problem=f"failed: {error}")
    if digests is not None and (wrong := difference(digests, expected)):
        return replace(result, samples=(), problem=f"wrong: {wrong}")
    return replace(result, samples=(*result.samples, sample))


def _trial(contender: Contender, conditions: Conditions) -> tuple[Sample, Digests | None]:
    timed = contender.prepare()
    _synchronize(conditions.device)
    gc.collect()  # or a full collection that the imports made due lands on one contender's clock
    (host.evict if conditions.cold else host.cache)(conditions.files)
    host.touch_and_free(conditions.nbytes)
    cached_share = host.cached_share(conditions.files)
    before = (host.reset_peak_rss(), *_io_counters())

    start = time.perf_counter()
    output = timed()
    _synchronize(conditions.device)
    seconds = time.perf_counter() - start

    after = (host.counter("/proc/self/status", "VmHWM"), *_io_counters())
    growth = [None if a is None or b is None else a - b for a, b in zip(after, before, strict=True)]
    digests = None if contender.role == "limit" else conditions.fingerprint(output)
    return Sample(seconds, cached_share, *growth), digests


def _io_counters() -> list[int | None]:
    return [host.counter("/proc/self/io", field) for field in ("rchar", "read_bytes")]


def _synchronize(device: str) -> None:
    if torch.device(device).type == "cuda":
        torch.cuda.synchronize(device)
