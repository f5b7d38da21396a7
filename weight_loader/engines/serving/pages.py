"""A model on the CPU: loading it from the page cache is all page faults and copies."""

import ctypes
import mmap
import sys

from torch import nn

_HUGE_PAGE = 2 << 20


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
