"""Takes a plan's windows through one device: each is allocated, read, and handed over."""

import warnings
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import torch

from ..catalog import File, Memory
from ..delta import Delta
from ..dtypes import dtype_name
from ..encoding import Recoded
from ..errors import CastOverflowWarning, format_names, quote
from ..plan.load_plan import LoadPlan, Window, kernel_types, needs_temporary
from ..plan.moves import Move
from ..plan.reads import Integers, Reads, Span, plan_spans
from ..sources import LocalFile
from .cpu import Allocator, CpuBackend, map_tensors
from .cuda import CudaBackend, GpuResources
from .gather import gather
from .progress import Meter
from .reader import PreparedFiles, Reader
from .recoder import Recoder
from .replay import Launches
from .tiles import Outcome
from .work import Backend, Pending, Work

# Python handles Ctrl-C and reports progress between waits.
_WAIT_SECONDS = 0.05

Finished = tuple[list[str], list[torch.Tensor]]
# For each file of the catalog, the one that its bytes are read from.
Files = Mapping[File | Memory, File]


def prepare_files(plan: LoadPlan) -> Files:
    """Fetches what is not here yet, and finds a changed file before any destination is written."""
    files = dict.fromkeys([*plan.reads.files, *plan.gathering.files])
    stored = [file for file in files if not isinstance(file, Memory)]
    return PreparedFiles(stored, wait=bool(plan.moves.views))


@dataclass(frozen=True)
class _Started:
    window: Window
    work: Work
    pending: Pending


class WindowRunner:
    """Holds one run's threads and buffers. Closing it stops them, wherever they are."""

    def __init__(
        self,
        plan: LoadPlan,
        place: torch.device,
        files: Files,
        resources: GpuResources,
        meter: Meter | None,
    ) -> None:
        self._plan, self._place, self._files, self._meter = plan, place, files, meter
        self._reader = Reader(place, plan.options)
        self._backend: Backend
        if place.type == "cuda":
            self._backend = CudaBackend(place, self._reader, plan, resources)
        else:
            self._backend = CpuBackend(place, self._reader, plan)
        self._recoder = Recoder(plan, self._backend.place, files) if plan.recodes else None
        self._outcomes: list[Outcome] = []
        self._clipped: dict[str, int] = {}
        self._overflowed: list[int] = []
        self._mapped: dict[int, torch.Tensor] = {}
        # Memory that threads or a stream may still touch. It outlives them, however a run ends.
        self._held: dict[int, object] = {}

    def close(self) -> None:
        if self._recoder:
            self._recoder.close()
        self._backend.close()
        self._held.clear()
        self._mapped.clear()

    def run(self, windows: list[Window]) -> Iterator[Finished]:
        plan, waiting = self._plan, deque(windows)
        started: deque[_Started] = deque()
        last_handed_over = 0  # a consumer's loop holds that tensor until it has the next
        if self._place.type == "cpu":
            self._map()

        def may_start() -> bool:
            if plan.budget is None:
                return len(started) < 2
            alive = last_handed_over + sum(one.window.nbytes for one in started)
            return not started or alive + waiting[0].nbytes <= plan.budget

        while waiting or started:
            while waiting and may_start():
                work = self._work(window := waiting.popleft())
                self._held[window.number] = work
                started.append(_Started(window, work, self._backend.start(work)))
                del work
            last_handed_over = plan.moves.sizes[started[0].window.moves[-1]]
            yield self._finish(started.popleft(), is_last=not (waiting or started))

    def rehearse(self, windows: list[Window], keep: bool) -> list[Launches | None]:
        assert isinstance(self._backend, CudaBackend)
        return [self._backend.rehearse(self._work(window), keep) for window in windows]

    def _map(self) -> None:
        """Each file once."""
        moves, offsets, by_file = self._plan.moves, self._plan.mapped, defaultdict(list)
        for number in offsets:
            by_file[moves.infos[number]._file].append(number)
        for file, numbers in by_file.items():
            local = self._files[file]
            assert isinstance(local, LocalFile)
            shapes, dtypes = [moves.shapes[n] for n in numbers], [moves.dtypes[n] for n in numbers]
            tensors = map_tensors(local, [offsets[n] for n in numbers], shapes, dtypes)
            self._mapped.update(zip(numbers, tensors, strict=True))
            self._plan.options.tally.mapped += sum(moves.sizes[n] for n in numbers)

    def _work(self, window: Window) -> Work:
        plan, moves, first = self._plan, self._plan.moves, window.moves.start
        deltas: dict[int, Delta] = {}
        resident, from_memory = {}, []
        is_plain = not (plan.gathered or moves.deltas)
        for number in () if is_plain else window.moves:
            if isinstance(moves.infos[number]._layout, Recoded):
                continue
            delta = moves.deltas.get(number)
            if number in plan.gathered:
                move = moves[number]
                found = gather(move, self._fetch(number), self._backend.place)
                values, delta = found.values, found.delta
                self._overflowed += [number] * found.overflowed
                if self._takes_as_it_is(values, move):
                    resident[number - first] = values
                else:
                    span = Span(Memory(values), 0, 1, values.nbytes, values.nbytes)
                    from_memory.append((span, number - first, *kernel_types(move, values.dtype), 0))
            if delta is not None:
                part, shape = moves.parts.get(number), moves.infos[number].shape
                deltas[number - first] = delta if part is None else delta.part(shape, part)

        reads = [self._on_prepared(plan.reads.group(window.number))]
        if from_memory:
            reads.append(plan_spans(from_memory, plan.options.read_bytes))
        targets, addresses = self._targets(window.moves)
        if self._recoder:
            self._held[window.number] = targets
            recodes = [plan.recodes[number] for number in window.moves if number in plan.recodes]
            self._outcomes += self._recoder.run(recodes, dict(enumerate(targets, first)))
        for own in reads:
            own.segments["target"] += addresses[own.segments["tensor"]]
        rows = [(targets[n], *delta.rows) for n, delta in deltas.items() if delta.rows is not None]
        views = [(moves.views[n], targets[n - first]) for n in self._views_in(window.moves)]
        views = [(view, target) for view, target in views if view is not target]
        last_step = partial(_settle, rows, views) if rows or views else None
        fused = {n: delta for n, delta in deltas.items() if delta.terms and targets[n].numel()}
        return Work(first, targets, reads, fused, resident, last_step)

    def _takes_as_it_is(self, values: torch.Tensor, move: Move) -> bool:
        if not values.is_cpu:
            return True
        return self._place.type == "cuda" and values.dtype is move.dtype and values.is_pinned()

    def _views_in(self, numbers: range) -> list[int]:
        views = self._plan.moves.views
        return [number for number in numbers if number in views] if views else []

    def _on_prepared(self, reads: Reads) -> Reads:
        return replace(reads, files=[self._files.get(file, file) for file in reads.files])

    def _targets(self, numbers: range) -> tuple[list[torch.Tensor], Integers]:
        """Dense tensors for the device to fill: the caller's own where it can, else new ones."""
        moves, allocate = self._plan.moves, self._backend.allocate
        views = ((n, moves.views[n]) for n in self._views_in(numbers))
        own = {n: view for n, view in views if not needs_temporary(view)}
        if self._mapped:
            own |= {n: self._mapped.pop(n) for n in numbers if n in self._mapped}
        if not own:
            whole = slice(numbers.start, numbers.stop)
            return allocate(moves.shapes[whole], moves.dtypes[whole])
        new = [number for number in numbers if number not in own]
        made = iter(allocate([moves.shapes[n] for n in new], [moves.dtypes[n] for n in new])[0])
        targets = [own[number] if number in own else next(made) for number in numbers]
        return targets, np.array([target.data_ptr() for target in targets], np.int64)

    def _fetch(self, number: int) -> list[torch.Tensor]:
        """Reads a gathered move's spans into new tensors of bytes on the host, and waits."""
        if not (sizes := [span.rows * span.row_bytes for span in self._plan.gathered[number]]):
            return []
        tensors, addresses = Allocator().allocate([(n,) for n in sizes], [torch.uint8] * len(sizes))
        reads = self._on_prepared(self._plan.gathering.group(number))
        reads.segments["target"] += addresses[reads.segments["tensor"]]
        self._held[-1] = tensors
        batch = self._reader.submit(reads)
        while not batch.wait(_WAIT_SECONDS):
            pass
        del self._held[-1]
        return tensors

    def _finish(self, started: _Started, is_last: bool) -> Finished:
        moves, numbers, meter = self._plan.moves, started.window.moves, self._meter
        stored_bytes = sum(moves[number].stored_bytes for number in numbers) if meter else 0
        while not started.pending.wait(_WAIT_SECONDS):
            if meter:
                meter.show(min(started.pending.bytes_done, stored_bytes))
        del self._held[started.window.number]

        tensors, filled = started.work.targets, self._views_in(numbers)
        for number in filled:
            tensors[number - numbers.start] = moves.views[number]
        if self._place != self._backend.place:
            tensors[:] = [tensor.to(self._place) for tensor in tensors]
        # Autograd, and caches keyed on a tensor's version, must learn of our writes.
        torch.autograd.graph.increment_version([moves.views[number] for number in filled])
        # Asking a GPU is a wait, so a load asks once.
        if self._plan.streaming or is_last:
            self._report_recodes(is_last)
            for number in sorted({*self._overflowed, *self._backend.overflowed()}):
                warn_of_overflow(moves[number])
            self._overflowed.clear()
        if meter:
            meter.advance(stored_bytes)
        return moves.names[numbers.start : numbers.stop], tensors

    def _report_recodes(self, is_last: bool) -> None:
        for outcome in self._outcomes:
            outcome.check()
            self._overflowed += outcome.recode.moves[:1] * any(outcome.overflowed)
            if count := int(sum(outcome.clipped)):
                self._clipped[outcome.recode.source.name] = count
        self._outcomes.clear()
        if is_last and self._clipped:
            warnings.warn(
                f"The adapter takes {sum(self._clipped.values()):,} values of "
                f"{format_names(self._clipped, 3)} beyond what their scales reach, and those "
                "scales are shared or cannot grow, so the values are clipped. To avoid that, fuse "
                "it into the unquantised model, with quantize=.",
                stacklevel=2,
            )


def _settle(
    rows: list[tuple[torch.Tensor, torch.Tensor, torch.Tensor]],
    views: list[tuple[torch.Tensor, torch.Tensor]],
) -> None:
    with torch.inference_mode():
        for target, indices, values in rows:
            place = target.device
            target.index_copy_(0, indices.to(place), values.to(place).to(target.dtype))
        for view, temporary in views:
            view.copy_(temporary)


def warn_of_overflow(move: Move) -> None:
    warnings.warn(
        f"{quote(move.info.name)} in {move.info.file} has values that are too large for "
        f"{dtype_name(move.dtype)}, and became infinite, were clipped or wrapped round. Load it in "
        "a dtype with a wider range, such as bfloat16 or float32.",
        CastOverflowWarning,
        stacklevel=2,
    )
