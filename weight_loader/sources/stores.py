"""Objects behind s3://, gs:// and az://, through obstore."""

import io
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import urllib3

from ..errors import CheckpointError, import_extra
from ..waiting import DaemonPool, Result
from . import transport, web
from .remote import RemoteFile
from .store_config import NO_CREDENTIALS, store_arguments
from .transport import CHUNK_BYTES, Failure, Patience, Reply, retrying
from .urls import Url

if TYPE_CHECKING:
    import obstore
else:
    obstore = import_extra("obstore", "remote", "Reading from an object store")

_StoreError = obstore.exceptions.BaseError
# A credential provider's error, or a failed request of obstore's own for a token.
_NOT_SIGNED = r"PyErr \{\s+type: <class '(?:\w+\.)*(\w+)|/oauth2/|latest/api/token|computeMetadata"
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


class StoreFolder:
    remote = True

    def __init__(self, url: Url, options: Mapping[str, Any]) -> None:
        self.patience, self._url, self._options = Patience.of(options), url, options
        self.name, self._arguments = str(url), store_arguments(url, options)
        self.store = self.connect()

    def __reduce__(self) -> tuple[Any, ...]:
        return StoreFolder, (self._url, self._options)  # credentials hold locks

    def connect(self, **more: Any) -> Any:
        url, kinds = self._url, {"s3": "S3Store", "gs": "GCSStore", "az": "AzureStore"}
        try:
            return getattr(obstore.store, kinds[url.scheme])(url.host, **self._arguments | more)
        except (_StoreError, TypeError, ValueError) as error:
            text = str(error)  # not to be shown whole: it can quote a key
        if unknown := re.search(r"key: '(\w+)' is not valid", text):
            raise ValueError(f"storage_options: {url.scheme}:// has no option {unknown[1]!r}")
        lacking = re.search(r"Missing \w+|Account must be specified", text)
        raise CheckpointError(
            f"{url} cannot be reached: the store's settings are incomplete or not valid"
            f"{f' ({lacking[0]})' if lacking else ''}. Check storage_options and the environment."
        )

    def call(
        self, url: Url, deed: str, request: Callable[[Any], Result], once: bool = False
    ) -> Result:
        if not _runtime_is_ours():
            raise _forked(url, deed)
        patience = Patience(retries=0) if once else self.patience
        return retrying(str(url), patience, partial(self._in_its_region, request), verb=deed)

    def _in_its_region(self, request: Callable[[Any], Result]) -> Result:
        signed_for = self._arguments.get("region", "us-east-1")
        try:
            with _translated():
                return request(self.store)
        except Failure as failure:
            if self._url.scheme != "s3" or failure.status not in (301, 400):
                raise
            if (region := self._region()) in (None, signed_for):
                raise
        self.store = self.connect(region=region)
        self._arguments["region"] = region
        with _translated():
            return request(self.store)

    def _region(self) -> str | None:
        """S3 tells anyone, in a header; obstore shows no headers of a refusal."""
        address = self._arguments.get("endpoint", "https://s3.amazonaws.com").rstrip("/")
        if f"//{self._url.host}." not in address:
            address += f"/{self._url.host}"
        options: Any = {"timeout": self.patience.timeout, "retries": 2, "redirect": False}
        with suppress(urllib3.exceptions.HTTPError):
            reply = web.pool_for(address).request("HEAD", address, **options)
            if re.fullmatch(r"[\w-]+", region := reply.headers.get("x-amz-bucket-region", "")):
                return region
        return None

    def listing(self) -> tuple[list[str], list[str]]:
        """The keys of the objects and of the folders directly in it."""
        prefix = self._url.path.strip("/") or None
        found = self.call(self._url, "listed", lambda store: store.list_with_delimiter(prefix))
        # Consoles mark a folder with an empty object of the folder's own name.
        keys = [entry["path"] for entry in found["objects"] if entry["path"] != prefix]
        return keys, list(found["common_prefixes"])

    @cached_property
    def _objects(self) -> list[str]:
        return self.listing()[0]

    def names(self) -> list[str]:
        return sorted(key.rpartition("/")[2] for key in self._objects)

    def file(self, name: str, most: int | None = None) -> RemoteFile:
        return self.open(self._url.child(name), most)

    def open(self, url: Url, most: int | None = None) -> RemoteFile:
        return RemoteFile.open(str(url), partial(self._get, url), self.patience, most)

    @contextmanager
    def _get(self, url: Url, wanted: range | None) -> Iterator[Reply]:
        if not _runtime_is_ours():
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
            if reply.size == 0:
                reply = Reply(0, None, None, 0, iter(()))
        with _translated():
            yield reply

    def _reply(self, url: Url, wanted: range | None) -> Reply:
        options: Any = {"range": (wanted.start, wanted.stop)} if wanted else {}
        result = self._in_its_region(lambda store: store.get(url.path, options=options))
        meta, encoding = result.meta, result.attributes.get("Content-Encoding", "")
        # obstore gives 1970 for a date that was not sent.
        version = meta["e_tag"], str(meta["last_modified"].timestamp() or "")
        if not transport.is_compressed(encoding):
            start = result.range[0] if wanted else None
            return Reply(meta["size"], *version, start, iter(result.stream(0)))
        with _translated():
            body = io.BytesIO(b"" if wanted else result.bytes())
        response = urllib3.HTTPResponse(body, {"Content-Encoding": encoding}, preload_content=False)
        return Reply(None, *version, None, response.stream(CHUNK_BYTES, decode_content=True))

    def _signed(self, url: Url) -> str:
        """For a forked child. Signing needs no runtime, unless obstore must fetch credentials."""
        with DaemonPool(1) as pool, suppress(_StoreError, TimeoutError, ValueError):
            signing = pool.submit(obstore.sign, self.store, "GET", url.path, _SIGNATURE_LIFE)
            return str(signing.result(_SIGNING_SECONDS))
        raise _forked(url, "read")


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except (_StoreError, FileNotFoundError) as error:
        raise _failure(error) from None


def _failure(error: Exception) -> Failure:
    """obstore gives a status only within its text."""
    text = str(error)
    if "NotPartial" in text:
        return Failure("the server ignores Range", 200, final=True)
    if found := re.search(_NOT_SIGNED, text):
        cause = found[1] or "no token"
        is_passing = re.search(r"status(?: code)?: (429|50[023])|Transport|Connect|Timeout", text)
        return Failure(NO_CREDENTIALS.format(cause), final=not is_passing)
    if status := re.search(r"status(?: code)?: (\d{3})", text):
        code = re.search(r"<Code>([A-Za-z]+)</Code>", text)
        # S3 gives up on a slow connection with a 400.
        failure = transport.refusal(408 if "RequestTimeout<" in text else int(status[1]), {})
        failure.cause = f"HTTP {status[1]}" + (f", {code[1]}" if code else "")
        return failure
    if isinstance(error, FileNotFoundError):
        return transport.refusal(404, {})
    if isinstance(error, obstore.exceptions.InvalidPathError):
        return Failure("its key has an empty part, '.', '..' or a control character", final=True)
    if "BareRedirect" in text:
        return Failure("its bucket is in another region; set AWS_REGION", 301, final=True)
    if re.search(r"TimedOut|kind: Timeout", text):
        return Failure(transport.TIMED_OUT, brief=True)
    if "InvalidCertificate" in text:
        return Failure("its certificate is not trusted", final=True)
    if "kind: Connect" in text:
        return Failure("no connection")
    if re.search(r"HttpError|reqwest|hyper", text):
        return Failure(transport.CUT_SHORT)
    return Failure(f"the store's answer was not understood ({type(error).__name__})", brief=True)
