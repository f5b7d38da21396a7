"""Lays planned reads out in slots, and joins what can cross to the GPU in one copy."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from .._core import DIRECT_ALIGNMENT
from ..kernels import cast
from ..plan.reads import Integers, Reads, Records, round_up
from ..sources import LocalFile


@dataclass(frozen=True)
class SlotLayout:
    """Reads that fill slots in turn, each with room left for the cast kernel's table."""

    reads: Reads  # which put their bytes in a slot as they are, counting from its start
    is_image: Integers  # for each read
    cuts: list[int]  # the first read of each slot, then their number
    # What the slots then hold. A run is a segment, joined with those that continue it.
    runs: Records  # aimed at the targets on the device
    slots: Integers
    places: Integers
    sizes: Integers

    def aim_at(self, addresses: list[int]) -> list[Reads]:
        """The reads of each slot."""
        reads, starts = self.reads.reads, np.repeat(addresses, np.diff(self.cuts))
        reads["image"] = (reads["image"] + starts) * self.is_image
        counts = reads["end_segment"] - reads["first_segment"]
        self.reads.segments["target"] += np.repeat(starts, counts)
        return [self.reads.between(first, end) for first, end in pairwise(self.cuts)]


def lay_out(plan: Reads, slot_bytes: int) -> SlotLayout:
    reads, segments = plan.reads, plan.segments
    firsts = reads["first_segment"]
    read_of = np.repeat(np.arange(len(reads)), reads["end_segment"] - firsts)

    # A read lands in the slot as an image of its file, so direct I/O needs no copy. Rows with gaps
    # between them are packed by the reader instead, so that the gaps never cross the bus.
    is_local = np.array([isinstance(file, LocalFile) for file in plan.files])
    is_image = is_local[reads["file"]] & (np.maximum.reduceat(segments["rows"], firsts) == 1)
    sizes = segments["rows"] * segments["row_bytes"]
    # So are small slices, whose gaps and part-used pages would cross with them.
    follows = reads["offset"][1:] == (reads["offset"] + reads["length"])[:-1]
    is_joined = np.append(follows, False) | np.append(False, follows) | (len(reads) == 1)
    extents = np.where(is_joined, reads["length"], reads["aligned_length"])
    is_image &= 32 * np.add.reduceat(sizes, firsts) >= 31 * extents
    padded = round_up(sizes, cast.ALIGNMENT)
    before = np.cumsum(padded) - padded
    within = np.where(
        is_image[read_of],
        segments["offset"] - reads["aligned_offset"][read_of],
        before - before[firsts][read_of],
    )
    lengths = np.where(is_image, reads["aligned_length"], np.add.reduceat(padded, firsts))
    # The table's room also covers what realigning can add to a segment in the device's staging.
    table = np.add.reduceat(cast.most_table_bytes(padded) + cast.ALIGNMENT, firsts)
    starts, cuts = _place_reads(reads, is_image, lengths, table, slot_bytes)

    places = starts[read_of] + within
    continues = (
        (np.diff(segments["tensor"]) == 0)
        & (np.diff(segments["position"]) == sizes[:-1])
        & (np.diff(places) == sizes[:-1])
    )
    continues[firsts[cuts[1:-1]] - 1] = False
    heads = np.flatnonzero(np.append(True, ~continues))
    slots = np.searchsorted(cuts, read_of[heads], side="right") - 1
    held = segments[heads], slots, places[heads], np.add.reduceat(sizes, heads)

    raw = Reads(plan.files, reads.copy(), segments.copy(), plan.groups)
    raw.reads["image"], raw.segments["target"] = starts, places
    raw.segments["source_type"] = raw.segments["target_type"] = 0
    return SlotLayout(raw, is_image, cuts, *held)


def _place_reads(
    reads: Records, is_image: Integers, lengths: Integers, table: Integers, slot_bytes: int
) -> tuple[Integers, list[int]]:
    """Where each read starts in its slot; and the first read of each slot, then their number."""
    # A read that continues its file shares a page with the one before, to which both write the
    # same bytes. Their data is then one run, however small the reads are.
    ends, aligned = reads["offset"] + reads["length"], reads["aligned_offset"]
    follows = is_image[1:] & is_image[:-1] & (np.diff(reads["file"]) == 0)
    follows &= reads["offset"][1:] == ends[:-1]
    shared = np.append(0, follows * ((aligned + reads["aligned_length"])[:-1] - aligned[1:]))

    starts, cuts, filled, reserved = [], [0], 0, 0
    columns = (column.tolist() for column in (is_image, shared, lengths, table))
    for number, (image, overlap, length, room) in enumerate(zip(*columns, strict=True)):
        start = filled + -filled % DIRECT_ALIGNMENT - overlap if image else filled
        if start + length + reserved + room > slot_bytes:
            assert number > cuts[-1], "a read is larger than a slot"
            cuts.append(number)
            start = reserved = 0
        starts.append(start)
        filled, reserved = start + length, reserved + room
    return np.array(starts, np.int64), [*cuts, len(starts)]


def join_copies(
    layout: SlotLayout, staged: Integers, picky: Integers
) -> tuple[Integers, list[list[int]]]:
    """Where each of the `staged` runs lands in the device's staging, and the copies that do it.

    A copy is its slot, its start and size there, and its start in the staging. Neighbours cross in
    one, which puts the first of them on an aligned address. A `picky` run starts a new copy rather
    than land misaligned.
    """
    places, slots = layout.places[staged], layout.slots[staged]
    is_apart = np.append(True, (np.diff(staged) > 1) | (np.diff(slots) > 0))
    heads: list[int] = []
    for run in np.flatnonzero(is_apart | picky).tolist():
        if is_apart[run] or (places[run] - places[heads[-1]]) % cast.ALIGNMENT:
            heads.append(run)
    slots, starts = slots[heads], places[heads]
    sizes = np.maximum.reduceat(places + layout.sizes[staged], heads) - starts
    padded = round_up(sizes, cast.ALIGNMENT)
    landings = np.cumsum(padded) - padded
    landings -= landings[np.searchsorted(slots, slots)]
    moved = np.repeat(landings - starts, np.diff([*heads, len(staged)]))
    return places + moved, np.transpose((slots, starts, sizes, landings)).tolist()
