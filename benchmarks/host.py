"""What Linux says about memory and the page cache, and how a trial puts both in a known state."""

import ctypes
import mmap
import os
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import numpy as np

HUGE_PAGE = 2 << 20
_MADV_POPULATE_WRITE = 23
_CGROUP_FILES = (
    ("memory.max", "memory.current"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes"),
)


def read_text(path: str) -> str:
    """A file of /proc or /sys, or nothing where this system lacks it."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def counter(path: str, field: str) -> int | None:
    """One `field: value` line of a /proc file, in bytes."""
    found = re.search(rf"^{field}:\s*(\d+)( kB)?", read_text(path), re.MULTILINE)
    return int(found[1]) * (1024 if found[2] else 1) if found else None


def cores() -> int:
    return len(os.sched_getaffinity(0))


def available_bytes() -> int:
    room = counter("/proc/meminfo", "MemAvailable") or 0
    for files in _CGROUP_FILES:
        limit, used = (read_text(f"/sys/fs/cgroup/{name}").strip() for name in files)
        if limit.isdigit() and used.isdigit():
            room = min(room, int(limit) - int(used))
    return room


def new_huge_pages(nbytes: int) -> memoryview:
    """Memory on huge pages, aligned for O_DIRECT. Dropping the view unmaps it."""
    block = mmap.mmap(-1, nbytes + HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):  # a kernel without huge pages is only slower
        block.madvise(mmap.MADV_HUGEPAGE)
    start = -np.frombuffer(block, np.uint8).ctypes.data % HUGE_PAGE
    return memoryview(block)[start : start + nbytes]


def huge_buffer(nbytes: int) -> memoryview:
    """The same, with every page touched."""
    memory = new_huge_pages(nbytes)
    np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE] = 1
    return memory


def touch_and_free(checkpoint_bytes: int) -> None:
    """Have the hypervisor back the memory that a trial is about to take.

    A virtual machine's first touch of a page is slow enough to swing a result threefold.
    The cap leaves room for the checkpoint to stay in the page cache.
    """
    nbytes = min(3 * checkpoint_bytes, (available_bytes() - checkpoint_bytes) * 3 // 4)
    if nbytes > 0:
        with ThreadPoolExecutor(cores()) as pool:
            list(pool.map(huge_buffer, [nbytes // cores()] * cores()))


def unshare_pages() -> None:
    """Take a forked process's copy-on-write faults now, so that none falls inside the clock."""
    libc = ctypes.CDLL(None)
    mappings = r"^([0-9a-f]+)-([0-9a-f]+) rw-p .*?^Shared_Dirty:\s+(\d+)"
    for start, end, shared in re.findall(mappings, read_text("/proc/self/smaps"), re.M | re.S):
        if int(shared):
            length = ctypes.c_size_t(int(end, 16) - int(start, 16))
            libc.madvise(ctypes.c_void_p(int(start, 16)), length, _MADV_POPULATE_WRITE)


def reset_peak_rss() -> int | None:
    """Restart the high-water mark. Gives the resident bytes, or None where that is refused."""
    try:
        Path("/proc/self/clear_refs").write_text("5")
    except OSError:
        return None
    return counter("/proc/self/status", "VmRSS")


def evict(files: Sequence[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            with suppress(OSError):  # a read-only file system may refuse, and has nothing dirty
                os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cache(files: Sequence[Path]) -> None:
    def read(path: Path) -> None:
        buffer = bytearray(1 << 20)
        with path.open("rb", buffering=0) as file:
            while file.readinto(buffer):
                pass

    with ThreadPoolExecutor(cores()) as pool:
        list(pool.map(read, files))


def cached_share(files: Sequence[Path]) -> float:
    """The share of the files' pages that mincore finds in the page cache."""
    libc = ctypes.CDLL(None)
    cached = pages = 0
    for path in files:
        data = np.memmap(path, np.uint8, "r")
        flags = np.zeros(-(-data.size // mmap.PAGESIZE), np.uint8)
        address, vector = ctypes.c_void_p(data.ctypes.data), ctypes.c_void_p(flags.ctypes.data)
        libc.mincore(address, ctypes.c_size_t(data.size), vector)
        cached += int(np.count_nonzero(flags & 1))
        pages += flags.size
    return cached / max(pages, 1)
