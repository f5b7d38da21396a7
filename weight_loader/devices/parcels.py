"""Packs planned reads into slot-sized parcels, and decides how each part crosses to the GPU."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .._core import DIRECT_ALIGNMENT
from ..kernels import cast
from ..plan import Integers, Reads, Records, round_up
from ..sources import LocalFile

# From this size on, a copy of its own costs less than a trip through the device's staging.
_LARGE_BYTES = 256 << 10
# So does each of a few small ones, and it spares a plain load the import of Triton.
_FEW_SMALL = 4


@dataclass(frozen=True)
class Parcel:
    """Reads that share a slot, with room left after them for the cast kernel's table."""

    plan: Reads  # still aimed at the targets on the device
    images: Integers  # where each read's aligned range goes in the slot; -1 if it is packed instead
    places: Integers  # where each segment's bytes end up in the slot
    table_at: int

    @property
    def sizes(self) -> Integers:
        return _sizes(self.plan.segments)

    def aimed_at(self, slot_address: int) -> Reads:
        """The same reads, with their bytes sent to the slot as they are."""
        reads, segments = self.plan.reads.copy(), self.plan.segments.copy()
        reads["image"] = np.where(self.images < 0, 0, self.images + slot_address)
        segments["source_type"] = segments["target_type"] = 0
        segments["target"] = self.places + slot_address
        return Reads(self.plan.files, reads, segments)


@dataclass(frozen=True)
class Route:
    direct: Integers  # the segments that are copied straight to their targets
    staged: Integers  # the others, which a kernel takes from the device's staging
    staged_at: Integers  # where each of those lands there
    copies: list[list[int]]  # the start and end in the slot, and the start in the staging


def _sizes(segments: Records) -> Integers:
    sizes: Integers = segments["rows"] * segments["row_bytes"]
    return sizes


def pack(plan: Reads, slot_bytes: int) -> Iterator[Parcel]:
    reads, segments = plan.reads, plan.segments
    if not len(reads):
        return
    firsts = reads["first_segment"]
    read_of = np.repeat(np.arange(len(reads)), reads["end_segment"] - firsts)

    # A read lands in the slot as an image of its file, so direct I/O needs no copy. Rows with gaps
    # between them are packed by the reader instead, so that the gaps never cross the bus.
    is_local = np.array([isinstance(file, LocalFile) for file in plan.files])
    is_image = is_local[reads["file"]] & (np.maximum.reduceat(segments["rows"], firsts) == 1)
    padded = round_up(_sizes(segments), cast.ALIGNMENT)
    before = np.cumsum(padded) - padded
    within = np.where(
        is_image[read_of],
        segments["offset"] - reads["aligned_offset"][read_of],
        before - before[firsts][read_of],
    )
    packed = round_up(np.add.reduceat(padded, firsts), DIRECT_ALIGNMENT)
    data = np.where(is_image, reads["aligned_length"], packed)
    # The table's room also covers what realigning can add to a segment in the device's staging.
    table = np.add.reduceat(cast.most_table_bytes(padded) + cast.ALIGNMENT, firsts)

    first, filled = 0, np.cumsum(data + table)
    while first < len(reads):
        limit = filled[first] - data[first] - table[first] + slot_bytes
        end = int(np.searchsorted(filled, limit, "right"))
        assert end > first, "a read is larger than a slot"
        starts = np.cumsum(data[first:end]) - data[first:end]
        own = slice(firsts[first], reads["end_segment"][end - 1])
        own_reads = reads[first:end].copy()
        own_reads["first_segment"] -= own.start
        own_reads["end_segment"] -= own.start
        used, own_reads["file"] = np.unique(own_reads["file"], return_inverse=True)
        yield Parcel(
            Reads([plan.files[number] for number in used], own_reads, segments[own]),
            np.where(is_image[first:end], starts, -1),
            starts[read_of[own] - first] + within[own],
            int(data[first:end].sum()),
        )
        first = end


def route(parcel: Parcel, is_fused: NDArray[np.bool_]) -> Route:
    sizes, is_raw = parcel.sizes, parcel.plan.segments["source_type"] == 0
    is_large = sizes >= _LARGE_BYTES
    is_direct = is_raw if np.count_nonzero(is_raw & ~is_large) <= _FEW_SMALL else is_raw & is_large
    staged = np.flatnonzero(~is_direct)

    # Neighbours cross in one copy, which puts the first of them on an aligned address. A segment
    # that would land misaligned starts a new copy if it is large, or if the fuse kernel takes it.
    copies: list[list[int]] = []
    staged_at, previous, end = [], -2, 0
    picky = (is_large | is_fused)[staged].tolist()
    rows = zip(
        staged.tolist(), parcel.places[staged].tolist(), sizes[staged].tolist(), picky, strict=True
    )
    for number, place, size, must_align in rows:
        if number != previous + 1 or (must_align and (place - copies[-1][0]) % cast.ALIGNMENT):
            copies.append([place, place, end + -end % cast.ALIGNMENT])
        copy = copies[-1]
        copy[1] = place + size
        staged_at.append(copy[2] + place - copy[0])
        previous, end = number, staged_at[-1] + size
    return Route(np.flatnonzero(is_direct), staged, np.array(staged_at, np.int64), copies)
