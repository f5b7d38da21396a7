"""Files behind https:// and http://.

Through urllib3 and not obstore, which refuses a server that ignores Range or sends no length, and
which stops working in a forked child.
"""

import base64
import functools
import os
import re
import ssl
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urljoin, urlsplit

from ..errors import format_names, import_extra
from .remote import RemoteFile
from .transport import (
    CHUNK_BYTES,
    CUT_SHORT,
    TIMED_OUT,
    WEB_OPTIONS,
    Failure,
    Patience,
    Reply,
    Unavailable,
    http_reply,
    range_headers,
)
from .urls import Url
from .waiting import concurrently

if TYPE_CHECKING:
    import urllib3
else:
    urllib3 = import_extra("urllib3", "remote", "Reading from a URL")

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
    *("config.json", "generation_config.json", "preprocessor_config.json", "model_index.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "spm.model"),
    *("vocab.json", "vocab.txt", "merges.txt", "chat_template.jinja"),
)


@dataclass(frozen=True, eq=False)
class WebFolder:
    url: Url
    options: Mapping[str, Any] = field(repr=False)
    # The URL that the user gave, by its name. A signature covers the path exactly as it is spelt.
    given: Mapping[str, Url] = field(default_factory=dict)
    _opened: dict[str, RemoteFile] = field(default_factory=dict, repr=False)
    remote = True

    def __post_init__(self) -> None:
        if unknown := [str(key) for key in self.options if key not in WEB_OPTIONS]:
            raise ValueError(
                f"storage_options has {format_names(unknown)}, but over HTTP the keys are "
                f"{format_names(WEB_OPTIONS)}"
            )

    @property
    def name(self) -> str:
        return str(self.url)

    def names(self) -> list[str]:
        return list(self._names)

    @functools.cached_property
    def _names(self) -> list[str]:
        names = sorted({*_STANDARD_NAMES, *self.given})
        found = concurrently(self._exists, names)
        return [name for name, exists in zip(names, found, strict=True) if exists]

    def _exists(self, name: str) -> bool:
        try:
            # Some servers answer every unknown path with a page.
            return not _PAGE.match(self.file(name).start)
        except Unavailable as error:
            if error.refused:
                return False
            raise

    def file(self, name: str, most: int | None = None) -> RemoteFile:
        if name not in self._opened:
            url = self.given.get(name) or self.url.child(name)
            patience = Patience.of(self.options)
            address = f"{url.scheme}://{url.host}/{url.path}" + (url.query and f"?{url.query}")
            headers = _basic("Authorization", url.userinfo) | dict(self.options.get("headers", {}))
            request = functools.partial(get, address, headers, patience.timeout)
            self._opened[name] = RemoteFile.open(str(url), request, patience, most)
        return self._opened[name]


def _basic(header: str, userinfo: str) -> dict[str, str]:
    pair = unquote(userinfo if ":" in userinfo else userinfo + ":")
    return {header: "Basic " + base64.b64encode(pair.encode()).decode()} if userinfo else {}


@functools.lru_cache(maxsize=8)
def _pool(proxy: str | None, _process: int) -> urllib3.PoolManager:
    """One for each process: a forked child must not use its parent's connections."""
    if proxy is None:
        return urllib3.PoolManager(maxsize=_MOST_IDLE_CONNECTIONS)
    parts = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    headers = _basic("Proxy-Authorization", parts.auth or "")
    return urllib3.ProxyManager(parts.url, proxy_headers=headers, maxsize=_MOST_IDLE_CONNECTIONS)


def _pool_for(address: str) -> urllib3.PoolManager:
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
        for _ in range(_MOST_REDIRECTS):
            response = _pool_for(address).request(
                "GET",
                address,
                headers={**headers, **range_headers(wanted)},
                timeout=timeout,
                retries=False,
                redirect=False,
                preload_content=False,
            )
            try:
                if not (location := response.get_redirect_location()):
                    chunks = response.stream(CHUNK_BYTES, decode_content=False)
                    yield http_reply(response.status, response.headers, chunks)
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


def _finish(response: "urllib3.BaseHTTPResponse") -> None:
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
        return Failure(TIMED_OUT)
    if isinstance(error, errors.ProxyError):
        return Failure("the proxy failed")
    if error.args and isinstance(cause := error.args[0], ssl.SSLCertVerificationError):
        advice = "SSL_CERT_FILE names the authorities to trust"
        return Failure(f"its certificate failed ({cause.verify_message}); {advice}", final=True)
    if isinstance(error, errors.LocationValueError):
        return Failure("its URL, or one that it redirects to, is not valid", final=True)
    return Failure("TLS failed" if isinstance(error, errors.SSLError) else CUT_SHORT)
