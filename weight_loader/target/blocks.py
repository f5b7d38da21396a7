"""Follows stored tensors through cat, stack, split and transpose, with no values."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, TypeVar

import torch

from ..box import Box, Shape

T = TypeVar("T")


@dataclass(frozen=True)
class Block:
    """A box of a stored tensor, and where it lies in one of the model's."""

    key: str  # the stored name
    source: Box
    box: Box
    axes: tuple[int | None, ...]  # for each of the model's axes, the stored one, if there is one


@dataclass(frozen=True)
class Traced:
    """Stands for a tensor that is made of blocks. Any other operation on it raises."""

    shape: Shape
    blocks: tuple[Block, ...]

    @classmethod
    def stored(cls, key: str, shape: Shape) -> Traced:
        whole = Box.whole(shape)
        return cls(shape, (Block(key, whole, whole, tuple(range(len(shape)))),))

    @classmethod
    def __torch_function__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        known: dict[Any, Any] = {torch.cat: _cat, torch.stack: _stack, torch.split: _split}
        known |= {torch.chunk: cls.chunk, torch.transpose: cls.transpose}
        return known[func](*args, **(kwargs or {})) if func in known else NotImplemented

    def contiguous(self) -> Traced:
        return self

    def chunk(self, chunks: int, dim: int = 0) -> list[Traced]:
        sizes = torch.empty(self.shape[dim], device="meta").chunk(chunks)
        return _split(self, list(map(len, sizes)), dim)

    def transpose(self, dim0: int, dim1: int) -> Traced:
        def swapped(values: Sequence[T]) -> tuple[T, ...]:
            return _put(_put(values, dim0, values[dim1]), dim1, values[dim0])

        blocks = (replace(b, box=Box(swapped(b.box)), axes=swapped(b.axes)) for b in self.blocks)
        return Traced(swapped(self.shape), tuple(blocks))


def _put(values: Sequence[T], at: int, value: T) -> tuple[T, ...]:
    changed = list(values)
    changed[at] = value
    return tuple(changed)


def _moved(box: Box, dim: int, by: int) -> Box:
    return Box(_put(box, dim, slice(box[dim].start + by, box[dim].stop + by, 1)))


def _cat(tensors: Sequence[Traced], dim: int = 0) -> Traced:
    if len({_put(tensor.shape, dim, 0) for tensor in tensors}) != 1:
        raise ValueError("the shapes differ")
    *starts, size = accumulate((tensor.shape[dim] for tensor in tensors), initial=0)
    blocks = (
        replace(block, box=_moved(block.box, dim, start))
        for tensor, start in zip(tensors, starts, strict=True)
        for block in tensor.blocks
    )
    return Traced(_put(tensors[0].shape, dim, size), tuple(blocks))


def _stack(tensors: Sequence[Traced], dim: int = 0) -> Traced:
    dim %= len(tensors[0].shape) + 1

    def widened(values: Sequence[T], value: T) -> tuple[T, ...]:
        return (*values[:dim], value, *values[dim:])

    def unsqueezed(block: Block) -> Block:
        box = Box(widened(block.box, slice(0, 1, 1)))
        return Block(block.key, block.source, box, widened(block.axes, None))

    return _cat(
        [Traced(widened(t.shape, 1), tuple(map(unsqueezed, t.blocks))) for t in tensors], dim
    )


def _split(tensor: Traced, split_size_or_sections: Sequence[int], dim: int = 0) -> list[Traced]:
    *starts, end = accumulate(sizes := split_size_or_sections, initial=0)
    if end != tensor.shape[dim]:
        raise ValueError("the sizes do not add up")
    return [
        Traced(_put(tensor.shape, dim, size), tuple(_within(tensor, dim, start, start + size)))
        for start, size in zip(starts, sizes, strict=True)
    ]


def _within(tensor: Traced, dim: int, start: int, stop: int) -> Iterator[Block]:
    for block in tensor.blocks:
        own, axis, source = block.box[dim], block.axes[dim], block.source
        if (first := max(start, own.start)) < (end := min(stop, own.stop)):
            if axis is not None:
                shift = source[axis].start - own.start
                source = Box(_put(source, axis, slice(first + shift, end + shift, 1)))
            box = Box(_put(block.box, dim, slice(first - start, end - start, 1)))
            yield Block(block.key, source, box, block.axes)
