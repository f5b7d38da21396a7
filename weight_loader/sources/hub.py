"""Models on the Hugging Face hub. Headers come by range; a shard is fetched when it is needed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ..catalog import File
from ..errors import CheckpointError, changed
from .folder import Folder
from .hub_cache import CachedFolder, blob_of, cached_snapshot, keep_header
from .local import LocalFile
from .remote import RemoteFile
from .transport import (
    CUT_SHORT,
    TIMED_OUT,
    Failure,
    Patience,
    Reply,
    Unavailable,
    http_reply,
    range_headers,
    retrying,
)
from .urls import discreet_logs

# Configs, indexes and tokenizers are read whole, so they go to the cache at once.
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".metadata")
_READING = Patience(timeout=30)
# With a copy in the cache to fall back on, a hub that is down must not hold up a start.
_LISTING, _LISTING_IF_CACHED = Patience(timeout=15, retries=3), Patience(timeout=5, retries=0)
_HEADER_OFFSET = 8
_LOGIN = "a private or gated model needs `hf auth login`"


def open_repository(repo_id: str, revision: str | None) -> Folder:
    snapshot = cached_snapshot(repo_id, revision)
    try:
        patience = _LISTING_IF_CACHED if snapshot else _LISTING
        blobs = retrying(repo_id, patience, partial(_list, repo_id, revision, patience.timeout))
        return HubFolder(repo_id, revision, blobs, snapshot)
    except Unavailable as error:
        # A model that was removed, or closed to this user, is still theirs to load from the cache.
        if snapshot:
            return CachedFolder(str(snapshot))
        cause = error.cause
    at = f" at revision {revision!r}" if revision else ""
    raise CheckpointError(
        f"{repo_id} is not a file or folder here, and the Hugging Face hub gave no such model{at}: "
        f"{cause}. Check the name and the connection; {_LOGIN}."
    )


def _list(repo_id: str, revision: str | None, timeout: float) -> dict[str, str | None]:
    """Each file's hash. Not by `list_repo_tree`, which has no timeout and retries for long."""
    tree = f"{hub.constants.ENDPOINT}/api/models/{repo_id}/tree/{quote(revision or 'main', '')}"
    url: str | None = f"{tree}?recursive=true&expand=false"
    blobs = {}
    while url:
        with _translated():
            response = hub.get_session().get(url, headers=build_hf_headers(), timeout=timeout)
        if response.status_code != 200:
            raise Failure(f"HTTP {response.status_code}", response.status_code)
        for entry in response.json():
            if entry["type"] == "file":
                blobs[entry["path"]] = (entry.get("lfs") or entry).get("oid")
        url = response.links.get("next", {}).get("url")
    return blobs


@contextmanager
def _translated() -> Iterator[None]:
    """By the names of the classes: the hub's HTTP library changes between its releases."""
    try:
        yield
    except Exception as error:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if "OfflineModeIsEnabled" in kinds:
            raise Failure("HF_HUB_OFFLINE is set", final=True) from None
        if "TimeoutException" in kinds:
            raise Failure(TIMED_OUT) from None
        if "TransportError" in kinds:
            raise Failure("no connection" if "ConnectError" in kinds else CUT_SHORT) from None
        raise


class HubFolder:
    """A branch can move between two requests, and files of two commits must never be mixed.

    A cached file is taken with no request if its hash is the listed one. Every fetched file must
    come from one commit, and must agree with the listing too once a cached file has been taken.
    """

    remote = True

    def __init__(
        self, name: str, revision: str | None, blobs: dict[str, str | None], snapshot: Path | None
    ) -> None:
        self.name, self._revision, self._blobs, self._snapshot = name, revision, blobs, snapshot
        self._first: dict[str, str] = {}
        self._reused: set[str] = set()
        self._listing_is_stale = False
        self._absent: dict[str, HubFile] = {}

    def names(self) -> list[str]:
        return sorted(path for path in self._blobs if "/" not in path)

    def file(self, name: str) -> File:
        if name not in self._blobs:
            raise CheckpointError(f"{self.name}/{name} is missing from the repository.")
        snapshot, listed = self._snapshot, self._blobs[name]
        cached = str(snapshot / name) if snapshot and (snapshot / name).is_file() else None
        if cached and listed and blob_of(cached) == listed and not self._listing_is_stale:
            self._reused.add(name)
            return LocalFile.at(cached)
        remote = RemoteFile.open(f"{self.name}/{name}", partial(self._get, name), _READING)
        # A cache without links does not tell its hashes, but the commit serves as well.
        if cached and snapshot and self._first.get("commit") == snapshot.name:
            return LocalFile.at(cached)
        if name.endswith(_SMALL_FILES):
            return self.download(name)
        file = self._absent[name] = HubFile(self, name, remote, bytearray(remote.start))
        return file

    @contextmanager
    def _get(self, name: str, wanted: range | None) -> Iterator[Reply]:
        url = hub.hf_hub_url(self.name, name, revision=self._revision)
        headers = build_hf_headers() | range_headers(wanted)
        session = hub.get_session()
        with (
            _translated(),
            session.stream("GET", url, headers=headers, timeout=_READING.timeout) as response,
        ):
            if response.status_code in (401, 403):
                raise CheckpointError(
                    f"{self.name}/{name} cannot be read: access is denied (HTTP "
                    f"{response.status_code}). Accept its terms on the hub; {_LOGIN}."
                )
            reply = http_reply(response.status_code, response.headers, response.iter_raw())
            for hop in (*response.history, response):
                if commit := hop.headers.get("X-Repo-Commit"):
                    self._check(name, commit, None)
            yield reply

    def download(self, name: str) -> LocalFile:
        path = self._download(name)
        commit = os.path.basename(path[: -len(name) - 1])
        self._check(name, commit, blob_of(path))
        if self._snapshot and self._snapshot.name != commit:
            # The cache now follows a newer commit. Link the reused files to it, for offline use.
            self._snapshot = Path(path[: -len(name) - 1])
            for reused in list(self._reused):
                self._check(reused, None, blob_of(self._download(reused)))
        return LocalFile.at(path)

    def keep_headers(self, fetched: str) -> None:
        """Once one shard is cached, the others' headers let the model be opened offline."""
        absent, self._absent = self._absent, {}
        for name, file in absent.items():
            if name != fetched:
                keep_header(self._first["commit"], name, file.size, file.header)

    def _download(self, name: str) -> str:
        try:
            with discreet_logs():
                return str(hub.hf_hub_download(self.name, name, revision=self._revision))
        except Exception as error:
            # Not its text, which can hold a signed URL.
            status = getattr(getattr(error, "response", None), "status_code", None)
            cause = f"HTTP {status}" if status else getattr(error, "strerror", None)
            cause = cause or type(error).__name__
        raise CheckpointError(
            f"{self.name}/{name} could not be fetched from the Hugging Face hub: {cause}. Check "
            f"the connection and the disk; {_LOGIN}."
        )

    def _check(self, name: str, commit: str | None, blob: str | None) -> None:
        if blob and blob != self._blobs[name]:
            self._listing_is_stale = True
        moved = commit and self._first.setdefault("commit", commit) != commit
        if moved or (self._listing_is_stale and self._reused):
            raise CheckpointError(
                f"{self.name}/{name} changed on the hub after the checkpoint was opened. Open it "
                "again, or pin a commit with revision=."
            )


@dataclass(frozen=True, eq=False)
class HubFile:
    """A file that is not in the cache yet."""

    folder: HubFolder
    path: str
    remote: RemoteFile
    header: bytearray = field(repr=False)  # what has been read of it, from its start on
    _fetched: list[LocalFile] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.remote.name

    @property
    def size(self) -> int:
        return self.remote.size

    def prepare(self) -> LocalFile:
        if not self._fetched:
            # Finds a moved branch before gigabytes are fetched, and a hub that has stalled within
            # our own timeout: HF_HUB_ETAG_TIMEOUT, which the download obeys, can be huge.
            self.remote.prepare()
            local = self.folder.download(self.path)
            if local.size != self.size:
                raise changed(local.name)
            self._fetched.append(local)
            self.folder.keep_headers(self.path)
        return self._fetched[0].prepare()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        (self._fetched[0] if self._fetched else self.remote).read_into(offset, buffer)
        if self.path.endswith(".safetensors") and offset == _HEADER_OFFSET:
            self.header[offset : offset + buffer.nbytes] = buffer
