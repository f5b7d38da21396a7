"""Which box of a stored tensor a view is, and which views meet. Only arithmetic on strides."""

from __future__ import annotations

import math
from functools import lru_cache, partial
from typing import NamedTuple

import torch

from ..bits import row_major_strides
from ..box import Box, Shape


class Strided(NamedTuple):
    """A view of a storage, in elements."""

    offset: int
    shape: Shape
    strides: Shape

    @classmethod
    def of(cls, view: torch.Tensor) -> Strided:
        return cls(int(view.storage_offset()), tuple(view.shape), view.stride())

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def end(self) -> int:
        return self.offset + reach(self.shape, self.strides)

    @property
    def is_in_order(self) -> bool:
        """Whether no axis is transposed."""
        steps = [stride for _, stride in _long_axes(self.shape, self.strides)]
        return steps == sorted(steps, reverse=True)

    def in_bytes(self, itemsize: int) -> Strided:
        strides = (*(stride * itemsize for stride in self.strides), 1)
        return Strided(self.offset * itemsize, (*self.shape, itemsize), strides)

    def may_overlap(self, other: Strided) -> bool:
        """Never wrongly False. It knows that different columns of a matrix are apart."""
        if self.offset >= other.end or other.offset >= self.end:
            return False
        for period in {*self.strides, *other.strides} - {0}:
            (start, stop), (first, last) = self._within(period), other._within(period)
            if max(stop, last) <= period and (stop <= first or last <= start):
                return False
        return True

    def _within(self, period: int) -> tuple[int, int]:
        """The columns that it touches, if the storage is cut into rows of this length."""
        inner = tuple(stride % period for stride in self.strides)
        return self.offset % period, self.offset % period + reach(self.shape, inner)


# From a tuple of the three, at a third of the constructor's cost.
strided = partial(tuple.__new__, Strided)


@lru_cache(1024)
def reach(shape: Shape, strides: Shape) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


@lru_cache(4096)
def copied_box(
    whole: Shape, source: Strided, shape: Shape, strides: Shape
) -> tuple[Box, Shape, Shape] | None:
    """For a copy from a view of a row-major tensor, to a view with this shape and these strides.

    Gives the box that is read, and the shape and strides of its destination, with the axes in the
    stored order. None unless the source is a box, in any axis order.
    """
    if 0 in shape or shape[len(shape) - len(source.shape) :] != source.shape:
        return None
    read, written = _long_axes(source.shape, source.strides), _long_axes(shape, strides)
    if [size for size, _ in read] != [size for size, _ in written]:
        return None
    steps = row_major_strides(whole)
    corner = tuple(source.offset // step % size for step, size in zip(steps, whole, strict=True))
    # Axes that continue each other on both sides are one run, however either side has cut it.
    runs: list[tuple[int, int, int]] = []
    for step, size, stride in sorted((a[1], *b) for a, b in zip(read, written, strict=True)):
        if runs and (step, stride) == (runs[-1][0] * runs[-1][1], runs[-1][2] * runs[-1][1]):
            runs[-1] = runs[-1][0], runs[-1][1] * size, runs[-1][2]
        else:
            runs.append((step, size, stride))
    free = {step: axis for axis, step in enumerate(steps) if whole[axis] > 1}
    sizes, own = [1] * len(whole), [1] * len(whole)
    for step, size, stride in runs:
        while size > 1:
            if (axis := free.pop(step, None)) is None:
                return None
            length = min(size, whole[axis])
            if size % length or corner[axis] + length > whole[axis]:
                return None
            sizes[axis], own[axis] = length, stride
            step, size, stride = step * length, size // length, stride * length
    return Box.at(corner, sizes), tuple(sizes), tuple(own)


def _long_axes(shape: Shape, strides: Shape) -> list[tuple[int, int]]:
    return [axis for axis in zip(shape, strides, strict=True) if axis[0] > 1]
