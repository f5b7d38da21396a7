"""The bare hardware: rates that a loader can approach and should not pass."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from queue import SimpleQueue

import torch

from benchmarks import host
from benchmarks.trials import Conditions, Contender, Timed

_READ_BYTES = 8 << 20
_READS_IN_FLIGHT = 8
_COPY_BYTES = 64 << 20


def on_path(conditions: Conditions) -> list[Contender]:
    """The disk if the data is cold, the link if it goes to a GPU, and otherwise the kernel."""
    limits = []
    if conditions.cold:
        limits.append(Contender("bare disk", "limit", partial(disk, conditions.files)))
    if torch.device(conditions.device).type == "cuda":
        copy = partial(pinned_copy, conditions.nbytes, conditions.device)
        limits.append(Contender("pinned copy", "limit", copy))
    return limits or [Contender("bare read", "limit", partial(cached_read, conditions.files))]


def disk(files: tuple[Path, ...]) -> Timed:
    return _read_and_drop(files, os.O_DIRECT, _READS_IN_FLIGHT)


def page_cache(files: tuple[Path, ...]) -> Timed:
    return _read_and_drop(files, 0, host.cores())


def _read_and_drop(files: tuple[Path, ...], flags: int, threads: int) -> Timed:
    """Reads into reused huge-page buffers; the data is thrown away."""
    buffers: SimpleQueue[memoryview] = SimpleQueue()
    for _ in range(threads):
        buffers.put(host.huge_buffer(_READ_BYTES))

    def read(descriptor: int, offset: int, size: int) -> None:
        buffer = buffers.get()
        try:
            if os.preadv(descriptor, [buffer], offset) < min(_READ_BYTES, size - offset):
                raise OSError(f"a short read at offset {offset}")
        finally:
            buffers.put(buffer)

    # The descriptors close with the trial's process.
    opened = [(os.open(path, os.O_RDONLY | flags), path.stat().st_size) for path in files]
    reads = [(fd, at, size) for fd, size in opened for at in range(0, size, _READ_BYTES)]

    def read_all() -> None:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(lambda arguments: read(*arguments), reads))

    return read_all


def cached_read(files: tuple[Path, ...]) -> Timed:
    """Whole files into new huge pages, on a thread for each core."""

    def read(descriptor: int, offset: int, buffer: memoryview) -> None:
        if os.preadv(descriptor, [buffer], offset) < len(buffer):
            raise OSError(f"a short read at offset {offset}")

    opened = [(os.open(path, os.O_RDONLY), path.stat().st_size) for path in files]

    def read_all() -> object:
        reads = []
        for descriptor, size in opened:
            memory = host.new_huge_pages(size)
            reads += [
                (descriptor, at, memory[at:][:_READ_BYTES]) for at in range(0, size, _READ_BYTES)
            ]
        with ThreadPoolExecutor(host.cores()) as pool:
            list(pool.map(lambda arguments: read(*arguments), reads))
        return reads  # so that the memory is freed after the clock

    return read_all


def pinned_copy(nbytes: int, device: str) -> Timed:
    source = torch.zeros(min(nbytes, _COPY_BYTES), dtype=torch.uint8, pin_memory=True)
    target = source.to(device)

    def copy_all() -> None:
        for done in range(0, nbytes, _COPY_BYTES):
            target[: nbytes - done].copy_(source[: nbytes - done], non_blocking=True)

    return copy_all
