"""A GPU: reader threads fill pinned slots, and side streams copy, cast and fuse from them."""

import os
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from ..box import Shape
from ..devices import gpus
from ..plan.load_plan import LoadPlan, Window
from ..plan.reads import Integers
from .factors import Uploads
from .pinned import Ring
from .pump import STREAMS, Pump, Transfer
from .reader import Reader
from .replay import Launches, Replays
from .slots import lay_out
from .transfers import TransferBuilder
from .work import Pending, Work

_LARGEST_SLOT = 32 << 20
_SMALLEST_SLOT = 64 << 10
_FEWEST_SLOTS = 4
_SPARE_SLOTS = 6
_SHARE_FOR_FACTORS = 1 / 16  # of free memory, so that many adapters still leave room for requests


def _slot_bytes(plan: LoadPlan, windows: list[Window]) -> tuple[int, int]:
    """The size of slot that the plan wants, and the largest that its staging allows."""
    own = slice(windows[0].moves.start, windows[-1].moves.stop)
    passing = max(sum(plan.moves.sizes[own]), sum(info.nbytes for info in plan.moves.infos[own]))
    enough = 2 * passing + 1024 * (own.stop - own.start) + _SMALLEST_SLOT
    most = min(_LARGEST_SLOT, plan.options.staging_bytes // _FEWEST_SLOTS)
    most = max(1, most // _SMALLEST_SLOT) * _SMALLEST_SLOT
    return min(most, 1 << enough.bit_length()), most


def staging_on_device(plan: LoadPlan, windows: list[Window]) -> int:
    """How much of the GPU's memory casts and fusions go through."""
    is_converted = plan.reads.segments["source_type"].any()
    return STREAMS * _slot_bytes(plan, windows)[0] if is_converted else 0


class GpuResources:
    """What outlasts a run."""

    def __init__(self) -> None:
        self.uploads, self.replays = Uploads(), Replays()
        self._idle: list[Ring] = []  # one at most; taking from a list needs no lock
        self._is_closed = False

    def take_ring(self, slot_bytes: int, most_bytes: int, staging_bytes: int) -> Ring:
        """The kept one, unless another run has it, it does not fit, or it is a parent's."""
        with suppress(IndexError):
            ring = self._idle.pop()
            if slot_bytes <= ring.slot_bytes <= most_bytes and ring.process == os.getpid():
                del ring.slots[max(1, staging_bytes // ring.slot_bytes) :]
                return ring
        return Ring(slot_bytes)

    def give_back(self, ring: Ring) -> None:
        if ring.slots:
            self._idle[:] = [ring]
        if self._is_closed:
            self._idle.clear()

    def close(self) -> None:
        self._is_closed = True
        self._idle.clear()


@dataclass(frozen=True)
class _Pumping:
    pump: Pump
    end: int  # of its transfers
    bytes_before: list[int]  # those of the windows that were handed over

    @property
    def bytes_done(self) -> int:
        return self.pump.bytes_done - self.bytes_before[0]

    def wait(self, seconds: float) -> bool:
        if is_over := self.pump.wait(self.end, seconds):
            self.bytes_before[0] = self.pump.bytes_done
        return is_over


class CudaBackend:
    def __init__(
        self, place: torch.device, reader: Reader, plan: LoadPlan, resources: GpuResources
    ) -> None:
        self.place, self._resources, staging_bytes = place, resources, plan.options.staging_bytes
        self._ring = resources.take_ring(*_slot_bytes(plan, plan.windows[place]), staging_bytes)
        # Each slot costs milliseconds to pin, so there are no more than keep the readers busy.
        reading = -(-plan.options.threads * plan.options.read_bytes // self._ring.slot_bytes)
        self._slots = max(1, min(staging_bytes // self._ring.slot_bytes, reading + _SPARE_SLOTS))
        self._pump = Pump(place, reader, self._slots)
        self._staging: dict[int, torch.Tensor] = {}  # by stream
        self._flags: list[tuple[int, int, torch.Tensor]] = []  # its last transfer and first move
        self._transfers = 0
        self._bytes_before = [0]
        self._process = os.getpid()

    def allocate(
        self, shapes: list[Shape], dtypes: list[torch.dtype]
    ) -> tuple[list[torch.Tensor], Integers]:
        # On the caller's thread and stream, so that they come from the caller's memory pool.
        tensors = [
            torch.empty(shape, dtype=dtype, device=self.place)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        return tensors, np.array([tensor.data_ptr() for tensor in tensors], np.int64)

    def start(self, work: Work) -> Pending:
        transfers: list[Transfer] = []

        def new(joins: bool = False) -> Transfer:
            transfers.append(Transfer(self._transfers + len(transfers), joins=joins))
            return transfers[-1]

        with torch.no_grad():
            builder = TransferBuilder(work, self.place, self._resources.uploads, keep=False)
            for reads in work.reads:
                if not len(reads.reads):
                    continue
                layout = lay_out(reads, self._ring.slot_bytes)
                own = [new() for _ in layout.cuts[1:]]
                slots = [self._ring.slot(transfer.number % self._slots) for transfer in own]
                aimed = layout.aim_at([slot.bytes.data_ptr() for slot in slots])
                for transfer, slot, slot_reads in zip(own, slots, aimed, strict=True):
                    transfer.reads = slot_reads
                    transfer.steps.append(partial(self._ring.pin, slot, self.place))
                builder.add_slots(layout, own, [slot.bytes for slot in slots], self._staging_of)
            if work.resident or not transfers:
                builder.add_resident(new())
            builder.add_fusions()
        if work.last_step:
            new(joins=True).steps.append(work.last_step)
        self._transfers += len(transfers)
        if builder.has_flags:
            self._flags.append((self._transfers, work.first, builder.flags))
        transfers[0].after = torch.cuda.current_stream(self.place).record_event()
        self._pump.add(transfers)
        return _Pumping(self._pump, self._transfers, self._bytes_before)

    def rehearse(self, work: Work, keep: bool) -> Launches | None:
        """Compiles its kernels. `keep`: its factors and table stay, if there is room to spare.

        If they do, it returns what launches its fusions again.
        """
        size = sum(f.up.nbytes + f.down.nbytes for d in work.deltas.values() for f, _ in d.terms)
        keep = keep and size <= gpus.free_memory(self.place) * _SHARE_FOR_FACTORS
        with torch.no_grad(), torch.cuda.device(self.place):
            launches = TransferBuilder(work, self.place, self._resources.uploads, keep).rehearse()
        return launches if keep else None

    def _staging_of(self, transfer: Transfer) -> torch.Tensor:
        # One a stream is enough: its copies and kernels take turns.
        if (stream := transfer.number % STREAMS) not in self._staging:
            size = self._ring.slot_bytes
            self._staging[stream] = torch.empty(size, dtype=torch.uint8, device=self.place)
        return self._staging[stream]

    def overflowed(self) -> list[int]:
        ready = [one for one in self._flags if one[0] <= self._pump.finished]
        if not ready:
            return []
        del self._flags[: len(ready)]
        numbers = np.concatenate([first + np.arange(len(flags)) for _, first, flags in ready])
        raised = ready[0][2] if len(ready) == 1 else torch.cat([flags for *_, flags in ready])
        found: list[int] = numbers[raised.cpu().numpy() != 0].tolist()
        return found

    def close(self) -> None:
        if self._process != os.getpid():  # a forked child has no pump, and cannot use CUDA
            return
        self._pump.close()
        self._resources.give_back(self._ring)
        self._ring = Ring(0)
        self._staging.clear()
        self._flags.clear()
