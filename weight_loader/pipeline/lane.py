"""The pipeline for one device: each window is planned, allocated, transferred and finished."""

import warnings
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ..devices import CpuDevice, CudaDevice, Device, Pending, Reader, Transfer
from ..devices.cpu import Allocator
from ..dtypes import dtype_name
from ..errors import CastOverflowWarning, quote
from ..plan import Integers, Reads, Span
from .jobs import Job
from .options import Options
from .progress import Meter
from .staging import Prepared, Source, aim, find_source, plan_jobs, plan_spans
from .windows import Schedule, Window, needs_temporary

# Python handles Ctrl-C and reports progress between waits.
_WAIT_SECONDS = 0.05

Finished = tuple[Sequence[Job], list[torch.Tensor]]


@dataclass(frozen=True)
class _Flight:
    window: Window
    sources: dict[int, Source]
    transfer: Transfer
    pending: Pending


class Lane:
    """Holds one device's threads and buffers. Closing it stops them, wherever they are."""

    def __init__(
        self,
        place: torch.device,
        jobs: Sequence[Job],
        files: Prepared,
        options: Options,
        meter: Meter,
    ) -> None:
        self._place, self._files, self._options, self._meter = place, files, options, meter
        self._reader = Reader(place, options.io, options.threads, options.read_bytes, options.tally)
        self._device: Device
        if place.type == "cuda":
            size = expected_bytes(jobs)
            self._device = CudaDevice(place, self._reader, options.staging_bytes, size, len(jobs))
        else:
            size = sum([job.nbytes for job in jobs if job.into is None or needs_temporary(job)])
            self._device = CpuDevice(self._reader, size, len(jobs))
        # Memory that threads or a stream may still touch. It outlives them, however a load ends.
        self._held: dict[int, object] = {}

    def close(self) -> None:
        self._device.close()
        self._held.clear()

    def run(self, schedule: Schedule) -> Iterator[Finished]:
        waiting = deque(schedule.windows)
        flights: deque[_Flight] = deque()
        last_handed_over = 0  # a consumer's loop holds that tensor until it has the next

        def may_start() -> bool:
            if schedule.budget is None:
                return len(flights) < 2
            alive = last_handed_over + sum(flight.window.nbytes for flight in flights)
            return not flights or alive + waiting[0].nbytes <= schedule.budget

        while waiting or flights:
            while waiting and may_start():
                flights.append(self._start(waiting.popleft()))
            last_handed_over = flights[0].window.jobs[-1].nbytes
            yield self._finish(flights.popleft())

    def _start(self, window: Window) -> _Flight:
        jobs, place = window.jobs, self._device.place
        sources = {n: find_source(jobs[n], place, self._fetch) for n in window.odd}
        plan = self._on_prepared(plan_jobs(jobs, sources, self._options.read_bytes))
        targets, addresses = self._targets(jobs)
        aim(plan, jobs, sources, addresses)
        transfer = Transfer(
            plan,
            targets,
            {n: s.delta for n, s in sources.items() if s.delta and s.delta.up is not None},
            {n: s.resident for n, s in sources.items() if s.resident is not None},
        )
        self._held[id(transfer)] = transfer
        return _Flight(window, sources, transfer, self._device.start(transfer))

    def _on_prepared(self, plan: Reads) -> Reads:
        return replace(plan, files=[self._files.get(file, file) for file in plan.files])

    def _targets(self, jobs: Sequence[Job]) -> tuple[list[torch.Tensor], Integers]:
        """Dense tensors for the device to fill: the jobs' own where it can, and else new ones."""
        own = {
            number: job.into
            for number, job in enumerate(jobs)
            if job.into is not None and not needs_temporary(job)
        }
        new = [job for number, job in enumerate(jobs) if number not in own] if own else jobs
        made, addresses = self._device.allocate([j.shape for j in new], [j.dtype for j in new])
        if not own:
            return made, addresses
        rest = iter(made)
        targets = [own[number] if number in own else next(rest) for number in range(len(jobs))]
        return targets, np.array([target.data_ptr() for target in targets], np.int64)

    def _fetch(self, spans: list[Span]) -> list[torch.Tensor]:
        sizes = [span.rows * span.row_bytes for span in spans]
        host = Allocator(sum(sizes), len(sizes))
        tensors, addresses = host.allocate([(size,) for size in sizes], [torch.uint8] * len(sizes))
        plan = self._on_prepared(plan_spans(spans, self._options.read_bytes))
        plan.segments["target"] = addresses[plan.segments["tensor"]] + plan.segments["position"]
        self._held[id(tensors)] = tensors
        pending = self._reader.submit(plan)
        while not pending.wait(_WAIT_SECONDS):
            pass
        del self._held[id(tensors)]
        return tensors

    def _finish(self, flight: _Flight) -> Finished:
        jobs, tensors, meter = flight.window.jobs, flight.transfer.targets, self._meter
        stored_bytes = sum(job.stored_bytes for job in jobs) if meter.active else 0
        while not flight.pending.wait(_WAIT_SECONDS):
            meter.show(min(flight.pending.bytes_done, stored_bytes))
        del self._held[id(flight.transfer)]

        overflowed = set(flight.pending.overflowed())
        overflowed.update(n for n, source in flight.sources.items() if source.overflowed)
        changed = self._settle(jobs, flight.sources, tensors)
        if changed and self._place.type == "cuda":
            torch.cuda.current_stream(self._place).synchronize()
        for number in sorted(overflowed):
            _warn_of_overflow(jobs[number])
        meter.advance(stored_bytes)
        return jobs, tensors

    def _settle(
        self, jobs: Sequence[Job], sources: dict[int, Source], tensors: list[torch.Tensor]
    ) -> bool:
        """Does with torch what the device could not, and says whether there was any of that."""
        changed = False
        with torch.inference_mode():
            for number, source in sources.items():
                if source.delta is not None and source.delta.rows is not None:
                    indices, values = (t.to(tensors[number].device) for t in source.delta.rows)
                    tensors[number].index_copy_(0, indices, values.to(jobs[number].dtype))
                    changed = True
            for number, job in enumerate(jobs):
                if job.into is not None and job.into is not tensors[number]:
                    tensors[number] = job.into.copy_(tensors[number])
                    changed = True
        if self._place != self._device.place:
            tensors[:] = [tensor.to(self._place) for tensor in tensors]
        # Autograd, and caches keyed on a tensor's version, must learn of our writes.
        torch.autograd.graph.increment_version([job.into for job in jobs if job.into is not None])
        return changed


def expected_bytes(jobs: Sequence[Job]) -> int:
    """No more than this passes through a GPU's ring."""
    return sum([max(job.nbytes, job.info.nbytes) for job in jobs])


def _warn_of_overflow(job: Job) -> None:
    warnings.warn(
        f"{quote(job.info.name)} in {job.info.file} has values that are too large for "
        f"{dtype_name(job.dtype)}, and became infinite, were clipped or wrapped round. Load it in "
        "a dtype with a wider range, such as bfloat16 or float32.",
        CastOverflowWarning,
        stacklevel=2,
    )
