"""A part of a tensor: a slice, a stored chunk, a rank's shard, or q within qkv."""

from __future__ import annotations

from collections.abc import Iterable

Shape = tuple[int, ...]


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
