"""The thread that keeps a GPU's link busy, whatever the caller's thread is doing.

It gives the reader a slot to fill as soon as one is free, and queues a slot's copies and kernels as
soon as its reads end. Transfers take two streams in turn, so one's kernels overlap the next one's
copy. Four waits keep this right, each a method of its own.
"""

import os
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache

import torch

from ..plan.reads import Reads
from .reader import Batch, Reader

STREAMS = 2
_READ_SECONDS = 0.001  # how long it waits for a read before it looks for other work
# A copy takes about a millisecond, so it is polled for. What takes far longer is slept on.
_POLL_SECONDS, _POLLS = 50e-6, 1000


@dataclass
class Transfer:
    """What crosses the bus through one slot, or what needs no slot."""

    number: int  # it settles the stream and the slot
    reads: Reads | None = None
    steps: list[Callable[[], object]] = field(default_factory=list)  # each queues work on the GPU
    after: torch.cuda.Event | None = None  # the caller's work, which all later transfers follow
    joins: bool = False  # whether it must follow every earlier transfer
    batch: Batch | None = None
    done: torch.cuda.Event | None = None


@cache
def _side_streams(place: torch.device) -> list[torch.cuda.Stream]:
    # The same for good: torch caches freed memory by stream, so new ones would hoard it.
    return [torch.cuda.Stream(place) for _ in range(STREAMS)]


class Pump:
    """Its thread lives only while there are transfers, so an idle stream holds up no exit."""

    def __init__(self, place: torch.device, reader: Reader, slots: int) -> None:
        self.finished = self.bytes_done = 0
        self._place, self._reader, self._slots = place, reader, slots
        self._streams = _side_streams(place)
        # A transfer passes through these in order.
        self._waiting: deque[Transfer] = deque()
        self._reading: deque[Transfer] = deque()
        self._sending: deque[Transfer] = deque()
        self._state = threading.Condition()
        self._thread: threading.Thread | None = None
        self._is_running = self._is_closed = False
        self._awaited = 0
        self._error: BaseException | None = None

    def add(self, transfers: list[Transfer]) -> None:
        with self._state:
            self._waiting.extend(transfers)
            if not self._is_running and self._error is None:
                self._is_running = True
                self._thread = threading.Thread(target=self._run, name="weight-loader")
                self._thread.start()

    def wait(self, count: int, seconds: float) -> bool:
        """Whether the first `count` transfers are complete. Raises what failed."""
        with self._state:
            self._awaited = count
            self._state.wait_for(lambda: self.finished >= count or self._error, seconds)
        if self.finished < count and self._error is not None:
            raise self._error
        return self.finished >= count

    def close(self) -> None:
        self._is_closed = True
        try:
            if self._thread is not None and self._thread.is_alive():
                self._thread.join()
        finally:
            try:
                self._reader.close()
            finally:
                if self._sending:
                    self._wait_before_closing()
                self._error = None
                for queue in (self._waiting, self._reading, self._sending):
                    queue.clear()

    def _run(self) -> None:
        try:
            if self._reader.cpus:
                with suppress(OSError):
                    os.sched_setaffinity(0, self._reader.cpus)
            # Triton launches on the current device. Inference mode lets us write to any tensor.
            torch.cuda.set_device(self._place)
            with torch.inference_mode():
                while self._has_work():
                    self._step()
        except BaseException as error:  # handed to the thread that waits
            with self._state:
                self._error, self._is_running = error, False
                self._state.notify_all()

    def _has_work(self) -> bool:
        with self._state:
            queued = self._waiting or self._reading or self._sending
            self._is_running = bool(queued) and not self._is_closed
            return self._is_running

    def _step(self) -> None:
        while self._waiting and len(self._reading) + len(self._sending) < self._slots:
            self._reading.append(transfer := self._waiting.popleft())
            if transfer.reads is not None:
                transfer.batch = self._reader.submit(transfer.reads)
        if self._reading:
            batch = self._reading[0].batch
            if batch is None or batch.wait(_READ_SECONDS):
                self._send(self._reading.popleft())
        elif self._sending:
            self._wait_for_transfer(self._sending[0])
            self._retire()
        while self._sending and (done := self._sending[0].done) is not None and done.query():
            self._retire()

    def _send(self, transfer: Transfer) -> None:
        self._sending.append(transfer)
        stream = self._streams[transfer.number % STREAMS]
        torch.cuda.set_stream(stream)
        if transfer.after is not None:
            self._wait_for_caller(transfer.after)
        if transfer.joins:
            self._wait_for_other_streams(stream)
        for step in transfer.steps:
            step()
        transfer.done = torch.cuda.Event(blocking=True)
        transfer.done.record(stream)
        self.bytes_done += transfer.batch.bytes_done if transfer.batch else 0

    def _retire(self) -> None:
        self._sending.popleft()
        with self._state:
            self.finished += 1
            if self.finished == self._awaited:
                self._state.notify_all()

    def _wait_for_caller(self, event: torch.cuda.Event) -> None:
        """Even a new tensor's memory can have work queued on it, from its last owner."""
        for stream in self._streams:
            stream.wait_event(event)

    def _wait_for_other_streams(self, stream: torch.cuda.Stream) -> None:
        for other in self._streams:
            if other is not stream:
                stream.wait_stream(other)

    def _wait_for_transfer(self, transfer: Transfer) -> None:
        """Only then may its slot be refilled, or its targets be used on any stream."""
        assert transfer.done is not None
        for _ in range(_POLLS):
            if transfer.done.query():
                return
            time.sleep(_POLL_SECONDS)
        transfer.done.synchronize()

    def _wait_before_closing(self) -> None:
        """After an error, queued copies still read the ring and write to the targets."""
        for stream in self._streams:
            stream.synchronize()
