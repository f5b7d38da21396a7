"""Pinned, page-aligned host memory, and the ring of it that bytes pass through to a GPU.

Not `pin_memory=True`: that rounds up to a power of two, and stays pinned in torch's cache.
"""

import ctypes
import mmap
import os
import warnings
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch

from .._core import Buffer
from ..devices import host
from ..errors import format_bytes

_FOR_EVERY_CONTEXT = 1  # cudaHostRegisterPortable


class _Pinnable(Buffer):
    """Unpins itself before it is unmapped, which is when the last tensor over it has gone."""

    pinned: tuple[int, int, torch.device] | None = None  # its address, and by whom

    def __del__(self) -> None:
        if self.pinned is not None and torch is not None:
            address, process, place = self.pinned
            if process == os.getpid():  # a forked child cannot use CUDA
                with torch.cuda.device(place):
                    torch.cuda.cudart().cudaHostUnregister(address)


class HostBuffer:
    """Its pages land on the NUMA node of the thread that first writes to them."""

    def __init__(self, size: int) -> None:
        self._buffer = _Pinnable(size)
        self.bytes = torch.frombuffer(self._buffer, dtype=torch.uint8)

    def pin(self, place: torch.device) -> bool:
        """If CUDA refuses, copies from it still work."""
        if self._buffer.pinned is not None:
            return True
        address, size = self.bytes.data_ptr(), self.bytes.nbytes
        with torch.cuda.device(place):
            code = int(torch.cuda.cudart().cudaHostRegister(address, size, _FOR_EVERY_CONTEXT))
            if code == 0:
                self._buffer.pinned = address, os.getpid(), place
                return True
            _forget_last_error()
        warnings.warn(
            f"CUDA refused to pin {format_bytes(size)} of host memory (error {code}), so copies to "
            "the GPU will be slower. Raise `ulimit -l`, or lower staging_bytes.",
            RuntimeWarning,
            stacklevel=2,
        )
        return False


class Ring:
    """Slots are made and pinned when first needed, so pinning one overlaps reading others."""

    def __init__(self, slot_bytes: int) -> None:
        self.slot_bytes, self.process = slot_bytes, os.getpid()
        self.slots: list[HostBuffer] = []
        self._refused = False

    def slot(self, number: int) -> HostBuffer:
        while len(self.slots) <= number:
            self.slots.append(HostBuffer(self.slot_bytes))
        return self.slots[number]

    def pin(self, slot: HostBuffer, place: torch.device) -> None:
        self._refused = self._refused or not slot.pin(place)


def pinned_like(tensors: Collection[torch.Tensor]) -> list[torch.Tensor]:
    """Room for tensors on a GPU. Each is freed by itself."""
    empty, refused = [], False
    # Left to CUDA, each page would be faulted in and zeroed on one thread, under the driver's lock.
    with ThreadPoolExecutor(host.cached_threads(), "weight_loader-touch") as pool:
        buffers = pool.map(_touched, [tensor.nbytes for tensor in tensors])
        for buffer, tensor in zip(buffers, tensors, strict=True):
            refused = refused or not buffer.pin(tensor.device)
            empty.append(buffer.bytes[: tensor.nbytes].view(tensor.dtype).view(tensor.shape))
    return empty


def _touched(size: int) -> HostBuffer:
    buffer = HostBuffer(size)
    buffer.bytes.numpy()[:: mmap.PAGESIZE] = 0
    return buffer


def pinned_copies(tensors: Collection[torch.Tensor]) -> list[torch.Tensor]:
    pairs = zip(pinned_like(tensors), tensors, strict=True)
    return [copy.copy_(tensor.detach()) for copy, tensor in pairs]


def _forget_last_error() -> None:
    """A failed call leaves its error pending, and the next unrelated kernel would raise it."""
    major = (torch.version.cuda or "").partition(".")[0]
    try:
        ctypes.CDLL(f"libcudart.so.{major}", os.RTLD_NOLOAD).cudaGetLastError()
    except OSError:  # ROCm, or a torch that links the runtime statically
        with suppress(RuntimeError):
            torch.ones(1, device="cuda")
