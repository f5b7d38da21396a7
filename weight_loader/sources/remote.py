"""An object on a server, read by range and pinned to the version that was opened."""

import os
import re
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..errors import CheckpointError, changed
from ..waiting import Result, pause
from .transport import CUT_SHORT, WRONG_RANGE, Failure, Get, Patience, Reply, Unavailable, retrying

# Enough to tell a format, or an error page, without another request.
_START_BYTES = 64
_INDEX_BYTES = 1 << 20  # an index is read whole in any case
# What proxies add to an ETag when they compress a reply.
_ETAG_MARKS = re.compile(r'^W/|-gzip(?="?$)')


@dataclass(eq=False, repr=False)
class RemoteFile:
    name: str
    _get: Get
    _patience: Patience
    size: int = 0
    start: bytes = b""
    _version: dict[str, str] = field(default_factory=dict)
    _ranged: bool = True
    _spool: int | None = None  # the descriptor of a whole copy, where Range is of no use
    # By process: a forked child must not share its parent's lock.
    _locks: dict[int, threading.Lock] = field(default_factory=dict)

    @classmethod
    def open(cls, name: str, get: Get, patience: Patience, most: int | None = None) -> "RemoteFile":
        """By GET, as a signed URL allows no HEAD. No more than `most` bytes are counted."""
        file = cls(name, get, patience)
        wanted = _INDEX_BYTES if name.endswith(".index.json") else _START_BYTES
        reply, file.start = retrying(name, patience, lambda: file._first_bytes(wanted))
        if reply.size is None:  # the only way to learn it is to take every byte
            spool = file._spooled(most)
            file.size, file.start = os.fstat(spool).st_size, os.pread(spool, wanted, 0)
        else:
            file.size = reply.size
        return file

    def _first_bytes(self, count: int) -> tuple[Reply, bytes]:
        with self._get(range(count)) as reply:
            self._check(reply)
            start = b""
            for chunk in _from(reply, 0):
                start += chunk
                # Only a finished reply leaves its connection open.
                if len(start) > count:
                    break
        return reply, start[:count]

    def prepare(self) -> "RemoteFile":
        if not self.start.startswith(self._request(lambda: self._first_bytes(_START_BYTES))[1]):
            raise changed(self.name)
        return self

    def read_into(self, offset: int, buffer: memoryview) -> None:
        view = buffer.cast("B")
        end = offset + len(view)
        if offset < 0 or end > self.size:
            raise CheckpointError(f"{self.name} is corrupt or cut short: it refers past its end.")
        if end <= len(self.start) or not view:
            view[:] = self.start[offset:end]
        elif self._spool is not None or not self._read_range(offset, view):
            while view:
                count = os.preadv(self._spooled(), [view], offset)
                view, offset = view[count:], offset + count

    def _read_range(self, offset: int, view: memoryview) -> bool:
        """False if the server ignores Range. A header is still taken from the start of a reply."""
        done = 0

        def attempt() -> bool:
            nonlocal done
            # A server may send less than was asked for; a cut body resumes where it ended.
            while (before := done) < len(view):
                if not (self._ranged or offset < _START_BYTES):
                    return False
                wanted = range(offset + done, offset + len(view)) if self._ranged else None
                with self._get(wanted) as reply:
                    self._check(reply)
                    if wanted and reply.start is None:
                        continue
                    for chunk in _from(reply, offset + done):
                        count = min(len(chunk), len(view) - done)
                        view[done : done + count] = chunk[:count]
                        done += count
                        if count < len(chunk):
                            break
                if done == before:
                    raise Failure(CUT_SHORT)
            return True

        return self._request(attempt, lambda: done)

    def _spooled(self, most: int | None = None) -> int:
        """Copies the object to a temporary file with no name, once."""
        furthest = 0

        def attempt() -> int:
            nonlocal furthest
            try:
                with tempfile.TemporaryFile() as spool, self._get(None) as reply:
                    self._check(reply)
                    for chunk in _from(reply, 0):
                        spool.write(chunk)
                        furthest = max(furthest, spool.tell())
                        if most is not None and furthest > most:
                            break
                    if self.size and spool.tell() != self.size:
                        raise Failure(CUT_SHORT)
                    spool.flush()
                    return os.dup(spool.fileno())
            except OSError as error:
                raise Failure(
                    "its server ignores Range, so it is copied to the temporary folder, which "
                    f"failed ({error.strerror}). Set TMPDIR to a folder with room",
                    final=True,
                ) from None

        with self._locks.setdefault(os.getpid(), threading.Lock()):
            if self._spool is None:
                self._spool = self._request(attempt, lambda: furthest)
                weakref.finalize(self, os.close, self._spool)
        return self._spool

    def _check(self, reply: Reply) -> None:
        """Compares what this reply and earlier ones both tell. Mirrors may differ in dates only."""
        differs = False
        if reply.modified:
            differs = self._version.setdefault("modified", reply.modified) != reply.modified
        if etag := _ETAG_MARKS.sub("", reply.etag or ""):
            differs = self._version["etag"] != etag if "etag" in self._version else differs
        if differs or (self.size and reply.size not in (None, self.size)):
            raise changed(self.name)
        if etag:
            self._version["etag"] = etag
        if reply.start is None:
            self._ranged = False

    def _request(self, attempt: Callable[[], Result], progress: Callable[[], int] = int) -> Result:
        try:
            return retrying(self.name, self._patience, attempt, progress)
        except Unavailable as error:
            if error.status not in (404, 410):
                raise
        raise changed(self.name)


def _from(reply: Reply, offset: int) -> Iterator[bytes]:
    """The chunks of a reply from an offset in the object on."""
    skip = offset - (reply.start or 0)
    if skip < 0 or (reply.stop is not None and reply.stop <= offset):
        raise Failure(WRONG_RANGE, final=True)
    for chunk in reply.chunks:
        pause()
        if skip < len(chunk):
            yield chunk[skip:]
        skip = max(0, skip - len(chunk))
