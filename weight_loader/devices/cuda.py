"""A GPU: reader threads fill pinned slots, and a side stream copies, casts and fuses from them.

The caller's thread drives it, inside `wait`. Four waits keep it right, each a method of its own:
the side stream waits for the caller's earlier work, a slot waits for its copies before it is
refilled, a transfer waits for the stream before it is handed over, and so does `close`.
"""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch

from ..box import Shape
from ..plan import Integers
from .delivery import Delivery
from .interface import Pending, Transfer
from .parcels import Parcel, pack
from .reader import Batch, Reader
from .ring import Ring

_LARGEST_SLOT = 32 << 20
_SMALLEST_SLOT = 64 << 10
_FEWEST_SLOTS = 4


def slot_bytes(staging_bytes: int, expected_bytes: int, expected_tensors: int) -> int:
    """The size of a slot, and so of the staging on the device. A small load gets small slots."""
    enough = 2 * expected_bytes + 1024 * expected_tensors + _SMALLEST_SLOT
    size = min(_LARGEST_SLOT, staging_bytes // _FEWEST_SLOTS, enough)
    return max(1, size // _SMALLEST_SLOT) * _SMALLEST_SLOT


@cache
def _side_stream(place: torch.device) -> torch.cuda.Stream:
    # One for good: torch caches freed memory by stream, so a new one each time would hoard it.
    return torch.cuda.Stream(place)


@dataclass
class _Pending:
    device: "CudaDevice"
    delivery: Delivery
    parcels_left: int
    bytes_done: int = 0

    def wait(self, seconds: float) -> bool:
        return self.device.advance(self, seconds)

    def overflowed(self) -> list[int]:
        with self.device.on_side_stream():
            return self.delivery.overflowed()


class CudaDevice:
    def __init__(
        self,
        place: torch.device,
        reader: Reader,
        staging_bytes: int,
        expected_bytes: int,
        expected_tensors: int,
    ) -> None:
        self.place = place
        self._reader = reader
        self._stream = _side_stream(place)
        self._slot_bytes = slot_bytes(staging_bytes, expected_bytes, expected_tensors)
        self._ring = Ring(self._slot_bytes, max(1, staging_bytes // self._slot_bytes), reader.cpus)
        self._staging: torch.Tensor | None = None
        self._process = os.getpid()
        # A parcel passes through these in order.
        self._waiting: deque[Parcel] = deque()
        self._reading: deque[tuple[Parcel, torch.Tensor, Batch]] = deque()
        self._copying: deque[tuple[torch.Tensor, torch.cuda.Event]] = deque()

    def allocate(
        self, shapes: list[Shape], dtypes: list[torch.dtype]
    ) -> tuple[list[torch.Tensor], Integers]:
        # On the caller's thread and stream, so that they come from the caller's memory pool.
        tensors = [
            torch.empty(shape, dtype=dtype, device=self.place)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        return tensors, np.array([tensor.data_ptr() for tensor in tensors], np.int64)

    def start(self, transfer: Transfer) -> Pending:
        self._wait_for_caller()
        parcels = list(pack(transfer.plan, self._slot_bytes))
        self._waiting.extend(parcels)
        with self.on_side_stream():
            self._fill_slots()
            delivery = Delivery(transfer, self.place)
            delivery.send_resident()
        return _Pending(self, delivery, len(parcels))

    def advance(self, pending: _Pending, seconds: float) -> bool:
        """Sends the oldest transfer's next parcel, or else finishes that transfer."""
        with self.on_side_stream():
            if not pending.parcels_left:
                self._wait_for_transfer()
                self._fill_slots()
                return True
            self._fill_slots()
            if not self._reading:
                self._wait_for_slot(self._copying[0][1])
                self._ring.give_back(self._copying.popleft()[0])
                self._fill_slots()
            parcel, slot, batch = self._reading[0]
            if batch.wait(seconds):
                self._reading.popleft()
                pending.delivery.send(parcel, slot, self._device_staging)
                copied = torch.cuda.Event(blocking=True)
                copied.record()
                self._copying.append((slot, copied))
                pending.parcels_left -= 1
                pending.bytes_done += batch.bytes_done
        return False

    def _fill_slots(self) -> None:
        while self._copying and self._copying[0][1].query():
            self._ring.give_back(self._copying.popleft()[0])
        while self._waiting and (slot := self._ring.take()) is not None:
            parcel = self._waiting.popleft()
            batch = self._reader.submit(parcel.aimed_at(slot.data_ptr()))
            self._reading.append((parcel, slot, batch))

    def _device_staging(self) -> torch.Tensor:
        # One is enough: its copies and kernels are all on the side stream, so they take turns.
        if self._staging is None:
            self._staging = torch.empty(self._slot_bytes, dtype=torch.uint8, device=self.place)
        return self._staging

    @contextmanager
    def on_side_stream(self) -> Iterator[None]:
        # Triton launches on the current device. Inference mode lets us write to any tensor.
        with torch.cuda.device(self.place), torch.cuda.stream(self._stream), torch.inference_mode():
            yield

    def _wait_for_caller(self) -> None:
        """Even a new tensor's memory can have work queued on it, from its last owner."""
        self._stream.wait_stream(torch.cuda.current_stream(self.place))

    def _wait_for_slot(self, copied: torch.cuda.Event) -> None:
        copied.synchronize()

    def _wait_for_transfer(self) -> None:
        """On the host, which makes the targets safe on any stream that the caller turns to."""
        self._stream.synchronize()

    def _wait_before_closing(self) -> None:
        """After an error, queued copies still read the ring and write to the targets."""
        self._stream.synchronize()

    def close(self) -> None:
        try:
            self._reader.close()
        finally:
            if self._process == os.getpid():  # a forked child cannot use CUDA
                try:
                    self._wait_before_closing()
                finally:
                    self._release()

    def _release(self) -> None:
        with torch.cuda.device(self.place):
            self._ring.close()
        self._staging = None
        for queue in (self._waiting, self._reading, self._copying):
            queue.clear()
