"""Runs jobs: checks what can be checked, then sends each device's share down its lane."""

import traceback
from collections.abc import Collection, Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import chain, groupby

import torch

from ..devices import gpus, host, slot_bytes
from ..errors import DeviceError
from .exchange import exchange, own_jobs
from .jobs import Job
from .lane import Finished, Lane, expected_bytes
from .mapping import map_jobs, mappable
from .options import Options
from .progress import Meter, reporting
from .staging import Prepared, plan_spans, prepare_files, stored_spans
from .windows import schedule


@dataclass(frozen=True)
class Plan:
    """What a load would do."""

    read_count: int
    read_bytes: int
    output_bytes: int


def estimate(jobs: Sequence[Job], options: Options) -> Plan:
    output_bytes = sum(job.nbytes for job in jobs)
    if options.group is not None:
        jobs = own_jobs(jobs, options, options.group)
    mapped = mappable(jobs) if options.io == "mmap" else {}
    count = size = 0
    for window in schedule(_except(jobs, mapped), options, streaming=False).windows:
        spans = [span for job in window.jobs for span in stored_spans(job)]
        reads = plan_spans(spans, options.read_bytes).reads
        count += len(reads)
        size += int(reads["aligned_length" if options.io == "direct" else "length"].sum())
    return Plan(count, size, output_bytes)


def run(
    jobs: Sequence[Job], options: Options, streaming: bool = False
) -> Generator[Finished, None, None]:
    """Checks the memory and the files now, and returns a generator that delivers the jobs.

    They come in order within each device. `streaming` says that the consumer drops tensors as it
    goes, so that only what is read ahead needs room.
    """
    offsets = mappable(jobs) if options.io == "mmap" and options.group is None else {}
    by_device = _by_device(jobs)
    for place, own in by_device.items():
        _check_memory(place, _except(own, offsets), options, streaming)
    if options.group is not None:
        return exchange(jobs, options, options.group, stream)
    files = prepare_files(jobs)
    return _deliver(by_device, files, options, streaming, map_jobs(offsets, files))


def _by_device(jobs: Sequence[Job]) -> dict[torch.device, Sequence[Job]]:
    places = [job.device for job in jobs]
    if jobs and places.count(places[0]) == len(jobs):  # far quicker than hashing each
        return {places[0]: jobs}
    return {place: [job for job in jobs if job.device == place] for place in dict.fromkeys(places)}


def _except(jobs: Sequence[Job], mapped: Collection[Job]) -> Sequence[Job]:
    return [job for job in jobs if job not in mapped] if mapped else jobs


def _check_memory(
    place: torch.device, jobs: Sequence[Job], options: Options, streaming: bool
) -> None:
    sizes = [job.nbytes for job in jobs if job.into is None]
    needed = sum(sizes)
    if streaming or place.type not in ("cpu", "cuda"):
        needed = min(needed, max(sizes, default=0) + options.staging_bytes)
    if place.type != "cuda":
        return host.check_memory(needed)
    if any(job.dtype is not job.info.dtype or job.delta for job in jobs):
        needed += slot_bytes(options.staging_bytes, expected_bytes(jobs), len(jobs))
    return gpus.check_memory(place, needed)


def _deliver(
    by_device: dict[torch.device, Sequence[Job]],
    files: Prepared,
    options: Options,
    streaming: bool,
    mapped: dict[Job, torch.Tensor],
) -> Generator[Finished, None, None]:
    with reporting(options.progress) as report:
        jobs = chain.from_iterable(by_device.values())
        meter = Meter(report, sum(job.stored_bytes for job in jobs) if report else 0)
        meter.show()
        # One device at a time: the disk is the limit, and so one ring is enough.
        for place, own in by_device.items():
            read = _except(own, mapped)
            with _out_of_memory(place), closing(Lane(place, read, files, options, meter)) as lane:
                runs = groupby(own, mapped.__contains__) if mapped else [(False, own)]
                for is_mapped, members in runs:
                    group = list(members)
                    if is_mapped:
                        options.tally.mapped += (size := sum(job.nbytes for job in group))
                        meter.advance(size)
                        yield group, [mapped.pop(job) for job in group]
                    else:
                        yield from lane.run(schedule(group, options, streaming))


@contextmanager
def _out_of_memory(place: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        traceback.clear_frames(error.__traceback__)
        if place.type != "cuda":
            raise DeviceError(f"{place} ran out of memory in mid-load: {error}") from None
        raise gpus.out_of_memory(place, f"The load ran out of memory on {place}") from None


@contextmanager
def releasing(results: Generator[Finished, None, None]) -> Iterator[Iterator[Finished]]:
    """Stops the pipeline on the way out. An error's traceback must not keep tensors alive."""
    try:
        with closing(results):
            yield results
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)
        raise


def load(jobs: Sequence[Job], options: Options) -> dict[str, torch.Tensor]:
    return collect(run(jobs, options))


def collect(results: Generator[Finished, None, None]) -> dict[str, torch.Tensor]:
    loaded: dict[str, torch.Tensor] = {}
    try:
        with releasing(results):
            for finished, tensors in results:
                loaded.update(zip([job.name for job in finished], tensors, strict=True))
                tensors.clear()
    except BaseException:
        loaded.clear()
        raise
    return loaded


def stream(
    jobs: Sequence[Job], options: Options
) -> Generator[tuple[str, torch.Tensor], None, None]:
    def one_by_one(
        results: Generator[Finished, None, None],
    ) -> Generator[tuple[str, torch.Tensor], None, None]:
        with releasing(results):
            for finished, tensors in results:
                tensors.reverse()
                try:
                    for job in finished:
                        yield job.name, _for_current_stream(tensors.pop())
                finally:
                    tensors.clear()

    return one_by_one(run(jobs, options, streaming=True))


def _for_current_stream(tensor: torch.Tensor) -> torch.Tensor:
    # It was allocated ahead, and the consumer may have turned to another stream since.
    if tensor.is_cuda:
        tensor.record_stream(torch.cuda.current_stream(tensor.device))
    return tensor
