"""URLs, parted into what may be shown and what is secret."""

import logging
import os
import re
import threading
from dataclasses import dataclass, field, replace
from urllib.parse import quote, unquote

from ..waiting import DaemonThread

WEB_SCHEMES = ("https", "http")
STORE_SCHEMES = ("s3", "gs", "az")

# One slash too, which is what pathlib leaves of two.
_START = re.compile(r"([a-z][a-z0-9+.-]*)://|(https?|s3|gs|az):/", re.IGNORECASE)
_REST = re.compile(r"(?:([^/?#]*)@)?([\w.-]+(?::\d+)?|\[[\da-fA-F:.]+\](?::\d+)?)(/.*)?", re.DOTALL)


@dataclass(frozen=True)
class Url:
    scheme: str
    host: str  # or bucket
    path: str  # as it was written, without its first slash
    query: str = field(default="", repr=False)
    userinfo: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host}/{self.path}".rstrip("/")

    @property
    def is_web(self) -> bool:
        return self.scheme in WEB_SCHEMES

    def child(self, name: str) -> "Url":
        name = "/".join(part for part in name.split("/") if part != ".")
        folder = self.path.rstrip("/") + "/" if self.path else ""
        return replace(self, path=folder + (quote(name) if self.is_web else name))

    def split(self) -> tuple["Url", str]:
        """Its folder, and its name in that folder."""
        folder, _, name = self.path.rpartition("/")
        return replace(self, path=folder), unquote(name) if self.is_web else name


def is_url(source: str | os.PathLike[str]) -> bool:
    return bool(_START.match(os.fsdecode(source)))


def parse_url(source: str | os.PathLike[str]) -> Url:
    text = os.fsdecode(source)
    start = _START.match(text)
    scheme = (start[1] or start[2]).lower() if start else ""
    if not start or scheme not in WEB_SCHEMES + STORE_SCHEMES:
        raise ValueError(
            f"{scheme}:// is not supported; a URL starts with https://, http://, s3://, gs:// or az://"
        )
    rest = text[start.end() :]
    # In a store, "#" is an ordinary character of a key.
    rest, _, query = (rest.partition("#")[0] if scheme in WEB_SCHEMES else rest).partition("?")
    if not (parts := _REST.fullmatch(rest)):
        raise ValueError(
            f"the {scheme}:// URL has no valid host or bucket (it is not shown, as it may hold a "
            "credential); in a password, write / ? # as %2F %3F %23"
        )
    return Url(scheme, parts[2], (parts[3] or "")[1:], query, parts[1] or "")


def shown(source: str | os.PathLike[str]) -> str:
    """Any source, fit for a message or a log."""
    if not is_url(source) or os.fsdecode(source).startswith("hf://"):
        return os.fsdecode(source)
    try:
        return str(parse_url(source))
    except ValueError:
        return os.fsdecode(source).partition(":")[0] + "://…"


def _redact(record: logging.LogRecord) -> bool:
    """The HTTP libraries log each URL whole. All our requests are made on our own threads."""
    if isinstance(threading.current_thread(), DaemonThread):
        record.msg, record.args = re.sub(r"\?\S+|(?<=://)[^/\s]*@", "", record.getMessage()), ()
        record.exc_info = None
    return True


# A filter does not reach a logger's children.
for _logger in (
    *("urllib3.connection", "urllib3.connectionpool", "urllib3.response", "urllib3.util.retry"),
    *("httpx", "httpx2", "httpcore.http11", "httpcore2.http11"),
    *("huggingface_hub.file_download", "huggingface_hub.utils._http"),
):
    logging.getLogger(_logger).addFilter(_redact)
