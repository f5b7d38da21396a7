"""A model on the CPU: loading it from the page cache is all page faults and copies."""

import ctypes
import mmap
import os
import sys
from collections.abc import Iterable

import numpy as np
from torch import nn

_HUGE_PAGE = 2 << 20
_CACHED_SHARE = 0.98


def advise_huge_pages(model: nn.Module) -> None:
    """Call it before the parameters are first written. It is advice: a refusal does no harm."""
    if sys.platform != "linux":
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    for parameter in model.parameters():
        if parameter.is_cpu and not nn.parameter.is_lazy(parameter):
            start, size = parameter.data_ptr(), parameter.nbytes
            if size >= _HUGE_PAGE // 4:  # neighbours can share one
                slack = start % mmap.PAGESIZE
                madvise(start - slack, size + slack, mmap.MADV_HUGEPAGE)


def are_cached(paths: Iterable[str]) -> bool:
    """Whether these are all local files that the page cache holds."""
    return sys.platform == "linux" and all(map(_is_cached, paths))


def _is_cached(path: str) -> bool:
    # Of a file that is not ours to write, the kernel says that every page is cached.
    if not os.path.isfile(path) or not (
        os.stat(path).st_uid == os.geteuid() or os.access(path, os.W_OK)
    ):
        return False
    try:
        data = np.memmap(path, np.uint8, "r")
    except (OSError, ValueError):
        return False
    flags = np.zeros(-(-data.size // mmap.PAGESIZE), np.uint8)
    mincore = ctypes.CDLL(None).mincore
    mincore.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p
    mincore(data.ctypes.data, data.size, flags.ctypes.data)  # a failure leaves the zeros
    return bool(np.count_nonzero(flags & 1) >= _CACHED_SHARE * flags.size)
