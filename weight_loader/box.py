"""A part of a tensor: a slice, a stored chunk, a rank's shard, or q within qkv."""

from __future__ import annotations

import random
from collections import defaultdict
from collections.abc import Iterable
from functools import partial

Shape = tuple[int, ...]

_RANDOM = random.Random()  # our own, so that a seeded program draws the numbers that it would have


class Box(tuple[slice, ...]):
    """Offsets, sizes and steps within a whole tensor. `tensor[box]` is that part of it.

    There is one slice for each dimension, with its start, stop and step filled in.
    """

    __slots__ = ()

    @classmethod
    def at(cls, offsets: Iterable[int], sizes: Iterable[int]) -> Box:
        return cls(slice(at, at + size, 1) for at, size in zip(offsets, sizes, strict=True))

    @classmethod
    def whole(cls, shape: Shape) -> Box:
        return cls(slice(0, size, 1) for size in shape)

    @classmethod
    def _of(cls, axes: Iterable[range]) -> Box:
        return cls(slice(axis.start, axis.stop, axis.step) for axis in axes)

    @property
    def _ranges(self) -> list[range]:
        return [range(axis.start, axis.stop, axis.step) for axis in self]

    @property
    def offsets(self) -> tuple[int, ...]:
        return tuple(axis.start for axis in self)

    @property
    def shape(self) -> Shape:
        return tuple(map(len, self._ranges))

    def narrow(self, inner: Iterable[slice]) -> Box:
        """The box of the whole tensor that is `tensor[self][inner]`."""
        return self._of(axis[part] for axis, part in zip(self._ranges, inner, strict=True))

    def inside(self, chunk: Box) -> Box:
        """The box of `tensor[self]` whose elements lie in `chunk`, which has no steps."""

        def before(axis: range, index: int) -> int:
            return len(range(axis.start, min(axis.stop, index), axis.step))

        return Box(
            slice(before(axis, bounds.start), before(axis, bounds.stop), 1)
            for axis, bounds in zip(self._ranges, chunk, strict=True)
        )


def tiles(boxes: Iterable[Box], shape: Shape) -> bool:
    """Whether boxes with no steps cover each element of a tensor once, and nothing outside it.

    Their volumes are added up with each boundary moved to a random place. A tiling stays one
    wherever its boundaries lie, and anything else passes with a chance below 2**-58. Comparing the
    boxes in pairs would take quadratic time.
    """
    draw = partial(_RANDOM.getrandbits, 64)
    places = [defaultdict[int, int](draw) for _ in shape]

    def volume(box: Box) -> int:
        product = 1
        for place, axis in zip(places, box, strict=True):
            product *= place[axis.stop] - place[axis.start]
        return product

    return sum(map(volume, boxes)) == volume(Box.whole(shape))
