"""The cast kernel. cast.py builds its table and launches it."""

import triton
import triton.language as tl

from .triton_floats import decode, encode, flag_overflow, is_finite, pointer_to


@triton.jit
def load_bytewise(
    address: tl.tensor, index: tl.tensor, mask: tl.tensor, like: tl.tensor
) -> tl.tensor:
    """A header of odd length leaves elements at any address, where a wider load would trap."""
    SIZE: tl.constexpr = like.dtype.element_ty.primitive_bitwidth // 8
    first_bytes = address.to(tl.pointer_type(tl.uint8)) + index * SIZE
    bits = tl.zeros(index.shape, like.dtype.element_ty)
    for byte in tl.static_range(SIZE):
        loaded = tl.load(first_bytes + byte, mask=mask, other=0)
        bits |= (loaded.to(like.dtype.element_ty) << (8 * byte)).to(like.dtype.element_ty)
    return bits


@triton.jit(do_not_specialize=["first_row", "blocks"])
def cast_kernel(
    table: tl.tensor,
    first_row: tl.tensor,
    blocks: tl.tensor,
    flags: tl.tensor,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    # The table's addresses are 64-bit, and offsets from them stay within a row.
    row = table + (first_row + tl.program_id(0) // blocks).to(tl.int64) * 4
    address = tl.load(row)
    source = pointer_to(address, SOURCE)
    target = pointer_to(tl.load(row + 1), TARGET)
    count = tl.load(row + 2).to(tl.int32)
    index = tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    if ALIGNED:
        # On the blocks of pointers: Triton 3.6 loses a hint that is put on the scalars.
        targets = tl.multiple_of(target + index, 16)
        mask = index < count // 16 * 16
        stored = tl.load(tl.multiple_of(source + index, 16), mask=mask, other=0)
    else:
        targets = target + index
        mask = index < count
        stored = load_bytewise(address, index, mask, source)

    if SOURCE == TARGET:
        tl.store(targets, stored, mask=mask)
    else:
        result = encode(decode(stored, SOURCE), TARGET)
        tl.store(targets, result, mask=mask)
        overflowed = is_finite(stored, SOURCE) & ~is_finite(result, TARGET)
        flag_overflow(flags + tl.load(row + 3), overflowed)
