"""Floats as the kernels load and store them: as integer bits, converted the way torch converts.

bf16 is done by hand, because Triton's interpreter neither rounds it nor keeps its subnormals, and
the kernels must give the same bits there as on a GPU. Types go by their numbers in dtypes.py.
"""

import triton
import triton.language as tl

RAW = tl.constexpr(0)
F64 = tl.constexpr(1)
F32 = tl.constexpr(2)
F16 = tl.constexpr(3)
BF16 = tl.constexpr(4)


@triton.jit
def pointer_to(address: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == RAW:
        pointer = address.to(tl.pointer_type(tl.int8))
    elif TYPE == F64:
        pointer = address.to(tl.pointer_type(tl.int64))
    elif TYPE == F32:
        pointer = address.to(tl.pointer_type(tl.int32))
    else:
        pointer = address.to(tl.pointer_type(tl.int16))
    return pointer


@triton.jit
def decode(bits: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """To f32. torch takes f64 through f32 too, even though f16 and bf16 are then rounded twice."""
    if TYPE == F64:
        value = bits.to(tl.float64, bitcast=True).to(tl.float32)
    elif TYPE == F32:
        value = bits.to(tl.float32, bitcast=True)
    elif TYPE == F16:
        value = bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        value = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    return value


@triton.jit
def encode(value: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == F64:
        bits = value.to(tl.float64).to(tl.int64, bitcast=True)
    elif TYPE == F32:
        bits = value.to(tl.int32, bitcast=True)
    elif TYPE == F16:
        bits = value.to(tl.float16).to(tl.int16, bitcast=True)
    else:
        wide = value.to(tl.int32, bitcast=True)
        ties_to_even = (wide + 0x7FFF + ((wide >> 16) & 1)) >> 16
        bits = tl.where((wide & 0x7FFFFFFF) > 0x7F800000, 0x7FC0, ties_to_even).to(tl.int16)
    return bits


@triton.jit
def is_finite(bits: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    if TYPE == F64:
        finite = ((bits >> 52) & 0x7FF) != 0x7FF
    elif TYPE == F32:
        finite = (bits & 0x7F800000) != 0x7F800000
    elif TYPE == F16:
        finite = (bits & 0x7C00) != 0x7C00
    else:
        finite = (bits & 0x7F80) != 0x7F80
    return finite


@triton.jit
def flag_overflow(flag: tl.tensor, overflowed: tl.tensor) -> None:
    # Every writer writes the same value, so no atomic is needed.
    tl.store(flag, 1, mask=tl.max(overflowed.to(tl.int32)) > 0)
