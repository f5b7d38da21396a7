"""Queues a Python function on a CUDA stream, to run as late as a real kernel might."""

import ctypes
import gc
import itertools
import sys
import traceback

import torch

from . import library

_base, _size = ctypes.c_size_t(), ctypes.c_size_t()
library.cudaDoubleArena(ctypes.byref(_base), ctypes.byref(_size))
ARENA, ARENA_SIZE = _base.value, _size.value

_jobs = {}
_tickets = itertools.count()


def host_alias(tensor):
    """A CPU tensor over the same bytes. Like a kernel's pointer, it keeps nothing alive."""
    storage = tensor.untyped_storage()
    address = storage.data_ptr()
    if ARENA <= address < ARENA + ARENA_SIZE:
        address += ARENA_SIZE
    raw = torch._C._construct_storage_from_data_pointer(
        address, torch.device("cpu"), storage.nbytes()
    )
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    alias.set_(raw, tensor.storage_offset(), tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_uint64)
def _run(ticket):
    # A collection here could free a CUDA tensor while the waiter holds the allocator's lock.
    collecting = gc.isenabled()
    gc.disable()
    try:
        with torch.inference_mode():
            _jobs.pop(ticket)()
        return 0
    except BaseException:
        print("cuda-double: a queued kernel failed:", traceback.format_exc(), file=sys.stderr)
        return 1
    finally:
        if collecting:
            gc.enable()


def _span(alias, writes):
    last = sum(
        (size - 1) * stride for size, stride in zip(alias.shape, alias.stride(), strict=False)
    )
    return alias.data_ptr(), alias.data_ptr() + (last + 1) * alias.itemsize, writes


def launch(device, job, reads, writes):
    """Queue `job()` on the current stream of `device`. It must not hold CUDA tensors.

    `reads` and `writes` are the host aliases it may touch; they only guide the scheduler.
    """
    spans = [
        _span(t, flag) for flag, group in enumerate((reads, writes)) for t in group if t.numel()
    ]
    table = (ctypes.c_size_t * 3 * len(spans))(*spans)
    ticket = next(_tickets)
    _jobs[ticket] = job
    with torch.cuda.device(device):
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        torch.cuda.check_error(
            library.cudaDoubleLaunch(stream, _run, ctypes.c_uint64(ticket), table, len(spans))
        )
