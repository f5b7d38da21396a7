"""Finds the bytes behind each job, and plans their reads.

Most tensors are one span of a file, which the device takes as it is. The rest (a transposed view, a
compressed member, a weight under DoRA) are first gathered in memory, and go on from there.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from ..bits import is_dense
from ..box import Box
from ..catalog import File, Memory, TensorInfo, in_memory
from ..delta import Delta
from ..devices import HOST
from ..devices.cpu import reinterpret
from ..dtypes import CASTABLE, KERNEL_SIZES
from ..plan import Integers, Reads, Span, chunks_of, covering_span, plan_reads, span_of
from ..sources import PreparedFiles
from .jobs import Job, stored_dtype

# For each file of the catalog, the one that its bytes are read from.
Prepared = Mapping[File | Memory, File]
# Reads spans into new tensors of bytes on the host, and waits for them.
Fetch = Callable[[list[Span]], list[torch.Tensor]]


@dataclass(frozen=True)
class Source:
    """Where a job that is not plain takes its bytes from."""

    span: Span
    dtype: torch.dtype
    delta: Delta | None  # of the part
    resident: torch.Tensor | None = None  # it is on the target's GPU already; the span is empty
    overflowed: bool = False


def prepare_files(jobs: Sequence[Job]) -> Prepared:
    """Fetches what is not here yet, and finds a changed file before any destination is written."""
    files = dict.fromkeys([job.info._file for job in jobs])
    for layout in filter(None, [job.info._layout for job in jobs]):
        files.update((chunk.file, None) for chunk in (() if callable(layout) else layout))
    in_place = any(job.into is not None for job in jobs)
    return PreparedFiles([file for file in files if not isinstance(file, Memory)], wait=in_place)


def odd_jobs(jobs: Sequence[Job]) -> list[int]:
    """The jobs that are more than a whole, row-major tensor with at most a native cast."""
    return [
        number
        for number, job in enumerate(jobs)
        if job.part
        or job.delta
        or job.info._layout is not None
        or (job.dtype is not job.info.dtype and not _is_native(job))
    ]


def _is_native(job: Job) -> bool:
    return job.dtype is job.info.dtype or (job.dtype in CASTABLE and job.info.dtype in CASTABLE)


def stored_spans(job: Job) -> list[Span]:
    """What a job reads from files, without reading it."""
    info, part = job.info, None if job.needs_norm else job.part
    if isinstance(info._file, Memory):
        return []
    if callable(info._layout):
        return [Span(info._file, info._offset, 1, info.nbytes, info.nbytes)]
    if (span := span_of(info, part)) is not None:
        return [span]
    itemsize = stored_dtype(info).itemsize
    return [covering_span(chunk, itemsize) for chunk in chunks_of(info, part)]


def find_source(job: Job, place: torch.device, fetch: Fetch) -> Source:
    info, delta = job.info, job.delta
    if delta is not None and job.needs_norm:
        whole = _gather(info, None, fetch)
        info, delta = in_memory(info.name, whole), delta.normalised(whole)
    if delta is not None and job.part is not None:
        delta = delta.part(info.shape, job.part)
    if _is_native(job) and (span := span_of(info, job.part)) is not None:
        return Source(span, stored_dtype(info), delta)

    tensor, overflowed = _gather(info, job.part, fetch), False
    if not _is_native(job):
        stored, tensor = tensor, tensor.to(job.dtype)
        overflowed = _lost_range(stored, tensor)
    if tensor.device != place:
        tensor = tensor.to(HOST)
    if not is_dense(tensor):
        tensor = tensor.resolve_conj().resolve_neg().contiguous()
    if tensor.device != HOST:
        return Source(Span(Memory(tensor), 0, 1, 0, 0), tensor.dtype, delta, tensor, overflowed)
    span = Span(Memory(tensor), 0, 1, tensor.nbytes, tensor.nbytes)
    return Source(span, tensor.dtype, delta, None, overflowed)


def _lost_range(stored: torch.Tensor, result: torch.Tensor) -> bool:
    if stored.is_complex() or result.is_complex() or result.dtype is torch.bool:
        return False
    if not result.is_floating_point():
        bounds, whole = torch.iinfo(result.dtype), stored.double().trunc()
        return not bool(((whole >= float(bounds.min)) & (whole <= float(bounds.max))).all())
    # Not by the result alone: some 8-bit floats have no infinity, and are clipped instead.
    limits, values = torch.finfo(result.dtype), stored.float()
    lost = ~result.float().isfinite() | (values.abs() > limits.max * (1 + limits.eps / 2))
    return bool((values.isfinite() & lost).any())


def _gather(info: TensorInfo, part: Box | None, fetch: Fetch) -> torch.Tensor:
    """The stored values of a part, perhaps as a strided view."""
    if callable(info._layout):
        whole = info._layout()
        assert (whole.dtype, whole.shape) == (info.dtype, info.shape), "a format's decoder is wrong"
        return whole if part is None else whole[part]
    dtype, chunks = stored_dtype(info), chunks_of(info, part)
    if (span := span_of(info, part)) is not None:
        shape = info.shape if part is None else part.shape
        return reinterpret(fetch([span])[0], dtype, shape)
    covered = fetch([covering_span(chunk, dtype.itemsize) for chunk in chunks])
    views = [
        data.view(dtype).as_strided(chunk.box.shape, chunk.strides)
        for data, chunk in zip(covered, chunks, strict=True)
    ]
    if len(views) == 1:
        return views[0]
    whole = torch.empty(info.shape if part is None else part.shape, dtype=dtype, device=HOST)
    for view, chunk in zip(views, chunks, strict=True):
        whole[chunk.box] = view
    return whole


def plan_spans(spans: Sequence[Span], read_bytes: int) -> Reads:
    geometry = np.array([span[1:] for span in spans], np.int64).reshape(-1, 4).T
    return _plan([span.file for span in spans], geometry, read_bytes)


def plan_jobs(jobs: Sequence[Job], sources: dict[int, Source], read_bytes: int) -> Reads:
    """Plans every job's span: the whole tensor, unless `sources` has another."""
    infos = [job.info for job in jobs]
    files = [info._file for info in infos]
    geometry = np.ones((4, len(jobs)), np.int64)
    geometry[0] = [info._offset for info in infos]
    geometry[2] = [info.nbytes for info in infos]
    geometry[3] = geometry[2]
    for number, source in sources.items():
        files[number], geometry[:, number] = source.span.file, source.span[1:]
    return _plan(files, geometry, read_bytes)


def _plan(files: list[File | Memory], geometry: Integers, read_bytes: int) -> Reads:
    numbers = {file: number for number, file in enumerate(dict.fromkeys(files))}
    file_numbers = np.fromiter(map(numbers.__getitem__, files), np.int64, len(files))
    return plan_reads(list(numbers), np.vstack((file_numbers, geometry)), read_bytes)


def aim(plan: Reads, jobs: Sequence[Job], sources: dict[int, Source], addresses: Integers) -> None:
    """Fills in each segment's cast, and the address that it is written at."""
    casts = np.zeros((2, len(jobs)), np.int64)
    if changed := [n for n, job in enumerate(jobs) if job.dtype is not job.info.dtype]:
        casts[0, changed] = [CASTABLE.get(stored_dtype(jobs[n].info), 0) for n in changed]
        casts[1, changed] = [CASTABLE.get(jobs[n].dtype, 0) for n in changed]
    for number, source in sources.items():
        dtype, fused = jobs[number].dtype, source.delta is not None and source.delta.up is not None
        converted = fused or source.dtype is not dtype
        casts[:, number] = (CASTABLE[source.dtype], CASTABLE[dtype]) if converted else 0

    segments = plan.segments
    source_type, target_type = casts[:, segments["tensor"]]
    offset = segments["position"] // KERNEL_SIZES[source_type] * KERNEL_SIZES[target_type]
    segments["source_type"], segments["target_type"] = source_type, target_type
    segments["target"] = addresses[segments["tensor"]] + offset
