"""What a way of reaching remote objects offers, how it fails, and how failures are retried."""

import random
import re
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from ..errors import CheckpointError, WeightLoaderError
from .urls import discreet_logs
from .waiting import interruptibly, pause

Result = TypeVar("Result")

CHUNK_BYTES = 1 << 20
WEB_OPTIONS = ("timeout", "retries", "headers")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 2.0
# A timeout has taken long already, so it uses up several retries.
_TIMEOUT_COST = 3
_CONTENT_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")


@dataclass(frozen=True)
class Patience:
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
    tag: str | None  # changes when the object does
    start: int | None  # where the chunks start; None if Range was ignored and they are all of it
    chunks: Iterator[bytes]
    stop: int | None = None  # where the chunks end, if the server tells


# Requests the bytes from `start` to `stop` of one object. With None, it requests them all.
Get = Callable[[range | None], AbstractContextManager[Reply]]


class Failure(Exception):
    """One failed try, in our own words: a library's message can hold a URL or a key."""

    def __init__(self, cause: str, status: int | None = None, *, final: bool = False) -> None:
        self.cause, self.status = cause, status
        self.final = final or not (status is None or status in (408, 429) or status >= 500)


class Unavailable(CheckpointError):
    """A request that failed for good."""

    status: int | None = None
    cause = ""

    @property
    def refused(self) -> bool:
        """Whether there may be no such object: without the right to list, S3 says 403 for 404."""
        return self.status in (400, 401, 403, 404, 410)


TIMED_OUT = "the server did not answer in time"
CUT_SHORT = "the connection was lost"
WRONG_RANGE = "the server sent another range than was asked for, by its Content-Range"


def http_reply(status: int, headers: Mapping[str, str], chunks: Iterator[bytes]) -> Reply:
    """`headers` ignores case."""
    if status == 416 or status == 204:  # no first byte: for a request from 0, an empty object
        return Reply(0, None, 0, iter(()))
    if status not in (200, 206):
        raise Failure(f"HTTP {status}", status)
    if headers.get("Content-Encoding", "identity").lower() not in ("identity", "", "aws-chunked"):
        raise Failure("the server compresses it, though asked not to", final=True)
    tag = headers.get("ETag", "").removeprefix("W/") or headers.get("Last-Modified")
    if status == 200:
        length = headers.get("Content-Length", "")
        return Reply(int(length) if length.isdecimal() else None, tag, None, chunks)
    if not (found := _CONTENT_RANGE.fullmatch(headers.get("Content-Range", "").strip())):
        raise Failure("the server sent a part without a valid Content-Range", final=True)
    start, stop, length = int(found[1]), int(found[2]) + 1, headers.get("Content-Length", "")
    if length.isdecimal() and int(length) != stop - start:
        raise Failure("the server sent a part whose Content-Range is not its length", final=True)
    return Reply(None if found[3] == "*" else int(found[3]), tag, start, chunks, stop)


def range_headers(wanted: range | None) -> dict[str, str]:
    headers = {"Accept-Encoding": "identity"}
    return headers | ({"Range": f"bytes={wanted.start}-{wanted.stop - 1}"} if wanted else {})


def retrying(
    name: str,
    patience: Patience,
    attempt: Callable[[], Result],
    progress: Callable[[], int] = int,
    verb: str = "read",
) -> Result:
    """Tries with backoff. A try that raises `progress` starts the count of retries afresh."""

    def run() -> Result:
        spent, reached = 0, progress()
        while True:
            try:
                with discreet_logs():
                    return attempt()
            except (WeightLoaderError, CancelledError, MemoryError):
                raise
            except Exception as error:
                failure = error if isinstance(error, Failure) else _unforeseen(error)
            if progress() > reached:
                spent, reached = 0, progress()
            # Raised out here, so that it has no __context__ to give a URL away.
            if failure.final or spent >= patience.retries:
                raise _unavailable(name, verb, failure)
            pause(min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(spent, 8)) * random.uniform(0.5, 1))
            spent += _TIMEOUT_COST if failure.cause == TIMED_OUT else 1

    return interruptibly(run)


def _unforeseen(error: Exception) -> Failure:
    return Failure(getattr(error, "strerror", None) or type(error).__name__, final=True)


def _unavailable(name: str, verb: str, failure: Failure) -> Unavailable:
    if failure.status in (404, 410):
        text = f"{name} is missing ({failure.cause}). Check the URL."
    elif failure.status in (401, 403):
        text = (
            f"{name} cannot be {verb}: access is denied ({failure.cause}). Check the name and the "
            "credentials; a signed URL may have expired."
        )
    elif failure.final:
        text = f"{name} cannot be {verb}: {failure.cause}."
    else:
        text = (
            f"{name} cannot be {verb}: {failure.cause}. Check the address and the connection, or "
            "raise timeout and retries in storage_options."
        )
    error = Unavailable(text)
    error.status, error.cause = failure.status, failure.cause
    return error
