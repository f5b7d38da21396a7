"""Files behind https:// and http://.

Through urllib3 and not obstore, which refuses a server that ignores Range or sends no length, and
which stops working in a forked child.
"""

import functools
import itertools
import os
import queue
import re
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import urllib3

from ..errors import format_names
from ..waiting import concurrently
from . import transport
from .remote import RemoteFile
from .transport import WEB_OPTIONS, Failure, Patience, Reply, Unavailable
from .urls import Url

_MOST_REDIRECTS = 10
_MOST_IDLE_CONNECTIONS = 256
_LONGEST_DRAINED_BYTES = 1 << 16
_PAGE = re.compile(rb"\s*<(!doctype|html)", re.IGNORECASE)

# HTTP cannot list a folder, so these are asked for one by one.
_STANDARD_NAMES = (
    *("model.safetensors.index.json", "model.safetensors", "consolidated.safetensors"),
    *("pytorch_model.bin.index.json", "pytorch_model.bin", ".metadata"),
    *("diffusion_pytorch_model.safetensors.index.json", "diffusion_pytorch_model.safetensors"),
    *("model.keras", "model.weights.h5", "model.weights.json", "checkpoint", "saved_model.pb"),
    *("adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
    *("config.json", "generation_config.json", "preprocessor_config.json", "model_index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
)


class WebFolder:
    remote = True

    def __init__(self, url: Url, options: Mapping[str, Any], given: Mapping[str, Url]) -> None:
        """`given` has the user's own URL by its name: a signature covers a path as it is spelt."""
        if unknown := [str(key) for key in options if key not in WEB_OPTIONS]:
            raise ValueError(
                f"storage_options has {format_names(unknown)}, but over HTTP the keys are "
                f"{format_names(WEB_OPTIONS)}"
            )
        self.name, self._url, self._given = str(url), url, given
        self._headers = _basic("basic_auth", url.userinfo) | dict(options.get("headers", {}))
        self._patience = Patience.of(options)
        self._opened: dict[str, RemoteFile] = {}

    def names(self) -> list[str]:
        return list(self._names)

    @functools.cached_property
    def _names(self) -> list[str]:
        names = sorted({*_STANDARD_NAMES, *self._given})
        found = concurrently(self._exists, names)
        return [name for name, exists in zip(names, found, strict=True) if exists]

    def _exists(self, name: str) -> bool:
        try:
            # Some servers answer every unknown path with a page.
            return not _PAGE.match(self.file(name).start)
        except Unavailable as error:
            # Without the right to list, S3 says 403 for 404.
            if error.status in (400, 401, 403, 404, 410):
                return False
            raise

    def file(self, name: str, most: int | None = None) -> RemoteFile:
        if name not in self._opened:
            url = self._given.get(name) or self._url.child(name)
            address = f"{url.scheme}://{url.host}/{url.path}" + (url.query and f"?{url.query}")
            request = functools.partial(get, address, self._headers, self._patience.timeout)
            self._opened[name] = RemoteFile.open(str(url), request, self._patience, most)
        return self._opened[name]


def _basic(kind: str, userinfo: str | None) -> dict[str, str]:
    pair = userinfo and unquote(userinfo if ":" in userinfo else userinfo + ":", "latin-1")
    return urllib3.make_headers(**{kind: pair or None})  # type: ignore[arg-type]


class _OpenFirst(queue.LifoQueue[Any]):
    """A server that limits connections counts our idle ones, so those are used before a new one."""

    def _put(self, item: Any) -> None:
        self.queue.insert(len(self.queue) if item and not item.is_closed else 0, item)


@functools.lru_cache(maxsize=8)
def _pool(proxy: str | None, _process: int) -> urllib3.PoolManager:
    """One for each process: a forked child must not use its parent's connections."""
    pool = urllib3.PoolManager(maxsize=_MOST_IDLE_CONNECTIONS)
    if proxy is not None:
        parts = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = _basic("proxy_basic_auth", parts.auth)
        pool = urllib3.ProxyManager(parts.url, proxy_headers=headers, **pool.connection_pool_kw)
    pool.pool_classes_by_scheme = {
        scheme: type(kind.__name__, (kind,), {"QueueCls": _OpenFirst})
        for scheme, kind in pool.pool_classes_by_scheme.items()
    }
    return pool


def pool_for(address: str) -> urllib3.PoolManager:
    parts = urlsplit(address)
    proxy = urllib.request.getproxies().get(parts.scheme)
    return _pool(
        None if proxy and urllib.request.proxy_bypass(parts.netloc) else proxy, os.getpid()
    )


@contextmanager
def get(
    address: str, headers: Mapping[str, str], timeout: float, wanted: range | None
) -> Iterator[Reply]:
    try:
        for hop in range(_MOST_REDIRECTS):
            response = pool_for(address).request(
                "GET",
                address,
                headers={**headers, **transport.range_headers(wanted)},
                timeout=timeout,
                retries=False,
                redirect=False,
                preload_content=False,
            )
            try:
                if not (location := response.get_redirect_location()):
                    if response.status not in transport.ANSWERS:
                        raise transport.refusal(response.status, response.headers, hop > 0)
                    chunks = _body(response)
                    yield transport.http_reply(response.status, response.headers, chunks)
                    return
            finally:
                _finish(response)
            before, address = urlsplit(address), urljoin(address, location)
            if before.scheme == "https" and urlsplit(address).scheme != "https":
                raise Failure("the server redirects from https to an insecure URL", final=True)
            if urlsplit(address)[:2] != before[:2]:
                headers = {}  # they are for the host that the user named
    except urllib3.exceptions.HTTPError as error:
        raise _failure(error) from None
    raise Failure("the server redirects without end", final=True)


def _body(response: urllib3.BaseHTTPResponse) -> Iterator[bytes]:
    if transport.is_compressed(response.headers.get("Content-Encoding")):
        return response.stream(transport.CHUNK_BYTES, decode_content=True)
    chunks = response.stream(transport.CHUNK_BYTES, decode_content=False)
    # http.client takes a head that was cut for a whole one. Only a body tells that it is.
    first = next(chunks, b"")
    if not first and response.length_remaining is None and response.status < 400:
        raise Failure(transport.CUT_SHORT)
    return itertools.chain([first], chunks)


def _finish(response: urllib3.BaseHTTPResponse) -> None:
    """Keeps the connection for the next request, unless much of the body is still to come."""
    left = response.length_remaining
    if response.status >= 300 and left is not None and left <= _LONGEST_DRAINED_BYTES:
        response.drain_conn()
    response.close()
    response.release_conn()


def _failure(error: Exception) -> Failure:
    errors = urllib3.exceptions
    if isinstance(error, errors.NameResolutionError):
        return Failure("its host name does not resolve")
    if isinstance(error, errors.NewConnectionError):
        return Failure(f"no connection ({getattr(error.__cause__, 'strerror', 'refused')})")
    if isinstance(error, errors.TimeoutError):
        return Failure(transport.TIMED_OUT, brief=True)
    if isinstance(error, errors.ProxyError):
        return Failure("the proxy failed")
    if error.args and isinstance(cause := error.args[0], ssl.SSLCertVerificationError):
        advice = "SSL_CERT_FILE names the authorities to trust"
        return Failure(f"its certificate failed ({cause.verify_message}); {advice}", final=True)
    if isinstance(error, errors.LocationValueError):
        return Failure("its URL, or one that it redirects to, is not valid", final=True)
    return Failure("TLS failed" if isinstance(error, errors.SSLError) else transport.CUT_SHORT)
