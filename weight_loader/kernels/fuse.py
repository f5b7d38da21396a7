"""Adds low-rank deltas to many runs of weights and casts them: in fp32, rounded once, in one pass.

Each program of the kernel takes one tile of one run. A table says which, and where the run and its
factors are. Shapes and ranks are data, so none of them recompiles it.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.functional import pad

from ..delta import Delta, LowRank
from ..dtypes import CASTABLE, KERNEL_SIZES
from ..plan.reads import Integers, Records, count_off, record_type

# Rows, columns, warps and stages, for 16-bit factors and for f32: the fastest on an H200.
TILES = (32, 128, 4, 2), (64, 64, 4, 2)
_RANK_STEP = 16
_VECTOR = 8  # elements that the kernel may load at once, if every length is a multiple of it
_REFERENCE_BLOCK = 1 << 20  # elements
# By the kernels' number: the least value that rounds to infinity.
_TOO_LARGE = (math.inf, math.inf, math.inf, 65520.0, 2.0**128 - 2.0**119)

# The table has one of these for each term of each run, and then the entry of each tile, as int32.
_ENTRY = record_type(
    *("first_tile", "rows", "columns"),
    *("begin", "end"),  # the columns at which its first row starts and its last row ends
    *("source", "target", "row_scale", "column_scale"),  # addresses, of the start of the first row
    *("flag", "terms", "up", "down", "rank", "scale", "unused"),  # the scale is an f32's bits
)
_ENTRY_WORDS = _ENTRY.itemsize // 8


@dataclass(frozen=True)
class DeviceDelta:
    """A delta whose tensors are on the GPU."""

    terms: list[tuple[torch.Tensor, torch.Tensor, float, float]]  # up, down, scale and strength
    row_scale: torch.Tensor | None
    column_scale: torch.Tensor | None


@dataclass(frozen=True)
class TileRange:
    """Tiles of the table that one compiled form of the kernel serves."""

    first: int
    count: int
    source_type: int
    target_type: int
    factor_type: int
    aligned: bool
    row_scale: bool
    column_scale: bool
    mixed: bool  # of several terms, which takes a second accumulator


@dataclass(frozen=True)
class Table:
    entries: Records
    tiles: Integers  # how many each entry has
    ranges: dict[int, list[TileRange]]  # by group
    strength: float  # what all terms share. It is not in the table, which so serves any strength.

    def words(self) -> Integers:
        offsets = np.arange(len(self.entries), dtype=np.int32) * _ENTRY_WORDS
        tiles = np.repeat(offsets, self.tiles)
        padded = np.append(tiles, tiles[: len(tiles) % 2])
        return np.concatenate((self.entries.view(np.int64), padded.view(np.int64)))


def common_dtype(delta: Delta) -> torch.dtype:
    dtypes = {factors.dtype for factors, _ in delta.terms}
    return dtypes.pop() if len(dtypes) == 1 else torch.float32


def upload(
    factors: LowRank, dtype: torch.dtype, place: torch.device
) -> tuple[torch.Tensor, torch.Tensor]:
    """The rank is padded with zeros, to what a tensor core takes at a time."""
    up, down = factors.up.to(dtype), factors.down.to(dtype)
    if extra := -up.shape[-1] % _RANK_STEP:
        up, down = pad(up, (0, extra)), pad(down, (0, 0, 0, extra))
    return up.to(place, non_blocking=True), down.to(place, non_blocking=True)


def make_table(
    segments: Records,
    sources: Integers,
    sizes: Integers,
    groups: Integers,
    deltas: Mapping[int, DeviceDelta],
) -> Table:
    """The table for segments whose stored bytes, `sizes` of them, are at addresses `sources`.

    `deltas` goes by the segments' tensor. The segments of one group are launched together.
    """
    strengths = {strength for delta in deltas.values() for *_, strength in delta.terms}
    shared = next(iter(strengths)) if len(strengths) == 1 else None
    described, terms = _describe(deltas, shared is None)
    numbers = np.fromiter(deltas, np.int64)
    by_number = np.argsort(numbers)
    own = described[by_number[np.searchsorted(numbers, segments["tensor"], sorter=by_number)]]

    # A run is what a segment holds of one matrix: stacked experts are several.
    source_size, target_size = (KERNEL_SIZES[segments[k]] for k in ("source_type", "target_type"))
    start, matrix = segments["position"] // source_size, own[:, 0] * own[:, 1]
    stop = start + sizes // source_size
    run, nth = count_off((stop - 1) // matrix - start // matrix + 1)
    expert = (start // matrix)[run] + nth
    # Each of its terms has an entry.
    repeat, term = count_off(own[run, 3])
    run, expert = run[repeat], expert[repeat]
    _, columns, first_term, term_count, factor_type, row_scale, column_scale = own[run].T
    up, down, rank, scale = terms[first_term + term].T
    first = np.maximum(start[run], expert * matrix[run])
    last = np.minimum(stop[run], (expert + 1) * matrix[run]) - 1
    top, factor_size = first // columns, KERNEL_SIZES[factor_type]

    entries = np.zeros(len(run), _ENTRY)
    entries["rows"], entries["columns"] = last // columns - top + 1, columns
    entries["begin"], entries["end"] = first % columns, last % columns + 1
    entries["source"] = sources[run] + (top * columns - start[run]) * source_size[run]
    entries["target"] = segments["target"][run] + (top * columns - start[run]) * target_size[run]
    entries["row_scale"] = np.where(row_scale, row_scale + top * 4, 0)
    entries["column_scale"], entries["flag"] = column_scale, segments["tensor"][run]
    entries["terms"], entries["rank"], entries["scale"] = term_count, rank, scale
    entries["up"] = up + top * rank * factor_size
    entries["down"] = down + expert * rank * columns * factor_size

    aligned = ((entries["source"] | entries["target"]) % 16 == 0) & (
        (columns | entries["begin"] | entries["end"]) % _VECTOR == 0
    )
    types = segments["source_type"][run], segments["target_type"][run], factor_type
    forms = np.stack(
        (groups[run], *types, aligned, row_scale > 0, column_scale > 0, term_count > 1)
    )
    order = np.lexsort(forms[::-1])
    tile_rows, tile_columns, *_ = np.array(TILES)[factor_size // 4].T
    tiles = -(-entries["rows"] // tile_rows) * -(-columns // tile_columns) * (term == 0)
    entries, forms, tiles = entries[order], forms[:, order], tiles[order]
    entries["first_tile"] = entries.nbytes // 4 + np.cumsum(tiles) - tiles

    firsts = np.flatnonzero(np.append(True, (forms[:, 1:] != forms[:, :-1]).any(0)))
    spans = np.vstack((entries["first_tile"][firsts], np.add.reduceat(tiles, firsts)))
    ranges: dict[int, list[TileRange]] = {}
    for span, (group, *form) in zip(spans.T.tolist(), forms[:, firsts].T.tolist(), strict=True):
        ranges.setdefault(group, []).append(TileRange(*span, *form))
    return Table(entries, tiles, ranges, 1.0 if shared is None else shared)


def _describe(deltas: Mapping[int, DeviceDelta], fold: bool) -> tuple[Integers, Integers]:
    """A row of numbers for each delta, and one for each term."""
    described, scales = [], []
    terms: list[tuple[int, int, int]] = []
    for delta in deltas.values():
        up, down, *_ = delta.terms[0]
        scaling = (0 if t is None else t.data_ptr() for t in (delta.row_scale, delta.column_scale))
        kind = len(terms), len(delta.terms), CASTABLE[up.dtype]
        described.append((up.shape[-2], down.shape[-1], *kind, *scaling))
        for up, down, scale, strength in delta.terms:
            terms.append((up.data_ptr(), down.data_ptr(), up.shape[-1]))
            scales.append((scale, strength if fold else 1))
    # In f32, as the kernel multiplies them: the bits must not depend on which of the two did.
    with np.errstate(over="ignore"):
        products = np.array(scales, np.float32).prod(1).view(np.int32)
    return np.array(described, np.int64), np.column_stack((np.array(terms, np.int64), products))


def launch(
    words: torch.Tensor, ranges: list[TileRange], strength: float, flags: torch.Tensor
) -> None:
    """A range of no tiles only compiles its form."""
    from .triton_fuse import fuse_kernel

    # Never autotuned: in place, every trial would add the delta again.
    for one in ranges:
        rows, columns, warps, stages = TILES[KERNEL_SIZES[one.factor_type] // 4]
        fuse_kernel[(one.count,)](
            words,
            one.first,
            float(strength),
            flags,
            SOURCE=one.source_type,
            TARGET=one.target_type,
            FACTORS=one.factor_type,
            UNIT=_VECTOR if one.aligned else 1,
            ROW_SCALE=bool(one.row_scale),
            COLUMN_SCALE=bool(one.column_scale),
            MIXED=bool(one.mixed),
            TOO_LARGE=_TOO_LARGE[one.target_type],
            TILE_ROWS=rows,
            TILE_COLUMNS=columns,
            num_warps=warps,
            num_stages=stages,
            enable_fp_fusion=False,
        )


def reference(
    source: torch.Tensor, target: torch.Tensor, first: int, delta: DeviceDelta, flag: torch.Tensor
) -> None:
    """The same with torch, for one run that starts at element `first`, a few rows at a time."""
    rows, columns = delta.terms[0][0].shape[-2], delta.terms[0][1].shape[-1]
    step = max(1, _REFERENCE_BLOCK // columns)
    row, end = first // columns, -(-(first + len(source)) // columns)
    while row < end:
        expert, offset = row // rows, row * columns - first
        block = slice(row, row := min(row + step, end, (expert + 1) * rows))
        total = source.new_zeros((block.stop - block.start, columns), dtype=torch.float32)
        for up, down, scale, strength in delta.terms:
            up, down = up.flatten(0, -2)[block], down.view(-1, *down.shape[-2:])[expert]
            # In f64, which neither autocast nor TF32 touches.
            total += (up.double() @ down.double()).float() * (scale * strength)
        run = slice(max(0, offset), min(len(source), offset + total.numel()))
        result = total.view(-1)[run.start - offset : run.stop - offset]
        finite = source[run].isfinite()
        result += source[run].float()
        if delta.row_scale is not None:
            total *= delta.row_scale[block, None]
        if delta.column_scale is not None:
            total *= delta.column_scale
        target[run].copy_(result)
        flag |= (finite & ~target[run].isfinite()).any()
