"""Objects behind s3://, gs:// and az://, through obstore."""

import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from ..errors import CheckpointError, import_extra
from .remote import RemoteFile
from .store_config import store_arguments
from .transport import (
    CHUNK_BYTES,
    CUT_SHORT,
    TIMED_OUT,
    Failure,
    Patience,
    Reply,
    Result,
    retrying,
)
from .urls import Url
from .waiting import interruptibly

if TYPE_CHECKING:
    import obstore
else:
    obstore = import_extra("obstore", "remote", "Reading from an object store")

_SIGNING_SECONDS = 3
_SIGNATURE_LIFE = timedelta(minutes=15)

# obstore starts one runtime for good, and its threads do not survive a fork: a child that used it
# would hang. This holds the process that started it.
_runtime_owner: dict[str, int] = {}


def _runtime_is_ours() -> bool:
    return _runtime_owner.setdefault("process", os.getpid()) == os.getpid()


def _forked(name: object, deed: str) -> CheckpointError:
    return CheckpointError(
        f"{name} cannot be {deed} here: this process was forked from one that had used an object "
        "store, whose client does not survive a fork. Start workers with the spawn method."
    )


class Bucket:
    def __init__(self, url: Url, options: Mapping[str, Any], retried: bool = False) -> None:
        """`retried`: obstore retries each request itself, as the parts of an upload need."""
        self.patience = Patience.of(options)
        arguments = store_arguments(url, options)
        if retried and "retry_config" not in options:
            arguments["retry_config"] = {"max_retries": self.patience.retries}
        kinds = {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
        try:
            self.store = getattr(obstore.store, kinds[url.scheme])(url.host, **arguments)
            return
        except (obstore.exceptions.BaseError, TypeError, ValueError) as error:
            text = str(error)  # not to be shown whole: it can quote a key
        if unknown := re.search(r"key: '(\w+)' is not valid", text):
            raise ValueError(f"storage_options: {url.scheme}:// has no option {unknown[1]!r}")
        lacking = re.search(r"Missing \w+|Account must be specified", text)
        raise CheckpointError(
            f"{url} cannot be reached: the store's settings are incomplete or not valid"
            f"{f' ({lacking[0]})' if lacking else ''}. Check storage_options and the environment."
        )

    def call(
        self, url: Url, deed: str, request: Callable[[], Result], once: bool = False
    ) -> Result:
        def attempt() -> Result:
            with _translated():
                return request()

        if not _runtime_is_ours():
            raise _forked(url, deed)
        return retrying(
            str(url), Patience(retries=0) if once else self.patience, attempt, verb=deed
        )

    def listing(self, url: Url) -> tuple[list[str], list[str]]:
        """The keys of the objects and of the folders directly under a URL."""
        prefix = url.path.strip("/") or None
        found = self.call(url, "listed", lambda: obstore.list_with_delimiter(self.store, prefix))
        # Consoles mark a folder with an empty object of the folder's own name.
        keys = [entry["path"] for entry in found["objects"] if entry["path"] != prefix]
        return keys, list(found["common_prefixes"])

    def open(self, url: Url, most: int | None = None) -> RemoteFile:
        return RemoteFile.open(str(url), partial(self._get, url), self.patience, most)

    @contextmanager
    def _get(self, url: Url, wanted: range | None) -> Iterator[Reply]:
        if not _runtime_is_ours():
            from . import web

            with web.get(self._signed(url), {}, self.patience.timeout, wanted) as reply:
                yield reply
            return
        try:
            reply = self._reply(url, wanted)
        except Failure as failure:
            if failure.status not in (200, 416):
                raise
            # Range was ignored, or the object is shorter than the range.
            reply = self._reply(url, None)
            if not reply.size:
                reply = Reply(0, reply.tag, 0, iter(()))
        with _translated():
            yield reply

    def _reply(self, url: Url, wanted: range | None) -> Reply:
        options: Any = {"range": (wanted.start, wanted.stop)} if wanted else {}
        with _translated():
            result = obstore.get(self.store, url.path, options=options)
        meta, start = result.meta, result.range[0] if wanted else None
        tag = (meta["e_tag"] or "").removeprefix("W/") or str(meta["last_modified"])
        return Reply(meta["size"], tag, start, iter(result.stream(CHUNK_BYTES)))

    def _signed(self, url: Url) -> str:
        """For a forked child. Signing needs no runtime, unless credentials must be fetched."""
        try:
            sign = partial(obstore.sign, self.store, "GET", url.path, _SIGNATURE_LIFE)
            return str(interruptibly(sign, _SIGNING_SECONDS))
        except (obstore.exceptions.BaseError, TimeoutError, ValueError):
            pass
        raise _forked(url, "read")


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (obstore.exceptions.BaseError, FileNotFoundError) as error:
        raise _failure(error) from None


def _failure(error: Exception) -> Failure:
    """obstore gives a status only within its text."""
    text = str(error)
    if "NotPartial" in text:
        return Failure("the server ignores Range", 200)
    if re.search(r"latest/(api/token|meta-data)|computeMetadata|identity/oauth2", text):
        return Failure(
            "no credentials were found. Set the store's variables or pass storage_options; a "
            'public bucket needs {"skip_signature": True}',
            final=not re.search(r"status(?: code)?: (429|50[023])", text),  # it may be busy
        )
    if status := re.search(r"status(?: code)?: (\d{3})", text):
        code = re.search(r"<Code>([A-Za-z]+)</Code>", text)
        # S3 gives up on a slow connection with a 400.
        number = 408 if code and code[1] == "RequestTimeout" else int(status[1])
        return Failure(f"HTTP {status[1]}" + (f", {code[1]}" if code else ""), number)
    if isinstance(error, FileNotFoundError):
        return Failure("HTTP 404", 404)
    if isinstance(error, obstore.exceptions.InvalidPathError):
        return Failure("its key has an empty part, '.', '..' or a control character", final=True)
    if "BareRedirect" in text:
        return Failure("its bucket is in another region; set AWS_REGION", final=True)
    if re.search(r"TimedOut|kind: Timeout", text):
        return Failure(TIMED_OUT)
    if "InvalidCertificate" in text:
        return Failure("its certificate is not trusted", final=True)
    if "kind: Connect" in text:
        return Failure("no connection")
    if re.search(r"HttpError|reqwest|hyper", text):
        return Failure(CUT_SHORT)
    return Failure(f"the store's answer was not understood ({type(error).__name__})", final=True)


@dataclass(frozen=True, eq=False)
class StoreFolder:
    url: Url
    bucket: Bucket = field(repr=False)
    remote = True

    @property
    def name(self) -> str:
        return str(self.url)

    def names(self) -> list[str]:
        return list(self._names)

    @cached_property
    def _names(self) -> list[str]:
        return sorted(key.rpartition("/")[2] for key in self.bucket.listing(self.url)[0])

    def file(self, name: str, most: int | None = None) -> RemoteFile:
        return self.bucket.open(self.url.child(name), most)
