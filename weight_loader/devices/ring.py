"""The ring of pinned, page-aligned buffers that bytes pass through on their way to a GPU."""

import ctypes
import os
import warnings
from contextlib import suppress

import torch

from .._core import Buffer
from ..errors import format_bytes

_FOR_EVERY_CONTEXT = 1  # cudaHostRegisterPortable


class Ring:
    """Slots are made as they are first needed, so that pinning one overlaps reading another.

    Not `pin_memory=True`: that rounds up to a power of two, and stays pinned in torch's cache.
    """

    def __init__(self, slot_bytes: int, most_slots: int, cpus: list[int]) -> None:
        self._slot_bytes, self._most_slots, self._cpus = slot_bytes, most_slots, cpus
        self._slots: list[torch.Tensor] = []
        self._free: list[torch.Tensor] = []
        self._pinned: list[int] = []
        self._refused = False

    def take(self) -> torch.Tensor | None:
        if not self._free and len(self._slots) < self._most_slots:
            buffer = Buffer(self._slot_bytes, self._cpus)
            slot = torch.frombuffer(buffer, dtype=torch.uint8)
            self._slots.append(slot)
            self._free.append(slot)
            self._pin(slot)
        return self._free.pop() if self._free else None

    def give_back(self, slot: torch.Tensor) -> None:
        """Only once no queued copy reads from it."""
        self._free.append(slot)

    def _pin(self, slot: torch.Tensor) -> None:
        if self._refused:
            return
        runtime = torch.cuda.cudart()
        code = int(runtime.cudaHostRegister(slot.data_ptr(), slot.nbytes, _FOR_EVERY_CONTEXT))
        if code == 0:
            self._pinned.append(slot.data_ptr())
            return
        self._refused = True
        _forget_last_error()
        warnings.warn(
            f"CUDA refused to pin {format_bytes(slot.nbytes)} of host memory (error {code}), so "
            "copies to the GPU will be slower. Raise `ulimit -l`, or lower staging_bytes.",
            RuntimeWarning,
            stacklevel=2,
        )

    def close(self) -> None:
        """Only once the readers have stopped and the stream has drained."""
        while self._pinned:
            torch.cuda.cudart().cudaHostUnregister(self._pinned.pop())
        self._slots.clear()
        self._free.clear()


def _forget_last_error() -> None:
    """A failed call leaves its error pending, and the next unrelated kernel would raise it."""
    major = (torch.version.cuda or "").partition(".")[0]
    try:
        ctypes.CDLL(f"libcudart.so.{major}", os.RTLD_NOLOAD).cudaGetLastError()
    except OSError:  # ROCm, or a torch that links the runtime statically
        with suppress(RuntimeError):
            torch.ones(1, device="cuda")
