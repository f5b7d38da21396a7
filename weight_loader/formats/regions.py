"""From an array somewhere inside a file to a TensorInfo that the pipeline can trust."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

from ..bits import row_major_strides
from ..box import Box, Shape
from ..catalog import Chunk, Decoder, File, Memory, TensorInfo, Unloadable
from ..errors import quote
from ..sources import read_bytes
from .checks import check_inflation, check_shape, corrupt

SKIPPED = "skipped:"  # in the metadata, before the name of what is no tensor

_PIECE_BYTES = 8 << 20


@dataclass(frozen=True)
class Region:
    """A run of bytes that is known to lie within `source`."""

    file: File  # the one that the user knows
    source: File  # the same, or a compressed member of it
    offset: int
    size: int
    position: int  # in `file`, exact unless compressed: it settles the read order
    ratio: float = 1  # bytes of `file` for each byte of `source`

    @classmethod
    def whole(cls, file: File) -> "Region":
        return cls(file, file, 0, file.size, 0)

    def part(self, offset: int, size: int, what: str) -> "Region":
        if not 0 <= offset <= offset + size <= self.size:
            raise corrupt(self.file, f"the data of {quote(what)} is out of range, or cut short")
        position = self.position + int(offset * self.ratio)
        return Region(self.file, self.source, self.offset + offset, size, position, self.ratio)

    @property
    def stored_bytes(self) -> int:
        return round(self.size * self.ratio)

    def read(self) -> bytes:
        return bytes(read_bytes(self.source, self.offset, self.size))

    def pieces(self) -> Iterator[bytes]:
        for start in range(0, self.size, _PIECE_BYTES):
            yield self.part(start, min(_PIECE_BYTES, self.size - start), "").read()


@dataclass(frozen=True)
class View:
    """How a region's bytes make a tensor."""

    dtype: torch.dtype
    shape: Shape
    strides: tuple[int, ...] | None = None  # elements; None for row-major
    start: int = 0  # elements
    big_endian: bool = False
    conjugate: bool = False
    negative: bool = False


def locate(name: str, region: Region, view: View) -> TensorInfo:
    """Checks that the view lies within its region, and picks the fastest way to read it."""
    file, dtype, shape, itemsize = region.file, view.dtype, view.shape, view.dtype.itemsize
    check_shape(file, name, shape)
    nbytes = math.prod(shape) * itemsize
    if not nbytes:
        return TensorInfo(name, dtype, shape, 0, file, region.position)

    data, strides = covered_by(name, region, view)
    if needs_decoding(data, view):
        decoder = Decoder(partial(decode, data, view, strides), data.stored_bytes)
        return TensorInfo(name, dtype, shape, nbytes, file, data.position, decoder)
    if strides == row_major_strides(shape):
        return TensorInfo(name, dtype, shape, nbytes, file, data.offset)
    chunk = Chunk(file, data.offset, strides, Box.whole(shape))
    return TensorInfo(name, dtype, shape, nbytes, file, data.offset, (chunk,))


def covered_by(name: str, region: Region, view: View) -> tuple[Region, tuple[int, ...]]:
    """The bytes from the first element of a view, which is not empty, to its last; its strides."""
    file, shape, itemsize = region.file, view.shape, view.dtype.itemsize
    strides = dense = row_major_strides(shape)
    if view.strides is not None and view.strides != dense:
        # A dimension of one may have any stride at all.
        axes = zip(shape, view.strides, dense, strict=True)
        strides = tuple(given if length > 1 else usual for length, given, usual in axes)
    covered = nbytes = math.prod(shape) * itemsize
    if strides != dense:
        covered = (1 + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))) * itemsize
        check_inflation(file, nbytes - covered, f"the repeated elements of {quote(name)}")
    return region.part(view.start * itemsize, covered, name), strides


def needs_decoding(region: Region, view: View) -> bool:
    swapped = view.big_endian and view.dtype.itemsize > 1
    return region.source is not region.file or swapped or view.conjugate or view.negative


def join(
    index: File, name: str, dtype: torch.dtype, shape: Shape, chunks: Iterable[Chunk]
) -> TensorInfo:
    """A tensor of chunks that lie within their files and were checked by `tiles`. None is empty."""
    layout, nbytes = tuple(chunks), math.prod(shape) * dtype.itemsize
    if not nbytes:
        return TensorInfo(name, dtype, shape, 0, index, 0)
    first = layout[0]
    is_plain = len(layout) == 1 and first.strides == row_major_strides(shape)
    return TensorInfo(
        name, dtype, shape, nbytes, first.file, first.offset, None if is_plain else layout
    )


def unloadable(file: File | Memory, name: str, cause: str) -> TensorInfo:
    reason = f"{quote(name)} in {file.name} {cause}. Leave it out with names= or prefix=."
    return TensorInfo(name, None, (), 0, file, 0, Unloadable(reason))


def not_numbers(name: str, kind: str, shape: Shape) -> dict[str, str]:
    """Strings and the like are no weights, so they only leave a note in the metadata."""
    return {SKIPPED + name: f"{kind} {list(shape)}"}


def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype | None:
    found = vars(torch).get(dtype.name) if dtype.kind in "biufc" else None
    return found if isinstance(found, torch.dtype) else None


def _from_bytes(data: torch.Tensor, dtype: torch.dtype, big_endian: bool) -> torch.Tensor:
    if big_endian:
        width = dtype.itemsize // 2 if dtype.is_complex else dtype.itemsize
        data = data.view(-1, width).flip(1).reshape(-1)
    return data.view(dtype)


def decode(region: Region, view: View, strides: tuple[int, ...]) -> torch.Tensor:
    return as_view(read_data(region), view, strides)


def read_data(region: Region) -> torch.Tensor:
    data = torch.empty(region.size, dtype=torch.uint8, device="cpu")
    region.source.read_into(region.offset, data.numpy().data)
    return data


def as_view(data: torch.Tensor, view: View, strides: tuple[int, ...]) -> torch.Tensor:
    """`data` holds the bytes that the view covers."""
    tensor = _from_bytes(data, view.dtype, view.big_endian).as_strided(view.shape, strides)
    if view.conjugate:
        tensor = tensor.conj_physical()
    return tensor.neg() if view.negative else tensor
