"""Reads a File as parsers like to: as a stream, or at many scattered places."""

import io
import os
from collections.abc import Sequence
from typing import Any

from ..catalog import File
from ..errors import format_bytes
from ..sources import LocalFile, read_bytes
from ..waiting import concurrently
from .checks import MOST_HEADER_BYTES, cut_short, over_limit

_BLOCK_BYTES = 64 << 10
_KEPT_BLOCKS = 64


class RangeStream(io.RawIOBase):
    """`size` bytes of a file from `start` on, for zipfile and h5py. Small reads share a request."""

    def __init__(self, file: File, start: int, size: int) -> None:
        self._file, self._start, self._size = file, start, size
        self._position = 0
        self._blocks: dict[int, bytearray] = {}

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._position

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError("it refers to a place before its start")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        left = max(0, self._size - self._position)
        size = left if size is None or size < 0 else min(size, left)
        if size > MOST_HEADER_BYTES:
            raise over_limit(self._file, f"its directory, at {format_bytes(size)},", "100 MB")
        data = bytearray(size)
        self.readinto(data)
        return bytes(data)

    def readinto(self, buffer: Any) -> int:
        rest = memoryview(buffer).cast("B")[: max(0, self._size - self._position)]
        count, position = len(rest), self._position
        if count >= _BLOCK_BYTES:
            self._file.read_into(self._start + position, rest)
        else:
            while rest:
                number, skip = divmod(position, _BLOCK_BYTES)
                piece = self._block(number)[skip : skip + len(rest)]
                rest[: len(piece)] = piece
                rest, position = rest[len(piece) :], position + len(piece)
        self._position += count
        return count

    def _block(self, number: int) -> bytearray:
        block = self._blocks.pop(number, None)
        if block is None:
            offset = number * _BLOCK_BYTES
            size = min(_BLOCK_BYTES, self._size - offset)
            block = read_bytes(self._file, self._start + offset, size)
        self._blocks[number] = block
        if len(self._blocks) > _KEPT_BLOCKS:
            del self._blocks[next(iter(self._blocks))]
        return block


def read_scattered(file: File, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
    """The bytes at each (offset, size). From a remote file, neighbours share a request."""
    if (end := max(map(sum, ranges), default=0)) > file.size:
        raise cut_short(file, end)
    if isinstance(file, LocalFile):
        with file.descriptor() as descriptor:
            return [os.pread(descriptor, size, offset) for offset, size in ranges]

    runs: list[list[tuple[int, int]]] = []
    for wanted in sorted(ranges):
        if runs and wanted[0] - runs[-1][0][0] < _BLOCK_BYTES:
            runs[-1].append(wanted)
        else:
            runs.append([wanted])

    def read_run(run: list[tuple[int, int]]) -> dict[tuple[int, int], bytes]:
        start = run[0][0]
        data = read_bytes(file, start, max(map(sum, run)) - start)
        return {(at, size): bytes(data[at - start : at - start + size]) for at, size in run}

    found = {key: data for part in concurrently(read_run, runs) for key, data in part.items()}
    return [found[wanted] for wanted in ranges]
