"""Gets a plan's files ready, and reads them: on native threads, or Python's for remote files."""

import os
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._core import CHANGED, NativeBatch, NativeReader
from ..catalog import File, Memory
from ..devices import gpus, host
from ..errors import changed
from ..plan.options import Options
from ..plan.reads import Reads, Records, record_type
from ..sources import LocalFile, RemoteFile
from ..waiting import POLL_SECONDS, DaemonPool, are_done, concurrently
from .remote_reader import RemoteBatch, RemoteThreads

# Mirrors Fusion in csrc/convert.h.
FUSION = record_type("up", "down", "row_scale", "column_scale", "rank", "columns", "group_rows")

_NO_STAMP = (0, 0, 0, 0)
_DOWNLOADS = 8  # as many as the hub's own client makes


class PreparedFiles(Mapping[Any, File]):
    """For each file, the one that its bytes are read from.

    Look a file up only when its reads are due: that waits for its download, so earlier shards are
    read while later ones arrive. Dropping the mapping stops the downloads.
    """

    def __init__(self, files: Sequence[File], wait: bool) -> None:
        """`wait`: fetch everything now, as a load that writes to a live model must."""
        absent = dict.fromkeys(file for file in files if hasattr(file, "download"))
        remote = dict.fromkeys(file for file in files if isinstance(file, RemoteFile))
        if remote:
            concurrently(RemoteFile.prepare, remote)
        self._files = {f: f if f in remote or f in absent else f.prepare() for f in files}
        self._downloads = {}
        if absent:
            weakref.finalize(self, (pool := DaemonPool(_DOWNLOADS)).shutdown, False)
            self._downloads = {file: pool.submit(file.prepare) for file in absent}
            while wait and not are_done(self._downloads.values(), POLL_SECONDS):
                pass

    def __getitem__(self, file: Any) -> File:
        found = self._downloads[file].result() if file in self._downloads else self._files[file]
        # Again, as a stream can last long, and reader threads compare no header.
        return found.prepare() if isinstance(found, LocalFile) else found

    def __iter__(self) -> Iterator[File]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)


class Batch:
    """Reads that were submitted together. It keeps alive the memory that they come from."""

    def __init__(
        self, reader: NativeReader, native: NativeBatch, files: list[File | Memory], reads: Records
    ) -> None:
        self._reader, self._native, self._files, self._reads = reader, native, files, reads
        self.remote: RemoteBatch | None = None

    @property
    def bytes_done(self) -> int:
        return self._native.bytes_done + (self.remote.bytes_done if self.remote else 0)

    def wait(self, seconds: float) -> bool:
        if not self._reader.wait(self._native, seconds):
            return False
        if code := self._native.error:
            file = self._files[self._reads["file"][self._native.failed_read]]
            assert isinstance(file, LocalFile)
            if code == CHANGED:
                raise changed(file.name)
            raise file.unreadable(OSError(code, os.strerror(code)))
        return self.remote is None or self.remote.wait(seconds)

    def overflowed(self) -> list[int]:
        return self._native.overflowed() + (self.remote.native.overflowed() if self.remote else [])


class Reader:
    """For loads onto `place`. For a GPU, two threads may submit and wait at once."""

    def __init__(self, place: torch.device, options: Options) -> None:
        # For a GPU, the thread that waits has copies to queue, and may be on another NUMA node.
        is_gpu, threads = place.type == "cuda", options.threads
        self.cpus = gpus.nearby_cpus(place) if is_gpu else []
        cached = min(host.cached_threads(), len(self.cpus) or threads)
        self._native = NativeReader(
            options.io, threads, cached, options.read_bytes, not is_gpu, self.cpus
        )
        self._remote: RemoteThreads | None = None
        self._options, self._lock = options, threading.Lock()

    @property
    def has_waited(self) -> bool:
        """Whether it has read from a disk or a network, and not only from memory."""
        return self._native.is_cold or self._remote is not None

    def submit(self, plan: Reads, fusions: Records | None = None) -> Batch:
        files = plan.files
        fusions = np.zeros(0, FUSION) if fusions is None else fusions
        is_native = [isinstance(file, LocalFile | Memory) for file in files]
        reads, remote_reads = plan.reads, plan.reads[:0]
        if not all(is_native):
            here = np.array(is_native)[reads["file"]]
            reads, remote_reads = reads[here], reads[~here]

        native = NativeBatch(
            [_native_source(file) for file in files], reads, plan.segments, fusions
        )
        batch = Batch(self._native, native, files, reads)
        if len(remote_reads):
            batch.remote = RemoteBatch(NativeBatch([], remote_reads, plan.segments, fusions))
            with self._lock:
                self._remote = self._remote or RemoteThreads(self._options.threads)
                self._remote.submit(batch.remote, files, remote_reads)
        self._native.submit(native)
        return batch

    def close(self) -> None:
        """No thread writes to a destination once this returns."""
        try:
            if self._remote:
                self._remote.forbid_writes()
        finally:
            self._native.close()
        tally, (direct, buffered) = self._options.tally, self._native.bytes_read
        tally.direct += direct
        tally.buffered += buffered
        if self._remote:
            tally.remote += self._remote.bytes_read
            self._remote.join()


def _native_source(file: File | Memory) -> tuple[bytes, tuple[int, int, int, int], int]:
    if isinstance(file, LocalFile):
        return os.fsencode(file.name), file.stamp, 0
    return b"", _NO_STAMP, file.tensor.data_ptr() if isinstance(file, Memory) else 0
