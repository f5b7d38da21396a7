"""Divides a load among ranks: into rounds, in each of which every rank reads an equal share."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from ..box import Box, Shape
from ..plan import span_of
from .jobs import Job, make_job

_ALIGNMENT = 16  # of a piece in its share, so that it can be viewed as any dtype
_SMALLEST_GRAIN = 256  # bytes


@dataclass(frozen=True)
class Piece:
    job: Job
    index: Box | None  # into the job's result; None for all of it
    shape: Shape
    offset: int  # in its share

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.job.dtype.itemsize

    def as_job(self, device: torch.device) -> Job:
        job, part = self.job, self.index or self.job.part
        if self.index is not None and job.part is not None:
            part = job.part.narrow(self.index)
        return make_job(
            job.name, job.info, part=part, delta=job.delta, dtype=job.dtype, device=device
        )


@dataclass(frozen=True)
class Round:
    shares: list[list[Piece]]  # by rank
    unshared: list[Job]  # every rank reads these for itself
    finished: list[Job]  # the jobs that are whole after this round, in order

    @property
    def share_bytes(self) -> int:
        return max((_end(share) for share in self.shares), default=0)

    def reads(self, rank: int, device: torch.device) -> list[Job]:
        whole = [Piece(job, None, job.shape, 0) for job in self.unshared]
        return [piece.as_job(device) for piece in (*self.shares[rank], *whole)]


def _end(share: list[Piece]) -> int:
    end = share[-1].offset + share[-1].nbytes if share else 0
    return end + -end % _ALIGNMENT


def _can_share(job: Job) -> bool:
    """A piece of a compressed, transposed or DoRA-scaled tensor takes reading all of it."""
    plain = job.part is None and job.info._layout is None
    return (
        job.nbytes > 0 and not job.needs_norm and (plain or span_of(job.info, job.part) is not None)
    )


def divide(jobs: Sequence[Job], ranks: int, round_bytes: int) -> list[Round]:
    """Every rank computes the same rounds. Shares are equal in the bytes that they read."""
    shared = [job for job in jobs if _can_share(job)]
    stored = sum(job.stored_bytes for job in shared)
    count = max(1, -(-max(stored, sum(job.nbytes for job in shared)) // round_bytes))
    quota = max(1, -(-stored // (count * ranks)))
    rounds = [Round([[] for _ in range(ranks)], [], []) for _ in range(count)]

    is_shared, position, current = set(shared), 0, 0
    for job in jobs:
        if job in is_shared:
            for number, index, shape in _cut(job, position, quota):
                current, rank = divmod(number, ranks)
                share = rounds[current].shares[rank]
                share.append(Piece(job, None if shape == job.shape else index, shape, _end(share)))
            position += job.stored_bytes
        else:
            rounds[current].unshared.append(job)
        rounds[current].finished.append(job)
    return rounds


def _cut(job: Job, position: int, quota: int) -> Iterator[tuple[int, Box, Shape]]:
    """Cuts a job wherever the running count of stored bytes passes a multiple of `quota`."""
    shape = job.shape
    if not shape or position // quota == (position + job.stored_bytes - 1) // quota:
        yield position // quota, Box.whole(shape), shape
        return
    # Along the outermost axis whose steps are small enough to keep the shares even.
    axis, step = 0, job.stored_bytes // shape[0]
    while step > max(quota // 16, _SMALLEST_GRAIN):
        axis += 1
        step //= shape[axis]
    inner = tuple(slice(0, length, 1) for length in shape[axis + 1 :])
    for indices in itertools.product(*map(range, shape[:axis])):
        outer, start = tuple(slice(at, at + 1, 1) for at in indices), 0
        while start < shape[axis]:
            length = min(shape[axis] - start, -(-(quota - position % quota) // step))
            index = Box((*outer, slice(start, start + length, 1), *inner))
            yield position // quota, index, (*(1,) * axis, length, *shape[axis + 1 :])
            start, position = start + length, position + length * step
