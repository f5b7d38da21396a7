"""What every kind of source offers to the formats."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from ..catalog import File
from .local import LocalFile


class Folder(Protocol):
    @property
    def name(self) -> str:
        """Its path, hub id or URL, fit for a message."""

    @property
    def remote(self) -> bool:
        """Whether opening a file waits for a network, so that it pays to open many at once."""

    def names(self) -> list[str]:
        """The files directly inside it, sorted."""

    def file(self, name: str) -> File:
        """One of its files, by a relative path. A CheckpointError if there is none."""


@dataclass(frozen=True)
class Location:
    """A resolved source: a folder, and the file in it that the user named, if they named one."""

    folder: Folder
    entry: str | None = None

    @property
    def name(self) -> str:
        return self.folder.name if self.entry is None else f"{self.folder.name}/{self.entry}"


def read_bytes(file: File, offset: int, size: int) -> bytearray:
    data = bytearray(size)
    if size:
        file.read_into(offset, memoryview(data))
    return data


@contextmanager
def viewed(file: File, offset: int, size: int) -> Iterator[memoryview]:
    """A range of a file while it is parsed: mapped if the file is local, and read otherwise."""
    if isinstance(file, LocalFile) and size:
        with file.mapped(offset, size) as view:
            yield view
    else:
        yield memoryview(read_bytes(file, offset, size))
