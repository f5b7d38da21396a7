"""An object on a server, read by range and pinned to the version that was opened."""

import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..errors import CheckpointError, changed
from .transport import (
    CUT_SHORT,
    WRONG_RANGE,
    Failure,
    Get,
    Patience,
    Reply,
    Result,
    Unavailable,
    retrying,
)
from .waiting import pause

# Enough to tell a format, or an error page, without another request.
_START_BYTES = 64
_SPOOL_GROWTH = 4


class _Spool:
    """The start of an object whose server ignores Range, in a temporary file with no name."""

    def __init__(self) -> None:
        self.descriptor, path = tempfile.mkstemp(prefix="weight-loader-")
        weakref.finalize(self, os.close, self.descriptor)
        os.unlink(path)
        self.size = 0
        self.lock = threading.Lock()

    def append(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                count = os.pwrite(self.descriptor, rest, self.size)
            except OSError as error:
                raise Failure(
                    "its server ignores Range, so it is copied to the temporary folder, which "
                    f"failed ({error.strerror}). Set TMPDIR to a folder with room",
                    final=True,
                ) from None
            rest, self.size = rest[count:], self.size + count

    def read_into(self, offset: int, rest: memoryview) -> None:
        while rest:
            count = os.preadv(self.descriptor, [rest], offset)
            rest, offset = rest[count:], offset + count


@dataclass(eq=False)
class RemoteFile:
    name: str
    size: int
    start: bytes = field(repr=False)
    _tag: str | None = field(repr=False)
    _ranged: bool = field(repr=False)
    _get: Get = field(repr=False)
    _patience: Patience = field(repr=False)
    _loading: bool = field(default=False, repr=False)
    # By process: a forked child must not share its parent's lock.
    _spools: dict[int, _Spool] = field(default_factory=dict, repr=False)

    @classmethod
    def open(cls, name: str, get: Get, patience: Patience, most: int | None = None) -> "RemoteFile":
        """By GET, as a signed URL allows no HEAD. No more than `most` bytes are counted."""

        def attempt() -> "RemoteFile":
            with get(range(_START_BYTES)) as reply:
                if reply.start:
                    raise Failure(WRONG_RANGE, final=True)
                start = b""
                while len(start) < _START_BYTES and (chunk := next(reply.chunks, b"")):
                    start += chunk
                ranged, size = reply.start is not None, reply.size
                if ranged:
                    next(reply.chunks, None)  # only a finished reply leaves its connection open
            file = cls(name, size or 0, start[:_START_BYTES], reply.tag, ranged, get, patience)
            if size is None:
                file._measure(most)
            return file

        return retrying(name, patience, attempt)

    def _measure(self, most: int | None) -> None:
        """The server does not tell the size, so the only way to learn it is to take every byte."""
        spool = _Spool()
        with self._get(None) as reply:
            for chunk in reply.chunks:
                pause()
                spool.append(chunk)
                if most is not None and spool.size > most:
                    break
        if reply.tag != self._tag:
            raise changed(self.name)
        self.size, self._ranged, self._spools = spool.size, False, {os.getpid(): spool}

    def prepare(self) -> "RemoteFile":
        def attempt() -> None:
            with self._get(range(_START_BYTES)) as reply:
                self._check(reply)
                start = next(reply.chunks, b"")[:_START_BYTES]
                if reply.start is not None:
                    next(reply.chunks, None)
            if not self.start.startswith(start):
                raise changed(self.name)

        self._request(attempt)
        self._loading = True
        return self

    def read_into(self, offset: int, buffer: memoryview) -> None:
        view = buffer.cast("B")
        end = offset + len(view)
        if offset < 0 or end > self.size:
            raise CheckpointError(f"{self.name} is corrupt or cut short: it refers past its end.")
        if end <= len(self.start) or not view:
            view[:] = self.start[offset:end]
        elif not (self._ranged and self._read_range(offset, view)):
            self._spooled(end).read_into(offset, view)

    def _read_range(self, offset: int, view: memoryview) -> bool:
        """False if the server has stopped heeding Range."""
        done = 0

        def attempt() -> bool:
            nonlocal done
            # A server may send less than was asked for; a cut body resumes where it ended.
            while (before := done) < len(view):
                with self._get(range(offset + done, offset + len(view))) as reply:
                    self._check(reply)
                    if reply.start is None:
                        self._ranged = False
                        return False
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

    def _spooled(self, end: int) -> _Spool:
        """Every request starts at byte 0, so each must go much further than the last."""

        def attempt() -> None:
            goal = self.size if self._loading else max(end, _SPOOL_GROWTH * spool.size)
            with self._get(None) as reply:
                self._check(reply)
                for chunk in _from(reply, spool.size):
                    spool.append(chunk)
                    if spool.size >= min(goal, self.size):
                        return
            raise Failure(CUT_SHORT)

        process = os.getpid()
        if process not in self._spools:
            self._spools.setdefault(process, self._request(_Spool))
        spool = self._spools[process]
        if spool.size < end:
            with spool.lock:
                if spool.size < end:
                    self._request(attempt, lambda: spool.size)
        return spool

    def _check(self, reply: Reply) -> None:
        if reply.size not in (None, self.size) or (self.size and reply.tag != self._tag):
            raise changed(self.name)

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
