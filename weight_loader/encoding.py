"""How a weight's bytes stand for its values: as floats, or as codes with their scales.

Whatever its layout, a weight is a stack of matrices, [experts, rows, columns], and each value is
(code - zero) * scale. Boxes here are of that stack, and have no steps.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

import torch

from .box import Box, Shape
from .catalog import TensorInfo
from .delta import Delta

# "groups" gives each column's block, where blocks are not runs of columns. "global" scales the
# scales. "table" holds the values of the codes.
Role = Literal["codes", "scales", "zeros", "groups", "global", "table", "nested", "nested_table"]
Pair = tuple[int, int]

WHOLE = 0  # a block's extent, where it takes in all of an axis


@dataclass(frozen=True)
class Element:
    """What one code is."""

    kind: Literal["float", "signed", "unsigned", "table"]
    bits: int
    # Of a float:
    mantissa: int = 0
    least_exponent: int = 0
    largest: float = 0.0


E4M3 = Element("float", 8, 3, -6, 448.0)
E5M2 = Element("float", 8, 2, -14, 57344.0)
E2M1 = Element("float", 4, 1, 0, 6.0)
FP8: Mapping[torch.dtype | None, Element] = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2}


@dataclass(frozen=True)
class Encoding:
    name: str
    element: Element | None  # None for plain floats
    block: Pair = (WHOLE, WHOLE)  # the rows and columns that share a scale
    # Narrow codes are a stream of bits along this axis of the matrix, low bits first. Where their
    # order is another, `order` gives the place in the stream of each code of a word.
    packed_axis: int = 1
    order: tuple[int, ...] = ()
    zero: int = 0  # where none are stored
    zeros_lack_one: bool = False
    global_divides: bool = False
    powers_of_two: bool = False  # the scales must be, even where their dtype could hold others


FLOATS = Encoding("floats", None)
# What `quantize=` makes.
TARGETS = {
    "fp8": Encoding("compressed-tensors FP8 by channel", E4M3, (1, WHOLE)),
    "fp8-block": Encoding("FP8 in blocks of 128x128", E4M3, (128, 128)),
}


@dataclass(frozen=True)
class Component:
    """One of the tensors that a weight is stored in."""

    info: TensorInfo
    dtype: torch.dtype  # its bytes are seen in this dtype and shape, of three dimensions
    shape: Shape
    # Stored elements for each row and each column of the weight: 0 where one serves them all. None
    # where it does not lie along the weight at all, and is read whole.
    density: tuple[Fraction, Fraction] | None = None
    transposed: bool = False

    def box_for(self, box: Box) -> Box:
        """Its own box that serves a box of the weight."""
        if self.density is None:
            return Box.whole(self.shape)
        axes = [
            slice(
                axis.start * per.numerator // per.denominator,
                max(1, -(-axis.stop * per.numerator // per.denominator)),
                1,
            )
            for axis, per in zip(box[1:], self.density, strict=True)
        ]
        return Box((box[0], *(axes[::-1] if self.transposed else axes)))

    def served_by(self, part: Box, stack: Shape) -> Box:
        """The reverse, for a part that may have steps."""
        assert self.density is not None
        axes = [
            slice(axis.start // per, min(size, math.ceil(axis.stop / per)), 1)
            if per
            else slice(0, size, 1)
            for axis, per, size in zip(
                part[:0:-1] if self.transposed else part[1:], self.density, stack[1:], strict=True
            )
        ]
        return Box((part[0], *axes))


@dataclass(frozen=True, eq=False)
class Encoded:
    """A weight, and the tensors that it is stored in."""

    name: str  # as the unquantised model has it
    shape: Shape
    encoding: Encoding
    components: Mapping[Role, Component]
    spent: tuple[str, ...] = ()  # tensors that mean nothing once it is decoded
    turned: bool = False  # the unquantised model holds each matrix transposed
    # Gives the grid of scales from whole components, where they are not stored as one.
    arrange: Callable[[Mapping[Role, torch.Tensor]], torch.Tensor] | None = None
    # Of a rank's part: where it begins in the stack of the whole weight.
    offsets: tuple[int, ...] = (0, 0, 0)

    @classmethod
    def plain(cls, info: TensorInfo) -> "Encoded":
        assert info.dtype is not None
        values = Component(info, info.dtype, as_stack(info.shape), (Fraction(1), Fraction(1)))
        return cls(info.name, info.shape, FLOATS, {"codes": values})

    @property
    def stack(self) -> Shape:
        experts, rows, columns = as_stack(self.shape)
        return (experts, columns, rows) if self.turned else (experts, rows, columns)

    @property
    def names(self) -> list[str]:
        return [*(component.info.name for component in self.components.values()), *self.spent]

    @property
    def keeps_scales(self) -> bool:
        """Engines share a whole tensor's scale among q, k and v, so it must not change."""
        return self.arrange is not None or self.encoding.block == (WHOLE, WHOLE)

    @property
    def changing(self) -> tuple[Role, ...]:
        """The components that a delta may change."""
        return ("codes",) if self.keeps_scales else ("codes", "scales")

    @property
    def group_count(self) -> int:
        return grid_shape(self.stack, per_block(self.encoding.block))[2]

    def unit(self, encoding: bool) -> Pair:
        """The fewest rows and columns that can be decoded, or encoded, by themselves."""
        densities = [c.density for c in self.components.values() if c.density is not None]
        rows, columns = (
            size
            if block == WHOLE and encoding and not self.keeps_scales
            else math.lcm(block or 1, *(density[axis].denominator for density in densities))
            for axis, size, block in zip((0, 1), self.stack[1:], self.encoding.block, strict=True)
        )
        return rows, self.stack[2] if "groups" in self.components else columns


@dataclass(frozen=True)
class Recoded:
    """The layout of a tensor that is made as it is read: decoded, fused, and encoded.

    With no `result` it is the decoded weight, and its move brings any delta. Otherwise it is one
    component of `result`, which is `source` itself where a delta goes into the stored codes.
    """

    source: Encoded
    result: Encoded | None = None
    role: Role = "codes"
    delta: Delta | None = None


def as_stack(shape: Shape) -> Shape:
    return (1, *shape) if len(shape) == 2 else shape


def per_block(block: Pair) -> tuple[Fraction, Fraction]:
    rows, columns = (Fraction(1, size) if size else Fraction(0) for size in block)
    return rows, columns


def grid_shape(stack: Shape, density: tuple[Fraction, Fraction]) -> Shape:
    sizes = (max(1, math.ceil(size * per)) for size, per in zip(stack[1:], density, strict=True))
    return stack[0], *sizes
