"""The fuse kernel. fuse.py builds its table, describes that table's rows, and launches it."""

import triton
import triton.language as tl

from .triton_floats import BF16, F16, F32, F64, decode, encode, flag_overflow, is_finite, pointer_to

RANK_STEP = tl.constexpr(16)  # the least that tl.dot takes
ROW_WORDS = tl.constexpr(16)
# The interpreter has no bf16 arithmetic, so there bf16 values travel as the f32 that equals them.
INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def addresses(
    first: tl.tensor, offsets: tl.tensor, TYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    pointers = pointer_to(first, TYPE) + offsets
    if ALIGNED:
        pointers = tl.multiple_of(pointers, (1, 16))
    return pointers


@triton.jit
def to_bf16(value: tl.tensor) -> tl.tensor:
    return decode(encode(value, BF16), BF16) if INTERPRETED else value.to(tl.bfloat16)


@triton.jit
def split(value: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """An f32 as the sum of three bf16, whose products are exact in f32."""
    high = to_bf16(value)
    rest = value - high.to(tl.float32)
    middle = to_bf16(rest)
    return high, middle, to_bf16(rest - middle.to(tl.float32))


@triton.jit
def add_product(total: tl.tensor, up: tl.tensor, down: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == F32:
        up_1, up_2, up_3 = split(decode(up, F32))
        down_1, down_2, down_3 = split(decode(down, F32))
        # The three products that are left out are below 2^-24 of the first.
        step = tl.dot(up_3, down_1)
        step = tl.dot(up_1, down_3, step)
        step = tl.dot(up_2, down_2, step)
        step = tl.dot(up_2, down_1, step)
        step = tl.dot(up_1, down_2, step)
        # Tensor cores truncate, so the small products must not meet the running sum in one.
        total += tl.dot(up_1, down_1, step)
    elif INTERPRETED:
        total = tl.dot(decode(up, TYPE), decode(down, TYPE), total)
    elif TYPE == F16:
        total = tl.dot(up.to(tl.float16, bitcast=True), down.to(tl.float16, bitcast=True), total)
    else:
        total = tl.dot(up.to(tl.bfloat16, bitcast=True), down.to(tl.bfloat16, bitcast=True), total)
    return total


@triton.jit
def count(word: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """Spelled so that Triton knows it for a multiple of UNIT, and loads that many at once."""
    return tl.load(word).to(tl.int32) // UNIT * UNIT


@triton.jit
def loop_end(value: tl.tensor) -> tl.tensor:
    return value.handle.data.item() if INTERPRETED else value  # range() takes no array


@triton.jit(do_not_specialize=["first_tile"], do_not_specialize_on_alignment=["table", "flags"])
def fuse_kernel(
    table: tl.tensor,
    first_tile: tl.tensor,
    strength: tl.tensor,
    flags: tl.tensor,
    SOURCE: tl.constexpr,
    TARGET: tl.constexpr,
    FACTORS: tl.constexpr,
    UNIT: tl.constexpr,
    ROW_SCALE: tl.constexpr,
    COLUMN_SCALE: tl.constexpr,
    MIXED: tl.constexpr,
    TOO_LARGE: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    TILE_COLUMNS: tl.constexpr,
) -> None:
    tile = first_tile + tl.program_id(0)
    entry = table + tl.load(table.to(tl.pointer_type(tl.int32)) + tile)
    tile -= tl.load(entry).to(tl.int32)
    rows, columns = count(entry + 1, 1), count(entry + 2, UNIT)
    across = tl.cdiv(columns, TILE_COLUMNS)
    top = tile // across * TILE_ROWS
    row = tl.arange(0, TILE_ROWS)[:, None]
    column = tile % across * TILE_COLUMNS + tl.arange(0, TILE_COLUMNS)[None, :]
    in_rows, in_columns = top + row < rows, column < columns

    # A run may start and end in mid-row.
    begin = tl.where(top + row == 0, count(entry + 3, UNIT), 0)
    end = tl.where(top + row == rows - 1, count(entry + 4, UNIT), tl.where(in_rows, columns, 0))
    vector = column // UNIT * UNIT  # so that Triton sees one mask for each whole vector
    mask = (vector >= begin) & (vector < end)
    index = (top + row).to(tl.int64) * columns + column
    # What is outside the run reads as NaN, which cannot overflow.
    stored = tl.load(addresses(tl.load(entry + 5), index, SOURCE, UNIT > 1), mask=mask, other=-1)

    delta = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
    k = tl.arange(0, RANK_STEP)
    for number in range(loop_end(count(entry + 10, 1)) if MIXED else 1):
        term = entry + number * ROW_WORDS
        rank = count(term + 13, RANK_STEP)
        up, down = tl.load(term + 11), tl.load(term + 12)
        product = tl.zeros((TILE_ROWS, TILE_COLUMNS), tl.float32)
        for step in range(loop_end(rank // RANK_STEP)):
            ranks = step * RANK_STEP + k
            ups = addresses(up, (top + row).to(tl.int64) * rank + ranks[None, :], FACTORS, True)
            offsets = ranks[:, None].to(tl.int64) * columns + column
            downs = addresses(down, offsets, FACTORS, UNIT > 1)
            product = add_product(
                product,
                tl.load(ups, mask=in_rows, other=0),
                tl.load(downs, mask=in_columns, other=0),
                FACTORS,
            )
        delta += product * (decode(tl.load(term + 14).to(tl.int32), F32) * strength)

    weight = decode(stored, SOURCE)
    total = weight + delta
    if ROW_SCALE:
        total *= decode(tl.load(pointer_to(tl.load(entry + 7), F32) + top + row, in_rows, 0), F32)
    if COLUMN_SCALE:
        total *= decode(tl.load(pointer_to(tl.load(entry + 8), F32) + column, in_columns, 0), F32)
    if TARGET == BF16 and not INTERPRETED:
        result = total.to(tl.bfloat16).to(tl.int16, bitcast=True)
    else:
        result = encode(total, TARGET)
    tl.store(addresses(tl.load(entry + 6), index, TARGET, UNIT > 1), result, mask=mask)
    was_finite = is_finite(stored, SOURCE) if SOURCE == F64 else tl.abs(weight) < float("inf")
    flag_overflow(flags + tl.load(entry + 9), was_finite & ~(tl.abs(total) < TOO_LARGE))
