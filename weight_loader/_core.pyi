"""The C++ core in csrc/. It sees addresses and sizes, never torch."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_Record = TypeVar("_Record")

DIRECT_ALIGNMENT: int
CHANGED: int

def make_records(kind: type[_Record], columns: dict[str, list[Any]], /) -> list[_Record]: ...
def simd_levels() -> list[str]: ...
def use_simd_level(name: str, /) -> None: ...
def is_cached(path: bytes, stamp: tuple[int, int, int, int], /) -> bool:
    """Whether the page cache holds most of every part of a file."""

def parse_safetensors_header(
    header: memoryview, most_dimensions: int, /
) -> tuple[list[str], NDArray[np.int64], list[tuple[bytes, tuple[int, ...]]], dict[str, str]]:
    """Names, a row of (kind, begin, end) for each, each kind's dtype and shape, and metadata."""

class WeightMap:
    """Raises ValueError or OverflowError for all but a valid index in UTF-8, with no escapes."""

    def __init__(self, text: bytes, /) -> None: ...
    def shards(self) -> list[str]: ...
    def lists(self, held: list[list[str]], /) -> bool: ...

class NativeBatch:
    def __init__(
        self,
        files: Sequence[tuple[bytes, tuple[int, int, int, int], int]],
        reads: NDArray[np.void],
        segments: NDArray[np.void],
        fusions: NDArray[np.void],
        /,
    ) -> None: ...
    @property
    def bytes_done(self) -> int: ...
    @property
    def error(self) -> int:
        """0, an errno, or CHANGED."""
    @property
    def failed_read(self) -> int: ...
    def overflowed(self) -> list[int]: ...

def scatter(batch: NativeBatch, read: int, address: int, /) -> None:
    """Delivers one read of a batch, whose bytes the caller has put at an address."""

class NativeReader:
    def __init__(
        self,
        io: str,
        threads: int,
        cached_threads: int,
        read_bytes: int,
        caller_reads: bool,
        cpus: list[int],
        /,
    ) -> None: ...
    def submit(self, batch: NativeBatch, /) -> None: ...
    def wait(self, batch: NativeBatch, seconds: float, /) -> bool: ...
    def close(self) -> None: ...
    @property
    def is_cold(self) -> bool: ...
    @property
    def bytes_read(self) -> tuple[int, int]:
        """Direct, and buffered."""

class Buffer:
    """Page-aligned memory, which a forked child does not inherit."""

    def __init__(self, size: int, /) -> None: ...

class NativeAllocator:
    def __init__(self, size: int, tensors: int, /) -> None: ...
    def allocate(
        self, shapes: list[tuple[int, ...]], dlpack_types: list[int], /
    ) -> tuple[list[object], NDArray[np.int64]]:
        """A DLPack capsule and an address for each tensor."""

def map_capsules(
    descriptor: int,
    size: int,
    offsets: list[int],
    shapes: list[tuple[int, ...]],
    dlpack_types: list[int],
    /,
) -> list[object]: ...
def decode_fp8(
    codes: int, scales: int, values: int, type: int, shape: Sequence[int], block: Sequence[int], /
) -> bool:
    """Takes addresses. Returns whether a value was too large for f16."""

def encode_fp8(
    codes: int,
    scales: int,
    values: int,
    type: int,
    shape: Sequence[int],
    block: Sequence[int],
    scale_type: int,
    empty_scale: float,
    /,
) -> None: ...
def fuse(
    source: int,
    source_type: int,
    target: int,
    target_type: int,
    count: int,
    fusion: tuple[int, ...],
    /,
) -> bool:
    """Returns whether a finite value became infinite."""
