"""The fuse kernel. fuse.py launches it."""

import triton
import triton.language as tl

from .triton_floats import decode, encode, flag_overflow, is_finite

RANK_STEP = tl.constexpr(16)  # the least that tl.dot takes


# Lengths are 64-bit and come in units, so that what Triton knows of their divisors is set by UNIT
# alone, and a new shape does not recompile it.
@triton.jit(
    do_not_specialize=["skipped_units", "count_units", "column_units", "rows", "rank"],
    do_not_specialize_on_alignment=["up", "row_scale", "flag"],
)
def fuse_kernel(
    source: tl.tensor,
    target: tl.tensor,
    up: tl.tensor,
    down: tl.tensor,
    row_scale: tl.tensor,
    column_scale: tl.tensor,
    flag: tl.tensor,
    skipped_units: tl.int64,
    count_units: tl.int64,
    column_units: tl.int64,
    rows: tl.int64,
    rank: tl.int64,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    UNIT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    columns = column_units.to(tl.int64) * UNIT
    tile, tiles_across = tl.program_id(0).to(tl.int64), tl.cdiv(columns, TILE_COLUMNS)
    row = tile // tiles_across * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tile % tiles_across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]

    delta = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    done = rank * 0
    while done < rank:
        k = done + tl.arange(0, RANK_STEP)
        across, downward = k[None, :], k[:, None]
        b = tl.load(up + row * rank + across, mask=(row < rows) & (across < rank), other=0.0)
        a_mask = (downward < rank) & (column < columns)
        a = tl.load(down + downward * columns + column, mask=a_mask, other=0.0)
        delta = tl.dot(b, a, delta, input_precision="ieee")
        done += RANK_STEP

    index = row * columns + column - skipped_units.to(tl.int64) * UNIT
    mask = (column < columns) & (index >= 0) & (index < count_units.to(tl.int64) * UNIT)
    stored = tl.load(source + index, mask=mask, other=0)
    total = decode(stored, SOURCE) + delta
    if row_scale is not None:
        total *= tl.load(row_scale + row, mask=row < rows, other=0.0)
    if column_scale is not None:
        total *= tl.load(column_scale + column, mask=column < columns, other=0.0)
    result = encode(total, TARGET)
    tl.store(target + index, result, mask=mask)
    flag_overflow(flag, mask & is_finite(stored, SOURCE) & ~is_finite(result, TARGET))
