"""From wanted bytes to ordered, merged, aligned reads. Pure: nothing here does I/O.

A tensor's wanted bytes are a span. Spans are cut into segments that fit one read, and segments that
are neighbours in a file share a read. It works on arrays, so 100,000 tensors take milliseconds.
"""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._core import DIRECT_ALIGNMENT
from .bits import row_major_strides
from .box import Box
from .catalog import Chunk, File, Memory, TensorInfo

Records = NDArray[np.void]
Integers = NDArray[np.int64]


def record_type(*fields: str) -> np.dtype[np.void]:
    return np.dtype([(field, np.int64) for field in fields])


# csrc/batch.h mirrors these two. The planner leaves the fields after `position`, and `image`, to
# the device.
SEGMENT = record_type(
    *("offset", "rows", "row_bytes", "stride"),  # as in a Span
    "tensor",  # the number of its span
    "position",  # how many of the span's bytes come before it
    *("source_type", "target_type", "target"),  # the cast, and the address to write at
)
READ = record_type(
    *("file", "offset", "length"),
    *("aligned_offset", "aligned_length"),  # the same range, widened for direct I/O
    *("first_segment", "end_segment"),
    "image",  # if not 0, the address to put the aligned range at, instead of delivering segments
)

# Enough to read over the headers between a zip's members, and too little to count as waste.
_MERGED_GAP = 512
# Rows that lie further apart than this, such as parts of stacked experts, are read one by one.
_SKIPPED_GAP = 256 << 10
# A read has at most one segment for this many bytes of the largest read, which bounds its tables.
BYTES_PER_SEGMENT = 256


class Span(NamedTuple):
    """`rows` runs of `row_bytes`, each `stride` after the last, that hold values in their order."""

    file: File | Memory
    offset: int
    rows: int
    row_bytes: int
    stride: int


@dataclass(frozen=True)
class Reads:
    files: list[File | Memory]
    reads: Records  # of READ, by file and then offset
    segments: Records  # of SEGMENT, in the same order


def chunks_of(info: TensorInfo, part: Box | None) -> tuple[Chunk, ...]:
    """Views that tile the wanted part of a tensor, which is in a file and needs no decoding."""
    assert info.dtype is not None and not callable(info._layout)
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


def span_of(info: TensorInfo, part: Box | None) -> Span | None:
    """The wanted bytes of a tensor in a file, or None if they must be decoded or rearranged."""
    assert info.dtype is not None
    if 0 in (info.shape if part is None else part.shape):
        return Span(info._file, 0, 1, 0, 0)
    if callable(info._layout) or len(chunks := chunks_of(info, part)) != 1:
        return None
    # From the innermost out, join each dimension that continues the one inside it.
    [chunk], levels = chunks, [(1, 1)]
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
    size = info.dtype.itemsize
    return Span(chunk.file, chunk.offset, rows, row * size, stride * size)


def plan_reads(files: list[File | Memory], spans: Integers, read_bytes: int) -> Reads:
    """Plans spans, given as the rows (file number, offset, rows, row_bytes, stride) of an array.

    No read is longer than `read_bytes`, a multiple of every element's size.
    """
    segments = _cut(spans, read_bytes)
    file = spans[0][segments["tensor"]]
    order = np.lexsort((segments["offset"], file))
    if (order[1:] < order[:-1]).any():  # most loads are in order, and moving records is slow
        segments, file = segments[order], file[order]
    return Reads(files, _merge(file, segments, read_bytes), segments)


def count_off(counts: Integers) -> tuple[Integers, Integers]:
    """Repeats each index `counts[index]` times, and numbers its repeats from 0."""
    index = np.repeat(np.arange(len(counts)), counts)
    return index, np.arange(len(index)) - (np.cumsum(counts) - counts)[index]


def _cut(spans: Integers, read_bytes: int) -> Records:
    _, offset, rows, row_bytes, stride = spans
    # Rows that are close together stay together, as many as fit a read. Longer rows are split.
    together = np.where(stride - row_bytes > _SKIPPED_GAP, 1, read_bytes // np.maximum(stride, 1))
    together = np.maximum(together, 1)
    splits = -(-row_bytes // read_bytes)
    tensor, number = count_off(-(-rows // together) * splits)
    group, split = np.divmod(number, splits[tensor])
    row, column = group * together[tensor], split * read_bytes

    segments = np.zeros(len(tensor), SEGMENT)
    segments["tensor"] = tensor
    segments["offset"] = offset[tensor] + row * stride[tensor] + column
    segments["rows"] = np.minimum(together[tensor], rows[tensor] - row)
    segments["row_bytes"] = np.minimum(read_bytes, row_bytes[tensor] - column)
    segments["stride"] = stride[tensor]
    segments["position"] = row * row_bytes[tensor] + column
    return segments


def _merge(file: Integers, segments: Records, read_bytes: int) -> Records:
    if not len(segments):
        return np.zeros(0, READ)
    start = segments["offset"]
    end = start + (segments["rows"] - 1) * segments["stride"] + segments["row_bytes"]
    # Views that overlap get reads of their own, so a read never delivers more than its length.
    gap = start[1:] - end[:-1]
    run_ends = np.flatnonzero((file[1:] != file[:-1]) | (gap < 0) | (gap > _MERGED_GAP)) + 1

    firsts, first, most = [], 0, read_bytes // BYTES_PER_SEGMENT
    start_at, end_at = start.copy().data, end.data  # indexing these gives plain ints, quickly
    for run_end in [*run_ends.tolist(), len(segments)]:
        while first < run_end:
            firsts.append(first)
            limit = min(run_end, first + most)
            first = bisect_right(end_at, start_at[first] + read_bytes, first + 1, limit)

    reads = np.zeros(len(firsts), READ)
    reads["first_segment"], reads["end_segment"] = firsts, [*firsts[1:], len(segments)]
    reads["file"], reads["offset"] = file[firsts], start[firsts]
    stop = end[reads["end_segment"] - 1]
    reads["length"] = stop - reads["offset"]
    reads["aligned_offset"] = reads["offset"] // DIRECT_ALIGNMENT * DIRECT_ALIGNMENT
    reads["aligned_length"] = round_up(stop, DIRECT_ALIGNMENT) - reads["aligned_offset"]
    return reads


def round_up(values: Integers, unit: int) -> Integers:
    return -(-values // unit) * unit
