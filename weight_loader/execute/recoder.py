"""Runs a window's recodes. Threads read strips of rows, and each strip is recoded as it arrives.

A thread recodes its own strip, from its own buffer, where the CPU's kernels do all the work. The
rest goes to the calling thread, since torch has threads of its own and a GPU's stream is the
caller's. Only stored bytes cross to a GPU.
"""

import math
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import replace

import torch

from ..box import Box
from ..catalog import File, Memory
from ..devices import HOST, host
from ..encoding import Role
from ..errors import CheckpointError, quote
from ..plan.load_plan import LoadPlan
from ..plan.recodes import Fetch, Recode
from .cpu import Allocator
from .gather import arrange
from .reader import Reader
from .tiles import Outcome, RecodeRun, is_native

Companions = Mapping[Role, torch.Tensor]
_WAIT_SECONDS = 0.05


class Recoder:
    def __init__(
        self, plan: LoadPlan, place: torch.device, files: Mapping[File | Memory, File]
    ) -> None:
        self._plan, self._place, self._files = plan, place, files
        options = plan.options
        strips = (fetch for recode in plan.recodes.values() for _, fetch in recode.strips)
        # Each thread holds a strip, and may hold a buffer for direct reads and floats to fuse in.
        each = max(map(_size, strips), default=0) + 2 * options.read_bytes
        self._threads = max(1, min(options.threads, options.staging_bytes * 3 // 4 // each))
        self._pool = ThreadPoolExecutor(self._threads, "weight-loader-recode")
        # Until a read has to wait, more strips at once would only crowd the cores' caches.
        self._at_once = min(self._threads * 4, host.cached_threads() * 3 // 2)
        self._is_closed = False
        self._own = threading.local()
        self._readers: list[Reader] = []
        self._held: dict[int, list[torch.Tensor]] = {}

    def close(self) -> None:
        """No thread writes to a destination once this returns."""
        self._is_closed = True
        self._pool.shutdown(cancel_futures=True)
        while self._readers:
            self._readers.pop().close()
        self._held.clear()

    def run(self, recodes: Sequence[Recode], targets: Mapping[int, torch.Tensor]) -> list[Outcome]:
        """On a GPU, the work is queued on the current stream."""
        outcomes: list[Outcome] = []
        ahead: deque[tuple[RecodeRun, Box, Future[torch.Tensor | None], bool]] = deque()

        def take() -> None:
            run, box, strip, is_last = ahead.popleft()
            if (codes := strip.result()) is not None:
                run.recode(box, codes)
            if is_last:
                outcomes.append(run.finish())

        with torch.inference_mode():
            for run, box, fetch in self._strips(recodes, targets):
                here = is_native(run.plan, self._place)
                while len(ahead) >= (self._at_once if here else self._threads):
                    take()
                strip = self._pool.submit(self._read_strip, run, box, fetch, here)
                ahead.append((run, box, strip, fetch is run.plan.strips[-1][1]))
            while ahead:
                take()
        return outcomes

    def _strips(
        self, recodes: Sequence[Recode], targets: Mapping[int, torch.Tensor]
    ) -> Iterator[tuple[RecodeRun, Box, Fetch]]:
        for recode in recodes:
            # Threads take their work in order, so a strip never waits for what no thread has.
            companions = self._pool.submit(self._read_companions, recode)
            outputs = [(self._plan.moves[number], targets[number]) for number in recode.moves]
            run = RecodeRun(recode, outputs, companions.result, self._plan.options)
            for box, fetch in recode.strips:
                yield run, box, fetch

    def _read_companions(self, recode: Recode) -> Companions:
        found = {role: self._read(fetch) for role, fetch in recode.companions.items()}
        if (groups := found.get("groups")) is not None:
            count, info = recode.source.group_count, recode.companions["groups"].info
            if groups.min() < 0 or groups.max() >= count:
                raise CheckpointError(
                    f"{quote(info.name)} in {info.file} names a group outside the {count:,} that "
                    "have scales. The file is corrupt; fetch it again."
                )
        return found

    def _read_strip(
        self, run: RecodeRun, box: Box, fetch: Fetch, here: bool
    ) -> torch.Tensor | None:
        if not here:
            return self._read(fetch)
        with torch.inference_mode():
            run.recode(box, self._read(fetch, reuses=True))
        return None

    def _read(self, fetch: Fetch, reuses: bool = False) -> torch.Tensor:
        buffers = [
            self._buffer(span.rows * span.row_bytes, reuses and len(fetch.spans) == 1)
            for span in fetch.spans
        ]
        if buffers:
            if not hasattr(self._own, "reader"):
                self._own.reader = Reader(HOST, replace(self._plan.options, threads=0))
                self._readers.append(self._own.reader)
            reads = self._plan.gathering.group(fetch.group)
            reads = replace(reads, files=[self._files.get(file, file) for file in reads.files])
            addresses = [buffer.data_ptr() for buffer in buffers]
            reads.segments["target"] += [addresses[n] for n in reads.segments["tensor"]]
            # Until it is closed, a remote reader may write to these, even after an error.
            self._held[fetch.group] = buffers
            batch = self._own.reader.submit(reads)
            while not batch.wait(_WAIT_SECONDS):
                if self._is_closed:
                    raise CancelledError
            del self._held[fetch.group]
            if self._own.reader.has_waited:
                self._at_once = self._threads * 4
        if fetch.part is not None:
            component, span = fetch.component, fetch.spans[0]
            if span.rows * span.row_bytes == _elements(fetch.box) * component.dtype.itemsize:
                return buffers[0].view(component.dtype).view(fetch.box.shape)
            return arrange(fetch.info, fetch.part, buffers)
        whole = arrange(fetch.info, None, buffers)
        if whole.dtype is not fetch.component.dtype:
            whole = whole.flatten().view(fetch.component.dtype)
        return whole.reshape(fetch.component.shape)[fetch.box]

    def _buffer(self, size: int, reuses: bool) -> torch.Tensor:
        if not reuses:
            is_pinned = self._place.type == "cuda"
            return torch.empty(size, dtype=torch.uint8, device=HOST, pin_memory=is_pinned)
        if len(getattr(self._own, "buffer", ())) < size:
            self._own.buffer = Allocator().allocate([(size,)], [torch.uint8])[0][0]
        buffer: torch.Tensor = self._own.buffer[:size]
        return buffer


def _elements(box: Box) -> int:
    return math.prod(box.shape)


def _size(fetch: Fetch) -> int:
    return sum(span.rows * span.row_bytes for span in fetch.spans)
