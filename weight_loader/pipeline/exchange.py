"""group=: each rank reads its share, casts and fuses it, and the ranks exchange the results."""

import hashlib
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace

import torch

from ..devices import HOST
from ..devices.cpu import Allocator
from ..errors import MismatchError
from .jobs import Job
from .lane import Finished
from .options import Options
from .progress import Meter, reporting
from .ranks import Ranks
from .shares import Round, divide

Stream = Callable[[Sequence[Job], Options], Generator[tuple[str, torch.Tensor], None, None]]


def own_jobs(jobs: Sequence[Job], options: Options, ranks: Ranks) -> list[Job]:
    """What this rank would read, if the others had its staging."""
    rounds = divide(jobs, ranks.size, _round_bytes(options.staging_bytes))
    return [job for one in rounds for job in one.reads(ranks.rank, HOST)]


def _round_bytes(staging_bytes: int) -> int:
    # A quarter holds a round, and half is for reading ahead while the ranks exchange it.
    return max(1 << 16, staging_bytes // 4)


def exchange(
    jobs: Sequence[Job], options: Options, ranks: Ranks, stream: Stream
) -> Generator[Finished, None, None]:
    """Agrees with the other ranks now, and returns a generator that delivers every job."""
    place = ranks.device_for(jobs[0].device if jobs else HOST)
    answers = ranks.roll_call(_fingerprint(jobs, place), options.staging_bytes)
    if odd := [rank for rank, answer in enumerate(answers) if answer[0] != answers[0][0]]:
        ranks.awaited = False
        raise MismatchError(
            "With group=, every rank must ask for the same tensors, slices, dtypes and adapters, "
            f"but rank {odd[0]} differs from rank 0. Give each set of ranks that agree a group of "
            "its own."
        )
    rounds = divide(jobs, ranks.size, _round_bytes(min(staging for _, staging in answers)))
    alone = replace(
        options, group=None, progress=False, staging_bytes=max(1, options.staging_bytes // 2)
    )
    own = stream([job for one in rounds for job in one.reads(ranks.rank, place)], alone)

    def deliver() -> Generator[Finished, None, None]:
        try:
            yield [], []
            with closing(own), reporting(options.progress) as report:
                meter = Meter(report, sum(job.stored_bytes for job in jobs))
                yield from _run_rounds(
                    jobs, rounds, (tensor for _, tensor in own), ranks, place, meter
                )
        except BaseException as error:
            ranks.report(error)
            raise

    # Started here, so that closing it tells the others even if nothing was taken from it.
    results = deliver()
    next(results)
    return results


def _fingerprint(jobs: Sequence[Job], place: torch.device) -> int:
    digest = hashlib.blake2b(place.type.encode(), digest_size=7)
    for job in jobs:
        info = job.info
        digest.update(repr((info.name, info.dtype, info.shape, job.part, job.dtype)).encode())
        for data in job.delta.as_bytes() if job.delta else ():
            digest.update(data)
    return int.from_bytes(digest.digest(), "little")


def _run_rounds(
    jobs: Sequence[Job],
    rounds: list[Round],
    own: Iterator[torch.Tensor],
    ranks: Ranks,
    place: torch.device,
    meter: Meter,
) -> Iterator[Finished]:
    largest = max(one.share_bytes for one in rounds)
    outgoing = torch.empty(largest, dtype=torch.uint8, device=place)
    incoming = torch.empty(largest * ranks.size, dtype=torch.uint8, device=place)
    allocator = Allocator(sum(job.nbytes for job in jobs if job.into is None), len(jobs))
    results: dict[Job, torch.Tensor] = {}

    def result_of(job: Job) -> torch.Tensor:
        if job not in results:
            if job.into is not None:
                results[job] = job.into
            elif job.device == HOST:
                results[job] = allocator.allocate([job.shape], [job.dtype])[0][0]
            else:
                results[job] = torch.empty(job.shape, dtype=job.dtype, device=job.device)
        return results[job]

    for one in rounds:
        size = one.share_bytes
        for piece in one.shares[ranks.rank]:
            outgoing[piece.offset :][: piece.nbytes] = next(own).view(-1).view(torch.uint8)
        for job in one.unshared:
            _write(result_of(job), None, next(own))
        ranks.roll_call()
        ranks.awaited = one is not rounds[-1]
        if size:
            ranks.all_gather(incoming[: size * ranks.size], outgoing[:size])
        for rank, share in enumerate(one.shares):
            for piece in share:
                data = incoming[rank * size + piece.offset :][: piece.nbytes]
                _write(
                    result_of(piece.job), piece.index, data.view(piece.job.dtype).view(piece.shape)
                )
        # As without a group, what is handed over is complete, on whichever stream it is used.
        for device in {job.device for job in one.finished if job.device.type == "cuda"}:
            torch.cuda.current_stream(device).synchronize()
        meter.advance(sum(job.stored_bytes for job in one.finished))
        yield one.finished, [results.pop(job) for job in one.finished]


def _write(result: torch.Tensor, index: tuple[slice, ...] | None, values: torch.Tensor) -> None:
    with torch.inference_mode():
        (result if index is None else result[index]).copy_(values)
