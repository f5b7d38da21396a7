"""Which box of a stored tensor lies where in a model's memory."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ..box import Box, Shape
from .strided import Strided

Home = TypeVar("Home", bound=Hashable)


@dataclass(frozen=True)
class CopiedBox(Generic[Home]):
    home: Home  # the memory that `span` is a view of
    corner: Shape  # of the box, in the stored tensor
    steps: Shape
    span: Strided  # with its axes in the stored order

    @property
    def part(self) -> Box:
        axes = zip(self.corner, self.span.shape, self.steps, strict=True)
        return Box(slice(at, at + (size - 1) * step + 1, step) for at, size, step in axes)


def merged(pieces: Iterable[CopiedBox[Home]]) -> list[CopiedBox[Home]]:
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


def _join(first: CopiedBox[Home], second: CopiedBox[Home], axis: int) -> CopiedBox[Home] | None:
    def put(values: Shape, value: int) -> Shape:
        return (*values[:axis], value, *values[axis + 1 :])

    one, two = first.span, second.span
    size, gap = one.shape[axis], two.offset - one.offset
    stride = gap // size
    fits = (
        (first.home, first.steps) == (second.home, second.steps)
        and second.corner == put(first.corner, first.corner[axis] + size * first.steps[axis])
        and (put(one.shape, 0), put(one.strides, 0)) == (put(two.shape, 0), put(two.strides, 0))
        and gap == stride * size > 0
        and all(span.shape[axis] == 1 or span.strides[axis] == stride for span in (one, two))
    )
    span = Strided(one.offset, put(one.shape, size + two.shape[axis]), put(one.strides, stride))
    return CopiedBox(first.home, first.corner, first.steps, span) if fits else None
