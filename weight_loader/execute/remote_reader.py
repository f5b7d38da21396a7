"""Reads from files that have no descriptor, such as objects in a remote store."""

import atexit
import os
import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import Future

import numpy as np

from .._core import NativeBatch, scatter
from ..catalog import File, Memory
from ..plan.reads import Records
from ..waiting import DaemonPool, are_done


class RemoteBatch:
    def __init__(self, native: NativeBatch) -> None:
        self.native = native
        self.reads: list[Future[None]] = []
        self.bytes_done = 0

    def wait(self, seconds: float) -> bool:
        return are_done(self.reads, seconds)


class RemoteThreads:
    """A network read cannot be interrupted, so each goes to a buffer of its own and is delivered
    from there. A thread that is stuck when the load ends can then be left to time out: it is a
    daemon, and no longer allowed to write."""

    def __init__(self, most_threads: int) -> None:
        self.bytes_read = 0
        self._pool = DaemonPool(most_threads)
        self._state = threading.Condition()
        self._writers = 0
        self._closed = False
        self._process = os.getpid()

    def submit(self, batch: RemoteBatch, files: Sequence[File | Memory], reads: Records) -> None:
        _in_use.add(self)
        ranges = reads[["file", "offset", "length"]].tolist()
        batch.reads = [
            self._pool.submit(self._read, batch, number, files[file], offset, length)
            for number, (file, offset, length) in enumerate(ranges)
        ]

    def _read(self, batch: RemoteBatch, number: int, file: File, offset: int, length: int) -> None:
        buffer = np.empty(length, np.uint8)
        file.read_into(offset, buffer.data)
        with self._state:
            if self._closed:
                return
            self._writers += 1
        scatter(batch.native, number, buffer.ctypes.data)
        with self._state:
            self._writers -= 1
            self.bytes_read += length
            batch.bytes_done += length
            self._state.notify_all()

    def forbid_writes(self) -> None:
        self._closed = True
        if self._process == os.getpid():
            with self._state:
                self._state.wait_for(lambda: not self._writers)

    def join(self) -> None:
        self._pool.shutdown()


_in_use: "weakref.WeakSet[RemoteThreads]" = weakref.WeakSet()


@atexit.register
def _stop_writing() -> None:
    """A stream may be open at exit, and a thread that is then in `scatter` aborts the process."""
    for threads in list(_in_use):
        threads.forbid_writes()
