"""The decoding kernel. Codes are looked up in a table, so no GPU needs hardware for FP8."""

import triton
import triton.language as tl

from .triton_floats import encode, pointer_to


@triton.jit(do_not_specialize=["rows", "block_rows", "block_columns", "across"])
def dequantize_kernel(
    codes: tl.tensor,
    table: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    groups: tl.tensor,
    address: tl.int64,
    rows: tl.tensor,
    columns: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    block_rows: tl.tensor,
    block_columns: tl.tensor,
    across: tl.tensor,
    BITS: tl.constexpr,
    PER_WORD: tl.constexpr,
    PACKED_AXIS: tl.constexpr,
    ORDER: tl.constexpr,  # three bits for each code of a word: its place there. 0 if in order.
    ZEROS: tl.constexpr,
    GROUPS: tl.constexpr,
    TARGET: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    tiles_across = (columns + TILE_COLUMNS - 1) // TILE_COLUMNS
    row = tl.program_id(0) // tiles_across * TILE_ROWS + tl.arange(0, TILE_ROWS)[:, None]
    column = tl.program_id(0) % tiles_across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    mask = (row < rows) & (column < columns)
    if PACKED_AXIS == 0:
        word = (row // PER_WORD).to(tl.int64) * row_stride + column.to(tl.int64) * column_stride
        place = row % PER_WORD
    else:
        word = row.to(tl.int64) * row_stride + (column // PER_WORD).to(tl.int64) * column_stride
        place = column % PER_WORD
    if ORDER != 0:
        place = (tl.full(place.shape, ORDER, tl.int32) >> (3 * place)) & 7
    code = (tl.load(codes + word, mask=mask, other=0).to(tl.int32) >> (place * BITS)) & (
        (1 << BITS) - 1
    )
    value = tl.load(table + code)

    if GROUPS:
        group = tl.load(groups + column, mask=column < columns, other=0)
    else:
        group = column // block_columns
    block = (row // block_rows).to(tl.int64) * across + group
    if ZEROS:
        value -= tl.load(zeros + block, mask=mask, other=0.0)
    value *= tl.load(scales + block, mask=mask, other=0.0)
    targets = pointer_to(address, TARGET) + row.to(tl.int64) * columns + column
    tl.store(targets, encode(value, TARGET), mask=mask)
