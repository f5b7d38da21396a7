"""From wanted bytes to ordered, merged, aligned reads.

A tensor's wanted bytes are a span. Spans are cut into segments that fit one read, and segments that
are neighbours in a file share a read. It works on arrays, so 100,000 tensors take milliseconds.
"""

import math
from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from operator import mul
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._core import DIRECT_ALIGNMENT
from ..bits import row_major_strides
from ..box import Box, Shape
from ..catalog import Chunk, File, Memory, TensorInfo
from ..dtypes import KERNEL_SIZES

Records = NDArray[np.void]
Integers = NDArray[np.int64]


def record_type(*fields: str) -> np.dtype[np.void]:
    return np.dtype([(field, np.int64) for field in fields])


# A move's wanted bytes, or one chunk's share of them. Spans of different groups share no read.
SPAN = record_type(
    *("file", "offset", "rows", "row_bytes", "stride"),  # as in a Span
    *("tensor", "position", "source_type", "target_type"),  # as in a segment
    "group",
)
# csrc/batch.h mirrors these two. The executor adds each tensor's address to `target`.
SEGMENT = record_type(
    *("offset", "rows", "row_bytes", "stride"),  # as in a Span
    "tensor",  # the number of its destination
    "position",  # how many of that destination's stored bytes come before it
    *("source_type", "target_type", "target"),  # the cast, and where to write
)
READ = record_type(
    *("file", "offset", "length"),
    *("aligned_offset", "aligned_length"),  # the same range, widened for direct I/O
    *("first_segment", "end_segment"),
    "image",  # if not 0, the address to put the aligned range at, instead of delivering segments
)

# Enough to read over the headers between a zip's members, and too little to count as waste.
_MERGED_GAP = 512
# Rows that start further apart than this, such as parts of stacked experts, are read one by one.
_LONGEST_STRIDE = 256 << 10
# A read has at most one segment for this many bytes of the largest read, which bounds its tables.
BYTES_PER_SEGMENT = 256


class Span(NamedTuple):
    """`rows` runs of `row_bytes`, each `stride` after the last, that hold values in their order."""

    file: File | Memory
    offset: int
    rows: int
    row_bytes: int
    stride: int
    position: int = 0  # how many of the wanted bytes come before it


@dataclass(frozen=True)
class Reads:
    files: list[File | Memory]
    reads: Records  # of READ, by group, file and offset
    segments: Records  # of SEGMENT, in the same order
    groups: Integers  # of each read

    def group(self, number: int) -> "Reads":
        return self.between(*np.searchsorted(self.groups, (number, number + 1)))

    def between(self, first: int, end: int) -> "Reads":
        """A copy of some of the reads, with only their own files and segments."""
        reads = self.reads[first:end].copy()
        own = slice(reads["first_segment"][0], reads["end_segment"][-1]) if len(reads) else slice(0)
        reads["first_segment"] -= own.start or 0
        reads["end_segment"] -= own.start or 0
        numbers: dict[int, int] = {}
        reads["file"] = [numbers.setdefault(file, len(numbers)) for file in reads["file"].tolist()]
        files = [self.files[file] for file in numbers]
        return Reads(files, reads, self.segments[own].copy(), self.groups[first:end])


def chunks_of(info: TensorInfo, part: Box | None) -> tuple[Chunk, ...]:
    """Views that tile the wanted part of a tensor, which is in a file and needs no decoding."""
    assert info.dtype is not None and isinstance(info._layout, tuple | None)
    chunks = info._layout
    if chunks is None:
        assert not isinstance(info._file, Memory)
        strides = row_major_strides(info.shape)
        chunks = (Chunk(info._file, info._offset, strides, Box.whole(info.shape)),)
    if part is not None:
        chunks = tuple(_narrow(chunk, part, info.dtype.itemsize) for chunk in chunks)
    return tuple(chunk for chunk in chunks if 0 not in chunk.box.shape)


def _narrow(chunk: Chunk, part: Box, itemsize: int) -> Chunk:
    box = part.inside(chunk.box)
    axes = list(zip(part.narrow(box), chunk.box.offsets, chunk.strides, strict=True))
    skipped = sum((axis.start - begin) * stride for axis, begin, stride in axes)
    strides = tuple(stride * axis.step for axis, _, stride in axes)
    return Chunk(chunk.file, chunk.offset + skipped * itemsize, strides, box)


def covering_span(chunk: Chunk, itemsize: int) -> Span:
    """All the bytes from a view's first element to its last."""
    last = sum((n - 1) * stride for n, stride in zip(chunk.box.shape, chunk.strides, strict=True))
    size = (last + 1) * itemsize
    return Span(chunk.file, chunk.offset, 1, size, size)


def spans_of(info: TensorInfo, part: Box | None) -> list[Span] | None:
    """The wanted bytes of a tensor in files, or None if they must be decoded or rearranged."""
    assert info.dtype is not None
    shape, size = info.shape if part is None else part.shape, info.dtype.itemsize
    if 0 in shape:
        return []
    if not isinstance(info._layout, tuple | None):
        return None
    if part is None and info._layout is None:
        return [Span(info._file, info._offset, 1, info.nbytes, info.nbytes)]
    spans = [_span_of(chunk, shape, size) for chunk in chunks_of(info, part)]
    return None if None in spans else list(filter(None, spans))


def gathering_spans(info: TensorInfo, part: Box | None) -> list[Span]:
    """Bytes that hold the wanted values, in order if they can be read so."""
    if (spans := spans_of(info, part)) is not None:
        return spans
    assert info.dtype is not None
    chunks = () if callable(info._layout) else chunks_of(info, part)
    return [covering_span(chunk, info.dtype.itemsize) for chunk in chunks]


def _span_of(chunk: Chunk, shape: Shape, size: int) -> Span | None:
    """Unless the chunk's values are in another order, or fill no unbroken run of the result."""
    strides = row_major_strides(shape)
    position = sum(map(mul, chunk.box.offsets, strides))
    last = sum((length - 1) * step for length, step in zip(chunk.box.shape, strides, strict=True))
    if last + 1 != math.prod(chunk.box.shape):
        return None
    # From the innermost out, join each dimension that continues the one inside it.
    levels = [(1, 1)]
    for length, stride in zip(chunk.box.shape[::-1], chunk.strides[::-1], strict=True):
        inner_length, inner_stride = levels[-1]
        if stride == inner_length * inner_stride:
            levels[-1] = length * inner_length, inner_stride
        elif length > 1:
            levels.append((length, stride))
    row = levels[0][0]
    rows, stride = levels[1] if len(levels) == 2 else (1, row)
    if len(levels) > 2 or stride < row:
        return None
    return Span(chunk.file, chunk.offset, rows, row * size, stride * size, position * size)


def plan_reads(files: list[File | Memory], spans: Records, read_bytes: int) -> Reads:
    """No read is longer than `read_bytes`, a multiple of every element's size."""
    segments, span = _cut(spans, read_bytes)
    file, group = spans["file"][span], spans["group"][span]
    stretch, offset = group * len(files) + file, segments["offset"]
    # Most loads are in order, and sorting records is slow.
    steps = np.diff(stretch)
    if ((steps < 0) | (steps == 0) & (np.diff(offset) < 0)).any():
        order = np.lexsort((offset, stretch))
        segments, stretch = segments[order], stretch[order]
    reads = _merge(stretch, segments, read_bytes)
    groups, reads["file"] = np.divmod(stretch[reads["first_segment"]], max(1, len(files)))
    return Reads(files, reads, segments, groups)


def span_records(
    spans: Iterable[tuple[Span, int, int, int, int]], files: dict[File | Memory, int]
) -> Records:
    """From each span with its tensor, its two types and its group. New files get a number."""
    rows = [
        (files.setdefault(span.file, len(files)), *span[1:5], tensor, span.position, *rest)
        for span, tensor, *rest in spans
    ]
    return np.array(rows, SPAN)


def plan_spans(spans: Iterable[tuple[Span, int, int, int, int]], read_bytes: int) -> Reads:
    files: dict[File | Memory, int] = {}
    records = span_records(spans, files)
    return plan_reads(list(files), records, read_bytes)


def count_off(counts: Integers) -> tuple[Integers, Integers]:
    """Repeats each index `counts[index]` times, and numbers its repeats from 0."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (np.cumsum(counts) - counts)[index]


def _cut(spans: Records, read_bytes: int) -> tuple[Records, Integers]:
    """The segments, and the span that each is from."""
    rows, row_bytes, stride = spans["rows"], spans["row_bytes"], spans["stride"]
    # Rows that are close together stay together, as many as fit a read. Longer rows are split.
    together = np.where(stride > _LONGEST_STRIDE, 1, read_bytes // np.maximum(stride, 1))
    together = np.maximum(together, 1)
    splits = -(-row_bytes // read_bytes)
    span, number = count_off(-(-rows // together) * splits)
    group, split = np.divmod(number, splits[span])
    row, column = group * together[span], split * read_bytes

    segments = np.empty(len(span), SEGMENT)
    for same in ("tensor", "stride", "source_type", "target_type"):
        segments[same] = spans[same][span]
    segments["offset"] = spans["offset"][span] + row * segments["stride"] + column
    segments["rows"] = np.minimum(together[span], rows[span] - row)
    segments["row_bytes"] = np.minimum(read_bytes, row_bytes[span] - column)
    segments["position"] = position = spans["position"][span] + row * row_bytes[span] + column
    stored, result = KERNEL_SIZES[segments["source_type"]], KERNEL_SIZES[segments["target_type"]]
    segments["target"] = position // stored * result
    return segments, span


def _merge(stretch: Integers, segments: Records, read_bytes: int) -> Records:
    """`stretch` is the same for segments of one group and file."""
    if not len(segments):
        return np.zeros(0, READ)
    start = segments["offset"]
    end = start + (segments["rows"] - 1) * segments["stride"] + segments["row_bytes"]
    # Views that overlap get reads of their own, so a read never delivers more than its length.
    gap = start[1:] - end[:-1]
    run_ends = np.flatnonzero((np.diff(stretch) != 0) | (gap < 0) | (gap > _MERGED_GAP)) + 1

    firsts, first, most = [], 0, read_bytes // BYTES_PER_SEGMENT
    start_at, end_at = start.copy().data, end.data  # indexing these gives plain ints, quickly
    for run_end in [*run_ends.tolist(), len(segments)]:
        while first < run_end:
            firsts.append(first)
            limit = min(run_end, first + most)
            first = bisect_right(end_at, start_at[first] + read_bytes, first + 1, limit)

    reads = np.zeros(len(firsts), READ)
    reads["first_segment"], reads["end_segment"] = firsts, [*firsts[1:], len(segments)]
    reads["offset"] = start[firsts]
    stop = end[reads["end_segment"] - 1]
    reads["length"] = stop - reads["offset"]
    reads["aligned_offset"] = reads["offset"] // DIRECT_ALIGNMENT * DIRECT_ALIGNMENT
    reads["aligned_length"] = round_up(stop, DIRECT_ALIGNMENT) - reads["aligned_offset"]
    return reads


def round_up(values: Integers, unit: int) -> Integers:
    return -(-values // unit) * unit
