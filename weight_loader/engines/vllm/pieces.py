"""Which block of a checkpoint tensor lies where in a parameter. Only arithmetic on strides."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

import torch

from ...bits import row_major_strides
from ...box import Box, Shape


@dataclass(frozen=True)
class Strided:
    """A view, in elements from the start of the tensor that it is a view of."""

    offset: int
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, view: torch.Tensor, origin: int) -> "Strided":
        return cls(int(view.storage_offset()) - origin, tuple(view.shape), view.stride())

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + 1 + sum((size - 1) * stride for size, stride in steps)

    def may_overlap(self, other: "Strided") -> bool:
        return self.offset < other.end and other.offset < self.end

    def view(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.as_strided(self.shape, self.strides, tensor.storage_offset() + self.offset)


@dataclass(frozen=True)
class CopiedBox:
    parameter: str
    corner: Shape  # of the block, in the checkpoint's tensor
    span: Strided  # in the parameter, with its axes in the checkpoint's order

    @property
    def part(self) -> Box:
        return Box.at(self.corner, self.span.shape)


def piece_of(whole: Shape, source: Strided, parameter: str, target: Strided) -> CopiedBox | None:
    """For a copy from a row-major tensor. None unless the source is a block, in any axis order."""
    steps = row_major_strides(whole)
    corner = tuple(source.offset // step % size for step, size in zip(steps, whole, strict=True))
    axes = {step: axis for axis, step in enumerate(steps) if whole[axis] > 1}
    read, written = _long_axes(source), _long_axes(target)
    if [size for size, _ in read] != [size for size, _ in written]:
        return None
    shape, strides = [1] * len(whole), [1] * len(whole)
    for (size, step), (_, stride) in zip(read, written, strict=True):
        axis = axes.pop(step, None)
        if axis is None or corner[axis] + size > whole[axis]:
            return None
        shape[axis], strides[axis] = size, stride
    return CopiedBox(parameter, corner, Strided(target.offset, tuple(shape), tuple(strides)))


def _long_axes(span: Strided) -> list[tuple[int, int]]:
    return [axis for axis in zip(span.shape, span.strides, strict=True) if axis[0] > 1]


def merged(pieces: Iterable[CopiedBox]) -> list[CopiedBox]:
    """Joins the pieces of one tensor that are neighbours on both sides, as experts are."""
    result = list(dict.fromkeys(pieces))
    for axis in reversed(range(len(result[0].corner) if len(result) > 1 else 0)):
        result.sort(key=lambda p: (p.corner[:axis], p.corner[axis + 1 :], p.corner[axis]))
        joined = result[:1]
        for piece in result[1:]:
            both = _join(joined[-1], piece, axis)
            joined[-1:] = [both] if both else [joined[-1], piece]
        result = joined
    return result


def _join(first: CopiedBox, second: CopiedBox, axis: int) -> CopiedBox | None:
    def put(values: Shape, value: int) -> Shape:
        return (*values[:axis], value, *values[axis + 1 :])

    one, two = first.span, second.span
    size, gap = one.shape[axis], two.offset - one.offset
    stride = gap // size
    fits = (
        first.parameter == second.parameter
        and second.corner == put(first.corner, first.corner[axis] + size)
        and (put(one.shape, 0), put(one.strides, 0)) == (put(two.shape, 0), put(two.strides, 0))
        and gap == stride * size > 0
        and all(span.shape[axis] == 1 or span.strides[axis] == stride for span in (one, two))
    )
    span = Strided(one.offset, put(one.shape, size + two.shape[axis]), put(one.strides, stride))
    return replace(first, span=span) if fits else None
