"""Cuts a load into windows: runs of jobs that are allocated, read and handed over together."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from ..catalog import is_dense
from .jobs import Job
from .options import Options

# With nothing to bound, windows start small, so that reading starts at once, and then grow.
_FIRST_BYTES, _LARGEST_BYTES = 32 << 20, 1 << 30


@dataclass(frozen=True)
class Window:
    jobs: Sequence[Job]
    nbytes: int


@dataclass(frozen=True)
class Schedule:
    windows: list[Window]
    # How many bytes of windows may be alive at once. None: any two windows.
    budget: int | None


def needs_temporary(job: Job) -> bool:
    """Whether the device cannot write the result where it belongs."""
    native = job.device.type in ("cpu", "cuda")
    return not native or (job.into is not None and not is_dense(job.into))


def schedule(jobs: Sequence[Job], options: Options, bounded: bool) -> Schedule:
    """`bounded`: a window's memory is the pipeline's own, and must fit `staging_bytes`."""
    sizes = [job.nbytes for job in jobs]
    ends = list(accumulate(sizes))
    limit = min(options.staging_bytes // 4, _LARGEST_BYTES) if bounded else _FIRST_BYTES
    windows, first = [], 0
    while first < len(jobs):
        before = ends[first] - sizes[first]
        end = bisect_right(ends, before + limit, first + 1)
        windows.append(Window(jobs[first:end], ends[end - 1] - before))
        first, limit = end, limit if bounded else min(2 * limit, _LARGEST_BYTES)
    # The readers' buffers take a quarter of the staging, and part-filled huge pages some more.
    budget = options.staging_bytes * 5 // 8 + max(sizes, default=0)
    return Schedule(windows, budget if bounded else None)
