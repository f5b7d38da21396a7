"""The quantising kernel. e4m3 is rounded by hand, so no GPU needs hardware for it."""

import triton
import triton.language as tl

from .triton_floats import decode, encode, pointer_to


@triton.jit
def to_e4m3(value: tl.tensor) -> tl.tensor:
    """As store_e4m3 in csrc/simd_fp8.h."""
    bits = value.to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x43E00000)
    power = tl.maximum(size & 0x7F800000, 121 << 23)
    steps = size.to(tl.float32, bitcast=True) + (power + (20 << 23)).to(tl.float32, bitcast=True)
    code = (steps.to(tl.int32, bitcast=True) & 0xFF) + ((power - (121 << 23)) >> 20)
    return (code | ((bits >> 24) & 0x80)).to(tl.uint8)


@triton.jit(do_not_specialize=["rows", "across"])
def quantize_kernel(
    address: tl.int64,
    codes: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    block_columns: tl.tensor,
    across: tl.tensor,
    empty_scale: tl.tensor,
    SOURCE: tl.constexpr,
    SCALE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Each program takes one block, STEP columns at a time: for its scale, then for its codes."""
    row = tl.program_id(0) // across * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    first = tl.program_id(0) % across * block_columns
    end = tl.minimum(first + block_columns, columns)
    starts, values = row.to(tl.int64) * columns, pointer_to(address, SOURCE)

    # As integers, so that a NaN is the largest and shows in the scale.
    most = tl.zeros((BLOCK_ROWS, STEP), tl.int32)
    at = first
    while at < end:
        column = at + tl.arange(0, STEP)[None, :]
        stored = tl.load(values + starts + column, mask=(row < rows) & (column < end), other=0)
        most = tl.maximum(most, decode(stored, SOURCE).to(tl.int32, bitcast=True) & 0x7FFFFFFF)
        at += STEP
    scale = tl.div_rn(tl.max(most).to(tl.float32, bitcast=True), 448.0)
    scale = decode(encode(scale, SCALE), SCALE)
    scale = tl.where(scale == 0, empty_scale, scale)
    tl.store(scales + tl.program_id(0), scale)

    at = first
    while at < end:
        column = at + tl.arange(0, STEP)[None, :]
        mask = (row < rows) & (column < end)
        value = decode(tl.load(values + starts + column, mask=mask, other=0), SOURCE)
        divisor = tl.zeros((BLOCK_ROWS, STEP), tl.float32) + scale
        tl.store(codes + starts + column, to_e4m3(tl.div_rn(value, divisor)), mask=mask)
        at += STEP
