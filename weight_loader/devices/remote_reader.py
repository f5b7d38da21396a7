"""Reads from files that have no descriptor, such as objects in a remote store."""

import os
import queue
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from .._core import NativeBatch, scatter
from ..catalog import File, Memory
from ..plan import Records
from ..sources.waiting import Worker

_GRACE_SECONDS = 0.25


class RemoteBatch:
    def __init__(self, native: NativeBatch) -> None:
        self.native = native
        self.reads_left = 0
        self.bytes_done = 0
        self.error: Exception | None = None
        self.over = threading.Event()

    def wait(self, seconds: float) -> bool:
        over = self.over.wait(seconds)
        if self.error is not None:
            raise self.error
        return over


class RemoteThreads:
    """A network read cannot be interrupted, so each goes to a buffer of its own and is delivered
    from there. A thread that is stuck when the load ends can then be left to time out: it is a
    daemon, and no longer allowed to write."""

    def __init__(self, most_threads: int) -> None:
        self.bytes_read = 0
        self._most_threads = most_threads
        self._tasks: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._state = threading.Condition()
        self._writers = 0
        self._closed = threading.Event()
        self._process = os.getpid()

    def submit(self, batch: RemoteBatch, files: Sequence[File | Memory], reads: Records) -> None:
        batch.reads_left = len(reads)
        for number, (file, offset, length) in enumerate(
            reads[["file", "offset", "length"]].tolist()
        ):
            self._tasks.put(partial(self._read, batch, number, files[file], offset, length))
            if len(self._threads) < self._most_threads:
                thread = Worker(self._work, self._closed)
                thread.start()
                self._threads.append(thread)

    def _work(self) -> None:
        while (task := self._tasks.get()) is not None and not self._closed.is_set():
            task()

    def _read(
        self, batch: RemoteBatch, number: int, file: File | Memory, offset: int, length: int
    ) -> None:
        assert not isinstance(file, Memory)
        if batch.error is not None:
            return
        try:
            buffer = np.empty(length, np.uint8)
            file.read_into(offset, buffer.data)
        except Exception as error:  # handed to the thread that waits
            batch.error = batch.error or error
            batch.over.set()
            return
        with self._state:
            if self._closed.is_set():
                return
            self._writers += 1
        scatter(batch.native, number, buffer.ctypes.data)
        with self._state:
            self._writers -= 1
            self.bytes_read += length
            batch.bytes_done += length
            batch.reads_left -= 1
            if not batch.reads_left:
                batch.over.set()
            self._state.notify_all()

    def forbid_writes(self) -> None:
        self._closed.set()
        if self._threads and self._process == os.getpid():
            with self._state:
                self._state.wait_for(lambda: not self._writers)

    def join(self) -> None:
        deadline = time.monotonic() + _GRACE_SECONDS
        for _ in self._threads:
            self._tasks.put(None)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
