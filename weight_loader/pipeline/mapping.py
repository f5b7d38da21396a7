"""io="mmap": tensors that are views of their files, where the stored bytes will do as they are."""

from collections import defaultdict
from collections.abc import Sequence

import torch

from ..devices import HOST
from ..devices.cpu import map_tensors
from ..plan import span_of
from ..sources import LocalFile
from .jobs import Job
from .staging import Prepared


def mappable(jobs: Sequence[Job]) -> dict[Job, int]:
    """The jobs that need no read, and the offset of each. Their files may still need fetching."""
    offsets: dict[Job, int] = {}
    ends: dict[object, int] = {}
    for job in jobs:
        info, offset = job.info, job.info._offset
        if job.into is not None or job.delta or job.dtype is not info.dtype or job.device != HOST:
            continue
        if job.part or info._layout is not None:
            span = span_of(info, job.part)
            if span is None or span.rows > 1 or span.file is not info._file:
                continue
            offset = span.offset
        # A misaligned tensor is read, and so is one that would share its bytes with another.
        if job.nbytes and offset % job.dtype.itemsize == 0 and offset >= ends.get(info._file, 0):
            offsets[job], ends[info._file] = offset, offset + job.nbytes
    return offsets


def map_jobs(offsets: dict[Job, int], files: Prepared) -> dict[Job, torch.Tensor]:
    """Maps each local file once."""
    by_file = defaultdict(list)
    for job in offsets:
        by_file[files.get(job.info._file)].append(job)
    mapped: dict[Job, torch.Tensor] = {}
    for file, jobs in by_file.items():
        if isinstance(file, LocalFile):
            shapes, dtypes = [job.shape for job in jobs], [job.dtype for job in jobs]
            tensors = map_tensors(file, [offsets[job] for job in jobs], shapes, dtypes)
            mapped.update(zip(jobs, tensors, strict=True))
    return mapped
