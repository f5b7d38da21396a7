"""Works out the copies and kernels that take one window's bytes to their targets on a GPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch

from ..dtypes import CASTABLE, KERNEL_DTYPES
from ..kernels import cast, fuse, try_triton
from ..plan.reads import SEGMENT, Integers, Records
from .factors import Uploads
from .pump import Transfer
from .slots import SlotLayout, join_copies
from .work import Work

# Each of a few runs is copied straight to its target. Many cross together, and are spread there.
_FEW_RUNS = 16
_LARGE_BYTES = 256 << 10  # a run that is worth a copy of its own, to be aligned for the kernel

_Step = Callable[[], object]


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source, non_blocking=True)


def _triton_or(launch: Callable[[], None], reference: Callable[[], None]) -> None:
    if not try_triton(launch):
        reference()


class TransferBuilder:
    """Adds steps to transfers, on the caller's thread, so that the pump has only to take them."""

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

    def add_slot(
        self,
        transfer: Transfer,
        layout: SlotLayout,
        slot: torch.Tensor,
        get_staging: Callable[[], torch.Tensor],
    ) -> None:
        runs, places, sizes = layout.runs, layout.places, layout.sizes
        is_raw = runs["source_type"] == 0
        is_direct = is_raw & (np.count_nonzero(is_raw) <= _FEW_RUNS)
        if is_direct.any():
            targets = self._targets(runs[is_direct], sizes[is_direct])
            sources = _views(slot, places[is_direct], sizes[is_direct])
            transfer.steps.append(partial(_copy, targets, sources))
        if is_direct.all():
            return

        staging, staged = get_staging(), np.flatnonzero(~is_direct)
        runs, sizes, is_raw = runs[staged], sizes[staged], is_raw[staged]
        is_fused = self._is_fused[runs["tensor"]]
        places, copies = join_copies(layout, staged, is_fused | ~is_raw & (sizes >= _LARGE_BYTES))
        landings = [staging[at : at + end - start] for start, end, at in copies]
        transfer.steps.append(partial(_copy, landings, [slot[a:b] for a, b, _ in copies]))
        if is_raw.any():
            targets = self._targets(runs[is_raw], sizes[is_raw])
            sources = _views(staging, places[is_raw], sizes[is_raw])
            transfer.steps.append(partial(torch._foreach_copy_, targets, sources))
        if is_fused.any():
            sources = _views(staging, places[is_fused], sizes[is_fused])
            self._fusions.append((transfer, runs[is_fused], sources))
        if (is_cast := ~is_raw & ~is_fused).any():
            own = runs[is_cast], places[is_cast], sizes[is_cast]
            transfer.steps.append(self._cast(*own, slot, staging))

    def add_fusions(self, compile_only: bool = False) -> None:
        """Last, since the whole window has one table."""
        if not self._fusions:
            return
        runs = np.concatenate([own for _, own, _ in self._fusions])
        sources = [source for *_, own in self._fusions for source in own]
        addresses, sizes = np.array([(s.data_ptr(), s.nbytes) for s in sources], np.int64).T
        groups = np.repeat(range(len(self._fusions)), [len(own) for _, own, _ in self._fusions])
        table = fuse.make_table(runs, addresses, sizes, self._deltas, groups)
        owner = next(iter(self._work.deltas.values())).terms[0][0]
        words = self._uploads.table(table, owner, self._place, self._keep)
        for group, (transfer, own_runs, own_sources) in enumerate(self._fusions):
            ranges = table.ranges[group]
            if compile_only:
                empty = [replace(r, count=0, mixed=m) for r in ranges for m in (False, True)]
                try_triton(partial(fuse.launch, words, empty, table.strength, self.flags))
            launch = partial(fuse.launch, words, ranges, table.strength, self.flags)
            reference = partial(self._fuse_with_torch, own_runs, own_sources)
            transfer.steps.append(partial(_triton_or, launch, reference))
        self._fusions.clear()  # or the transfers and this would keep each other alive

    def _targets(self, runs: Records, sizes: Integers) -> list[torch.Tensor]:
        """The bytes that each run of raw bytes fills."""
        views = []
        for (number, at), size in zip(runs[["tensor", "position"]].tolist(), sizes, strict=True):
            whole = _bytes(self._work.targets[number])
            views.append(whole if size == whole.nbytes else whole[at : at + size])
        return views

    def _cast(
        self,
        runs: Records,
        places: Integers,
        sizes: Integers,
        slot: torch.Tensor,
        staging: torch.Tensor,
    ) -> _Step:
        table, launches = cast.make_table(runs, staging.data_ptr() + places, sizes)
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


def _views(memory: torch.Tensor, places: Integers, sizes: Integers) -> list[torch.Tensor]:
    ranges = zip(places.tolist(), sizes.tolist(), strict=True)
    return [memory.as_strided((size,), (1,), at) for at, size in ranges]
