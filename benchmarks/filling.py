"""The time that an engine takes to fill a new model's parameters: what its benchmarks share."""

import gc
import multiprocessing
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import host, limits

OURS, BARE = "weight_loader", "bare read or disk"


class Case(NamedTuple):
    name: str
    folder: Path
    is_cold: bool

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(sorted(self.folder.glob("*.safetensors")))


class Sample(NamedTuple):
    seconds: float
    cached_share: float
    overhead: int  # peak resident bytes, beyond the parameters
    sums: list[int]  # of each parameter's bits


def alternate(
    case: Case, names: Sequence[str], trials: int, trial: Callable[[Case, str], Sample]
) -> dict[str, list[Sample]]:
    """Ours, these and the bare hardware take turns, each in a new process. They must agree."""
    gc.collect()  # or one that the imports made due lands on a contender's clock
    samples: dict[str, list[Sample]] = {name: [] for name in (OURS, *names, BARE)}
    for name in list(samples) * trials:
        run = partial(_bare, case) if name == BARE else partial(trial, case, name)
        samples[name].append(sample := _sample(case, run))
        if name != BARE and sample.sums != samples[OURS][0].sums:
            raise RuntimeError(f"{name} and {OURS} filled the parameters differently.")
        print(f"{case.name}, {name}: {sample.seconds:.2f} s", file=sys.stderr)
    return samples


def _sample(case: Case, trial: Callable[[], Sample]) -> Sample:
    for _ in range(3):  # a virtual machine may drop its page cache at any time
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
            sample = child.submit(trial).result()
        if case.is_cold or sample.cached_share > 0.99:
            return sample
    raise RuntimeError(f"{case.folder} does not stay in the page cache.")


def timed_load(case: Case, model: torch.nn.Module, load: Callable[[], object]) -> Sample:
    sample = _timed(case, load)
    words = [parameter.data.flatten().view(torch.int64) for parameter in model.parameters()]
    overhead = sample.overhead - sum(each.nbytes for each in words)
    return sample._replace(overhead=overhead, sums=[int(each.sum()) for each in words])


def _bare(case: Case) -> Sample:
    return _timed(case, (limits.disk if case.is_cold else limits.cached_read)(case.files))


def _timed(case: Case, function: Callable[[], object]) -> Sample:
    host.unshare_pages()
    (host.evict if case.is_cold else host.cache)(case.files)
    host.touch_and_free(sum(file.stat().st_size for file in case.files) // 2)
    share, before = host.cached_share(case.files), host.reset_peak_rss()
    started = time.perf_counter()
    _held = function()  # freeing it is not on the clock
    seconds = time.perf_counter() - started
    return Sample(seconds, share, host.counter("/proc/self/status", "VmHWM") - before, [])
