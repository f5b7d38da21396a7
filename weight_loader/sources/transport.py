"""What a way of reaching remote objects offers, how it fails, and how failures are retried."""

import functools
import logging
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

from ..errors import CheckpointError, WeightLoaderError
from ..waiting import POLL_SECONDS, Result, interruptibly, pause

CHUNK_BYTES = 1 << 20
ANSWERS = (200, 204, 206, 416)  # the statuses that `http_reply` takes
WEB_OPTIONS = ("timeout", "retries", "headers")
TIMED_OUT = "the server did not answer in time"
CUT_SHORT = "the connection was lost"
WRONG_RANGE = "the server sent another range than was asked for, by its Content-Range"

_FIRST_PAUSE, _LONGEST_PAUSE, _LONGEST_PAUSE_IF_BUSY = 0.1, 2, 15
_LONGEST_WAIT = 600  # twice the window of the hub's rate limits
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")
_log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Patience:
    """The requests that share one are taken to share a server."""

    timeout: float = 15.0  # seconds without a byte
    retries: int = 8

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Patience":
        timeout, retries = options.get("timeout", cls.timeout), options.get("retries", cls.retries)
        if not isinstance(timeout, int | float) or not 0 < timeout < 1e6:
            raise ValueError(f"storage_options: timeout is seconds above 0, not {timeout!r}")
        if not isinstance(retries, int) or retries < 0:
            raise ValueError(f"storage_options: retries is an int, 0 or more, not {retries!r}")
        return cls(timeout, retries)


@dataclass(frozen=True)
class Reply:
    size: int | None  # of the whole object, if the server tells
    etag: str | None
    modified: str | None
    start: int | None  # where the chunks start; None if Range was not heeded
    chunks: Iterator[bytes]
    stop: int | None = None  # where the chunks end, if the server tells


# Requests a range of one object's bytes, or with None all of them.
Get = Callable[[range | None], AbstractContextManager[Reply]]


@dataclass(eq=False)
class Failure(Exception):
    """One failed try, in our own words: a library's message can hold a URL or a key."""

    cause: str
    status: int | None = None
    final: bool = False
    brief: bool = False  # it gets a third of the retries: it is slow, or unlikely to pass
    retry_after: str | None = None


class Unavailable(CheckpointError):
    """A request that failed for good."""

    status: int | None = None
    cause = ""


def refusal(status: int, headers: Mapping[str, str], redirected: bool = False) -> Failure:
    """After a redirect it may be a signature that has expired, and a new try gets a fresh one."""
    expired = redirected and status in (400, 401, 403, 410)
    passing = expired or status in (408, 429) or status >= 500
    return Failure(f"HTTP {status}", status, not passing, expired, headers.get("Retry-After"))


def is_compressed(encoding: str | None) -> bool:
    codings = set(re.findall(r"[\w-]+", (encoding or "").lower())) - {"identity", "aws-chunked"}
    if not codings <= {"gzip", "deflate"}:
        raise Failure("the server compresses it, and not with gzip", final=True)
    return bool(codings)


def http_reply(status: int, headers: Mapping[str, str], chunks: Iterator[bytes]) -> Reply:
    """`headers` ignores case, and `chunks` undoes the Content-Encoding."""
    if status in (204, 416):  # no first byte: for a request from 0, an empty object
        return Reply(0, None, None, 0, iter(()))
    version = headers.get("ETag"), headers.get("Last-Modified")
    if is_compressed(headers.get("Content-Encoding")):  # a part of it is of no use
        return Reply(None, *version, None, chunks if status == 200 else iter(()))
    length = headers.get("Content-Length", "")
    if status == 200:
        return Reply(int(length) if length.isdecimal() else None, *version, None, chunks)
    if not (found := _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "").strip())):
        raise Failure("the server sent a part without a valid Content-Range", final=True)
    start, stop = int(found[1]), int(found[2]) + 1
    if length.isdecimal() and int(length) != stop - start:
        raise Failure("the server sent a part whose Content-Range is not its length", final=True)
    return Reply(None if found[3] == "*" else int(found[3]), *version, start, chunks, stop)


def range_headers(wanted: range | None) -> dict[str, str]:
    headers = {"Accept-Encoding": "identity"}
    return headers | ({"Range": f"bytes={wanted.start}-{wanted.stop - 1}"} if wanted else {})


class _Traffic:
    """The requests in flight. A failure lowers their limit by one; successes slowly raise it."""

    def __init__(self) -> None:
        self.advances = 0
        self._active, self._limit, self._changed = 0, float("inf"), threading.Condition()

    @contextmanager
    def turn(self, progress: Callable[[], int]) -> Iterator[None]:
        with self._changed:
            while not self._changed.wait_for(lambda: self._active + 1 <= self._limit, POLL_SECONDS):
                pause()
            self._active += 1
        before, failed = progress(), True
        try:
            yield
            failed = False
        except Failure as failure:
            if not failure.final and progress() == before and self._active > 1:
                self._limit = max(1, min(self._limit, self._active) - 1)
            raise
        finally:
            with self._changed:
                self._active -= 1
                if not failed or progress() > before:
                    self.advances += 1
                    self._limit += 1 / 8
                self._changed.notify_all()


@functools.lru_cache(maxsize=64)
def _traffic(_patience: Patience, _process: int) -> _Traffic:
    """One for each process: a forked child has none of its parent's requests."""
    return _Traffic()


def retrying(
    name: str,
    patience: Patience,
    attempt: Callable[[], Result],
    progress: Callable[[], int] = int,
    verb: str = "read",
) -> Result:
    """Retries count only while no request of this `patience` ends well or raises its `progress`."""
    from urllib3 import Retry, exceptions  # a local load has no use for it

    traffic = _traffic(patience, os.getpid())
    afresh = Retry(
        total=patience.retries,
        other=-(-patience.retries // 3),
        backoff_factor=_FIRST_PAUSE,
        backoff_jitter=_FIRST_PAUSE,
        backoff_max=_LONGEST_PAUSE_IF_BUSY,
    )

    def run() -> Result:
        retry, advances = afresh, traffic.advances
        while True:
            try:
                with traffic.turn(progress):
                    return attempt()
            except (WeightLoaderError, CancelledError, MemoryError):
                raise
            except Failure as error:
                failure = error
            except Exception as error:
                cause = getattr(error, "strerror", None) or type(error).__name__
                failure = Failure(cause, final=True)
            if traffic.advances != advances:
                retry, advances = afresh, traffic.advances
            asked = 0.0
            try:
                retry = retry.increment(error=failure if failure.brief else None)
                asked = retry.parse_retry_after(failure.retry_after or "0")
            except exceptions.MaxRetryError:
                break
            except exceptions.InvalidHeader:
                pass
            if asked > _LONGEST_WAIT:
                failure.cause += f", and the server asks for a wait of {asked:,.0f} seconds"
                failure.final = True
            if failure.final:
                break
            if asked > _LONGEST_PAUSE:
                _log.warning("%s: %s. Waiting %.0f seconds, as asked.", name, failure.cause, asked)
            backoff, is_busy = retry.get_backoff_time(), failure.status in (429, 503)
            pause(max(asked, backoff if is_busy else min(backoff, _LONGEST_PAUSE)))
        # Raised out here, so that it has no __context__ to give a URL away.
        raise _unavailable(name, verb, failure)

    return interruptibly(run)


def _unavailable(name: str, verb: str, failure: Failure) -> Unavailable:
    text = f"{name} cannot be {verb}: {failure.cause}."
    if failure.status in (404, 410):
        text = f"{name} is missing ({failure.cause}). Check the URL."
    elif failure.status in (401, 403):
        text = (
            f"{name} cannot be {verb}: access is denied ({failure.cause}). Check the name and the "
            "credentials; a signed URL may have expired."
        )
    elif not failure.final:
        text += " Check the address and the connection, or raise timeout and retries in "
        text += "storage_options."
    error = Unavailable(text)
    error.status, error.cause = failure.status, failure.cause
    return error
