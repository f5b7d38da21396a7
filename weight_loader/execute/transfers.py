"""Works out the copies and kernels that take one window's bytes to their targets on a GPU."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from itertools import pairwise, starmap

import numpy as np
import torch

from ..dtypes import CASTABLE, KERNEL_DTYPES
from ..kernels import cast, fuse, try_triton
from ..plan.reads import SEGMENT, Integers, Records
from .factors import Uploads
from .pump import Transfer
from .replay import Launches
from .slots import SlotLayout, join_copies
from .work import Work

# Each of a few runs is copied straight to its target. Many cross together, and are spread there.
_FEW_RUNS = 16
_LARGE_BYTES = 256 << 10  # a run that is worth a copy of its own, to be aligned for the kernel

_Step = Callable[[], object]
_Held = tuple[Records, Integers, Integers]  # runs, and their places and sizes in the staging


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)


def _triton_or(launch: Callable[[], None], reference: Callable[[], None]) -> None:
    if not try_triton(launch):
        reference()


class TransferBuilder:
    """Adds steps to transfers, on the caller's thread, so that the pump has little to do."""

    def __init__(self, work: Work, place: torch.device, uploads: Uploads, keep: bool) -> None:
        self._work, self._place, self._uploads, self._keep = work, place, uploads, keep
        self._deltas = {n: uploads.delta(delta, place, keep) for n, delta in work.deltas.items()}
        self._is_fused = np.zeros(len(work.targets), bool)
        self._is_fused[list(work.deltas)] = True
        # The runs to fuse: whose step they are, the runs, and each one's source as bytes.
        self._fusions: list[tuple[Transfer, Records, list[torch.Tensor]]] = []

    @cached_property
    def flags(self) -> torch.Tensor:
        """Kernels raise a target's flag on overflow."""
        return torch.zeros(len(self._work.targets), dtype=torch.int32, device=self._place)

    @property
    def has_flags(self) -> bool:
        return "flags" in vars(self)

    def add_resident(self, transfer: Transfer) -> None:
        runs, sources = [], []
        for number, source in self._work.resident.items():
            target = self._work.targets[number]
            if number not in self._deltas and source.dtype is not target.dtype:
                transfer.steps.append(partial(cast.reference, source, target, self.flags[number]))
            elif source.is_cpu or number not in self._deltas:
                transfer.steps.append(partial(_copy, [_bytes(target)], [_bytes(source)]))
                source = target
            if number in self._deltas:
                types = CASTABLE[source.dtype], CASTABLE[target.dtype]
                runs.append((0, 1, 0, 0, number, 0, *types, target.data_ptr()))
                sources.append(source)
        if runs:
            self._fusions.append((transfer, np.array(runs, SEGMENT), sources))

    def add_slots(
        self,
        layout: SlotLayout,
        transfers: list[Transfer],
        slots: list[torch.Tensor],
        staging_of: Callable[[Transfer], torch.Tensor],
    ) -> None:
        """For all of a window's slots at once: one at a time, this is slower than the link."""
        runs, sizes, slot_of = layout.runs, layout.sizes, layout.slots
        is_raw = runs["source_type"] == 0
        is_direct = is_raw & (np.bincount(slot_of, is_raw)[slot_of] <= _FEW_RUNS)
        targets = _targets(self._work.targets, runs[is_direct], sizes[is_direct])
        spans = np.transpose((layout.places, sizes))[is_direct].tolist()
        for slot, own in _by_slot(slot_of[is_direct]):
            transfers[slot].steps.append(partial(_upload, targets[own], slots[slot], spans[own]))
        if is_direct.all():
            return

        staged = np.flatnonzero(~is_direct)
        runs, sizes, slot_of, is_raw = runs[staged], sizes[staged], slot_of[staged], is_raw[staged]
        is_fused = self._is_fused[runs["tensor"]]
        places, copies = join_copies(layout, staged, is_fused | ~is_raw & (sizes >= _LARGE_BYTES))
        stagings = list(map(staging_of, transfers))
        for slot, start, size, at in copies:
            landing = stagings[slot][at : at + size]
            transfers[slot].steps.append(partial(_upload, [landing], slots[slot], [[start, size]]))

        def each_slot(chosen: Integers) -> Iterator[tuple[int, _Held]]:
            held = runs[chosen], places[chosen], sizes[chosen]
            for slot, own in _by_slot(slot_of[chosen]):
                yield slot, (held[0][own], held[1][own], held[2][own])

        for slot, held in each_slot(is_raw):
            spread = partial(_spread, self._work.targets, stagings[slot], *held)
            transfers[slot].steps.append(spread)
        for slot, held in each_slot(is_fused):
            self._fusions.append((transfers[slot], held[0], _views(stagings[slot], *held[1:])))
        if (is_cast := ~is_raw & ~is_fused).any():
            sources = np.array([staging.data_ptr() for staging in stagings])[slot_of] + places
            tables = cast.make_tables(*(c[is_cast] for c in (runs, sources, sizes, slot_of)))
            for slot, held in each_slot(is_cast):
                table, launches = tables[slot]
                step = self._cast(table, launches, slots[slot], stagings[slot], *held)
                transfers[slot].steps.append(step)

    def add_fusions(self) -> None:
        """Last, since the whole window has one table."""
        if not self._fusions:
            return
        table, words = self._fusion_table()
        for group, (transfer, own_runs, own_sources) in enumerate(self._fusions):
            launch = partial(fuse.launch, words, table.ranges[group], table.strength, self.flags)
            reference = partial(self._fuse_with_torch, own_runs, own_sources)
            transfer.steps.append(partial(_triton_or, launch, reference))
        self._fusions.clear()  # or the transfers and this would keep each other alive

    def rehearse(self) -> Launches | None:
        """Compiles the fusion of what is resident, alone and in a mix. None without Triton."""
        self.add_resident(Transfer(0))
        if not self._fusions:
            return None
        table, words = self._fusion_table()
        empty = [replace(r, count=0, mixed=m) for r in table.ranges[0] for m in (False, True)]
        if not try_triton(partial(fuse.launch, words, empty, table.strength, self.flags)):
            return None
        return partial(fuse.launch, words, table.ranges[0])

    def _fusion_table(self) -> tuple[fuse.Table, torch.Tensor]:
        runs = np.concatenate([own for _, own, _ in self._fusions])
        sources = [source for *_, own in self._fusions for source in own]
        addresses, sizes = np.array([(s.data_ptr(), s.nbytes) for s in sources], np.int64).T
        groups = np.repeat(range(len(self._fusions)), [len(own) for _, own, _ in self._fusions])
        table = fuse.make_table(runs, addresses, sizes, groups, self._deltas)
        owner = next(iter(self._work.deltas.values())).terms[0][0]
        return table, self._uploads.table(table, owner, self._place, self._keep)

    def _cast(
        self,
        table: Integers,
        launches: list[cast.Launch],
        slot: torch.Tensor,
        staging: torch.Tensor,
        runs: Records,
        places: Integers,
        sizes: Integers,
    ) -> _Step:
        # The table crosses from the end of the slot to the end of the staging.
        room, on_device, flags = slot[-table.nbytes :], staging[-table.nbytes :], self.flags
        host_words, words = room.numpy().view(np.int64), on_device.view(torch.int64)

        def launch() -> None:
            host_words[:] = table.ravel()
            on_device.copy_(room, non_blocking=True)
            cast.launch(words, launches, flags)

        def reference() -> None:
            for run, stored in zip(runs, _views(staging, places, sizes), strict=True):
                source, target, _ = self._elements(run, stored)
                cast.reference(source, target, flags[run["tensor"]])

        return partial(_triton_or, launch, reference)

    def _fuse_with_torch(self, runs: Records, sources: list[torch.Tensor]) -> None:
        for run, stored in zip(runs, sources, strict=True):
            number = int(run["tensor"])
            fuse.reference(*self._elements(run, stored), self._deltas[number], self.flags[number])

    def _elements(
        self, run: np.void, stored: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, int]:
        """A run's source and target, and where it starts in its tensor."""
        dtype, stored = KERNEL_DTYPES[run["source_type"]], _bytes(stored)
        source = (stored.clone() if stored.data_ptr() % dtype.itemsize else stored).view(dtype)
        first = int(run["position"]) // dtype.itemsize
        return source, self._work.targets[run["tensor"]].view(-1)[first:][: len(source)], first


def _by_slot(slots: Integers) -> Iterator[tuple[int, slice]]:
    numbers, firsts = np.unique(slots, return_index=True)
    ranges = starmap(slice, pairwise([*firsts.tolist(), len(slots)]))
    return zip(numbers.tolist(), ranges, strict=True)


def _upload(targets: list[torch.Tensor], slot: torch.Tensor, spans: list[list[int]]) -> None:
    _copy(targets, [slot.as_strided((size,), (1,), at) for at, size in spans])


def _spread(
    tensors: list[torch.Tensor],
    staging: torch.Tensor,
    runs: Records,
    places: Integers,
    sizes: Integers,
) -> None:
    """It makes its views as it runs: kept for a whole window, they would busy the collector."""
    torch._foreach_copy_(_targets(tensors, runs, sizes), _views(staging, places, sizes))


def _targets(tensors: list[torch.Tensor], runs: Records, sizes: Integers) -> list[torch.Tensor]:
    """The bytes that each run of raw bytes fills. As floats, a copy could change a NaN's bits."""
    wholes = map(_bytes, map(tensors.__getitem__, runs["tensor"].tolist()))
    return [
        whole if size == whole.nbytes else whole[at : at + size]
        for whole, at, size in zip(wholes, runs["position"].tolist(), sizes.tolist(), strict=True)
    ]


def _views(memory: torch.Tensor, places: Integers, sizes: Integers) -> list[torch.Tensor]:
    if len(places) > _FEW_RUNS and (np.diff(places) == sizes[:-1]).all():
        return list(memory[places[0] : places[-1] + sizes[-1]].split_with_sizes(sizes.tolist()))
    ranges = zip(places.tolist(), sizes.tolist(), strict=True)
    return [memory.as_strided((size,), (1,), at) for at, size in ranges]
