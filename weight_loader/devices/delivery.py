"""Queues the copies and kernels that take a transfer's bytes from pinned slots to its targets."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from ..delta import Delta
from ..dtypes import KERNEL_DTYPES
from ..kernels import cast, fuse, try_triton
from ..plan import Integers, Records
from .interface import Transfer
from .parcels import Parcel, route


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().view(-1)


class Delivery:
    """Every method queues its work on the current stream, which must always be the same one."""

    def __init__(self, transfer: Transfer, place: torch.device) -> None:
        self._transfer, self._place = transfer, place
        self._is_fused = np.zeros(len(transfer.targets), bool)
        self._is_fused[list(transfer.deltas)] = True
        # A tensor's parcels come one after another, so only one delta is on the device at a time.
        self._uploaded: tuple[Delta, Delta] | None = None
        # Kernels raise a target's flag on overflow. The flags are read back once, at the end.
        self._flags: torch.Tensor | None = None

    def _all_flags(self) -> torch.Tensor:
        if self._flags is None:
            count = len(self._transfer.targets)
            self._flags = torch.zeros(count, dtype=torch.int32, device=self._place)
        return self._flags

    def overflowed(self) -> list[int]:
        if self._flags is None:
            return []
        return [number for number, flag in enumerate(self._flags.tolist()) if flag]

    def send_resident(self) -> None:
        for number, source in self._transfer.resident.items():
            if number in self._transfer.deltas:
                self._fuse(number, _flat(source), 0)
            else:
                target = _flat(self._transfer.targets[number])
                cast.reference(_flat(source), target, self._all_flags()[number])

    def send(
        self, parcel: Parcel, slot: torch.Tensor, get_staging: Callable[[], torch.Tensor]
    ) -> None:
        segments, sizes = parcel.plan.segments, parcel.sizes
        is_fused = self._is_fused[segments["tensor"]]
        way = route(parcel, is_fused)
        for at in way.direct.tolist():
            target = self._target(segments[at], sizes[at])
            target.copy_(slot[parcel.places[at] :][: sizes[at]], non_blocking=True)
        if not len(way.staged):
            return

        staging = get_staging()
        for start, end, staged_at in way.copies:
            staging[staged_at:][: end - start].copy_(slot[start:end], non_blocking=True)
        segments, sizes, is_fused = segments[way.staged], sizes[way.staged], is_fused[way.staged]
        for at in np.flatnonzero(is_fused).tolist():
            dtype = KERNEL_DTYPES[segments[at]["source_type"]]
            source = staging[way.staged_at[at] :][: sizes[at]].view(dtype)
            first = int(segments[at]["position"]) // dtype.itemsize
            self._fuse(int(segments[at]["tensor"]), source, first)
        if not is_fused.all():
            plain = ~is_fused
            room = slot[parcel.table_at :]
            self._cast(segments[plain], sizes[plain], way.staged_at[plain], staging, room)

    def _target(self, segment: np.void, size: int) -> torch.Tensor:
        """The elements that a segment fills: bytes, for one that is copied as it is."""
        itemsize = KERNEL_DTYPES[segment["source_type"]].itemsize
        target = _flat(self._transfer.targets[segment["tensor"]])
        elements = target.view(KERNEL_DTYPES[segment["target_type"]])
        return elements[segment["position"] // itemsize :][: size // itemsize]

    def _cast(
        self,
        segments: Records,
        sizes: Integers,
        staged_at: Integers,
        staging: torch.Tensor,
        room: torch.Tensor,
    ) -> None:
        flags = self._all_flags()

        def with_triton() -> None:
            table, launches = cast.make_table(segments, staging.data_ptr() + staged_at, sizes)
            # The table crosses from the end of the slot to the end of the staging.
            room.numpy()[: table.nbytes] = table.view(np.uint8).ravel()
            on_device = staging[-table.nbytes :]
            on_device.copy_(room[: table.nbytes], non_blocking=True)
            cast.launch(on_device.view(torch.int64), launches, flags)

        if try_triton(with_triton):
            return
        for segment, size, at in zip(segments, sizes.tolist(), staged_at.tolist(), strict=True):
            dtype, stored = KERNEL_DTYPES[segment["source_type"]], staging[at:][:size]
            source = (stored.clone() if at % dtype.itemsize else stored).view(dtype)
            cast.reference(source, self._target(segment, size), flags[segment["tensor"]])

    def _fuse(self, number: int, source: torch.Tensor, first: int) -> None:
        delta = self._transfer.deltas[number]
        if self._uploaded is None or self._uploaded[0] is not delta:
            self._uploaded = delta, fuse.upload(delta, self._place)
        target = _flat(self._transfer.targets[number])[first:][: len(source)]
        for piece in fuse.pieces(source, target, first, self._uploaded[1]):
            flag = self._all_flags()[number]
            if not try_triton(partial(fuse.launch, piece, flag)):
                fuse.reference(piece, flag)
