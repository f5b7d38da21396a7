"""Cuts a load into windows: runs of jobs that are allocated, read and handed over together."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..bits import is_dense
from .jobs import Job
from .options import Options
from .staging import odd_jobs

# With nothing to bound, windows start small, so that reading starts at once, and then grow.
_FIRST_BYTES, _LARGEST_BYTES = 32 << 20, 1 << 30


@dataclass(frozen=True)
class Window:
    jobs: Sequence[Job]
    nbytes: int
    odd: list[int]  # the numbers of its odd jobs


@dataclass(frozen=True)
class Schedule:
    windows: list[Window]
    # How many bytes of windows may be alive at once. None: any two windows.
    budget: int | None


def needs_temporary(job: Job) -> bool:
    """Whether the device cannot write the result where it belongs."""
    native = job.device.type in ("cpu", "cuda")
    return not native or (job.into is not None and not is_dense(job.into))


def schedule(jobs: Sequence[Job], options: Options, streaming: bool) -> Schedule:
    """The jobs share a device."""
    odd = odd_jobs(jobs)
    # The first job stands for all that ask for a new tensor.
    written = [*jobs[:1], *[job for job in jobs if job.into is not None]]
    # Whether a window's memory is the pipeline's own, and must fit `staging_bytes`.
    bounded = streaming or bool(odd) or any(map(needs_temporary, written))
    sizes = [job.nbytes for job in jobs]
    ends = list(accumulate(sizes))
    limit = min(options.staging_bytes // 4, _LARGEST_BYTES) if bounded else _FIRST_BYTES
    windows, first = [], 0
    while first < len(jobs):
        before = ends[first] - sizes[first]
        end = bisect_right(ends, before + limit, first + 1)
        own = [n - first for n in odd[bisect_left(odd, first) : bisect_left(odd, end)]]
        windows.append(Window(jobs[first:end], ends[end - 1] - before, own))
        first, limit = end, limit if bounded else min(2 * limit, _LARGEST_BYTES)
    # The readers' buffers take a quarter of the staging, and part-filled huge pages some more.
    budget = options.staging_bytes * 5 // 8 + max(sizes, default=0) if bounded else None
    return Schedule(windows, budget)
