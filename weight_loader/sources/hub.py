"""Models on the Hugging Face hub. Headers come by range; a shard is fetched when it is needed.

A revision is resolved to a commit once, and every file is asked for at that commit.
"""

import logging
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers, parse_ratelimit_headers, tqdm  # type: ignore[attr-defined]

from ..catalog import File
from ..errors import CheckpointError, changed, suggest
from ..waiting import concurrently, pause
from . import transport
from .folder import Location, read_bytes
from .local import LocalFile, LocalFolder
from .remote import RemoteFile
from .transport import Failure, Patience, Reply, Unavailable, retrying

# Configs, indexes and tokenizers are read whole, so they go to the cache at once.
_SMALL_FILES = (".json", ".txt", ".model", ".jinja", ".metadata")
_WEIGHTS = re.compile(r"\.(safetensors|bin|pth?|ckpt|h5|hdf5|keras|distcp|data-[\dof-]+)$")
_INDEX = ".safetensors.index.json"
_HEADERS, _SIZE_BYTES, _MOST_KEPT_BYTES = ("weight-loader", "headers"), 8, 16 << 20
_LOGIN = "a private or gated model needs `hf auth login`, and its terms accepted on the hub"
_log = logging.getLogger(__name__)

Token = str | bool | None  # as huggingface_hub takes it


def locate(repo_id: str, path: str, revision: str | None, token: Token = None) -> Location:
    """`path` names a subfolder or a file of the repository, or is empty."""
    # What `resolve_revision` returns reads as its branch, and carries the commit.
    revision = getattr(revision, "resolved", revision) or "main"
    snapshot = _snapshot(repo_id, revision)
    cached = frozenset(LocalFolder(str(snapshot)).names_under("") if snapshot else ())
    has_spare = bool(_weights_at(path, cached))
    # With weights in the cache to fall back on, a hub that is down must not hold up a start.
    patience = Patience(timeout=5, retries=0) if has_spare else Patience()
    try:
        commit, files = retrying(
            repo_id, patience, partial(_list, repo_id, revision, patience, token)
        )
        branch = None if snapshot and snapshot.name == commit else revision
        folder = HubFolder(
            repo_id, commit, files, _snapshot(repo_id, commit), branch, has_spare, token=token
        )
        if has_spare and branch and (weights := _weights_at(path, files)):
            folder.open_remote(min(weights))  # anyone may list a gated model
    except Unavailable as error:
        if snapshot is None:
            at = "" if revision == "main" else f" at revision {revision!r}"
            raise CheckpointError(
                f"{posixpath.join(repo_id, path).rstrip('/')} is not a file or folder here, and "
                f"the Hugging Face hub gave no such model{at}: {error.cause}. Check the name and "
                f"the connection; {_LOGIN}."
            ) from None
        # A model that was removed, or closed to this user, is still theirs to load from the cache.
        if not hub.constants.HF_HUB_OFFLINE:
            _log.warning("%s is read from the cache: the hub failed (%s).", repo_id, error.cause)
        folder = HubFolder(repo_id, snapshot.name, cached, snapshot, remote=False, token=token)
    if not path or any(name.startswith(f"{path}/") for name in folder.files):
        return Location(replace(folder, subfolder=path))
    return Location(replace(folder, subfolder=posixpath.dirname(path)), posixpath.basename(path))


def _snapshot(repo_id: str, revision: str) -> Path | None:
    with suppress(OSError, ValueError):
        options: Any = {"local_files_only": True, "ignore_patterns": "*"}  # a part of it will do
        return Path(hub.snapshot_download(repo_id, revision=revision, **options))
    return None


def _weights_at(path: str, files: frozenset[str]) -> list[str]:
    """None of those that would be misread without a file that is not among these."""
    beside = {name for name in files if path in (name, posixpath.dirname(name))}
    lacks_index = not any(name.endswith(".index.json") for name in beside)
    lacks_config = not any(name.endswith("adapter_config.json") for name in files)
    return [
        name
        for name in filter(_WEIGHTS.search, beside)
        if not (("-of-" in name and lacks_index) or ("adapter_model." in name and lacks_config))
    ]


def _list(
    repo_id: str, revision: str, patience: Patience, token: Token
) -> tuple[str, frozenset[str]]:
    with _translated():
        info = hub.HfApi(token=token).model_info(
            repo_id, revision=revision, timeout=patience.timeout
        )
    if not re.fullmatch(r"[0-9a-f]{40}", info.sha or ""):  # it becomes part of paths
        raise Failure("its answer names no commit", final=True)
    return str(info.sha), frozenset(file.rfilename for file in info.siblings or ())


@contextmanager
def _translated() -> Iterator[None]:
    """By the names of the classes: the hub's HTTP library changes between its releases."""
    try:
        yield
    except Exception as raised:
        # The hub's client raises this when its own retries are spent.
        spent = isinstance(raised, hub.errors.LocalEntryNotFoundError)
        error = (spent and raised.__cause__) or raised
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if (response := getattr(error, "response", None)) is not None:
            failure = _refusal(response)
        elif "OfflineModeIsEnabled" in kinds:
            failure = Failure("HF_HUB_OFFLINE is set", final=True)
        elif "TimeoutException" in kinds:
            failure = Failure(transport.TIMED_OUT, brief=True)
        # When one download cannot connect, the client closes the session under the others.
        elif "TransportError" in kinds or "has been closed" in str(error):
            failure = Failure("no connection" if "ConnectError" in kinds else transport.CUT_SHORT)
        else:
            raise
        failure.final |= spent
        raise failure from None


def _refusal(response: Any) -> Failure:
    status, headers = response.status_code, response.headers
    failure = transport.refusal(status, headers, status != 401 and "X-Error-Code" not in headers)
    if status == 429 and (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        failure.retry_after = str(limit.reset_in_seconds + 1)
    return failure


class _Abandonable(tqdm):
    """A download's progress bar is the one place where it can be stopped."""

    def update(self, n: float | None = 1) -> Any:
        pause()
        return super().update(n)


@dataclass(frozen=True, eq=False)
class HubFolder:
    repo_id: str
    commit: str
    files: frozenset[str] = field(repr=False)
    snapshot: Path | None
    branch: str | None = None  # if the cache has it at another commit, or not at all
    has_spare: bool = False  # whether that other commit has its weights in the cache
    remote: bool = True  # False if the hub gave no listing, so that `files` are the cached ones
    subfolder: str = ""
    token: Token = field(default=None, repr=False)
    warned: set[str] = field(default_factory=set)
    opened: dict[str, File] = field(default_factory=dict, repr=False)
    patience: Patience = field(default_factory=partial(Patience, timeout=30))

    @property
    def name(self) -> str:
        return f"{self.repo_id if self.remote else self.snapshot}/{self.subfolder}".rstrip("/")

    def names(self) -> list[str]:
        parts = map(posixpath.split, self.files)
        return sorted(name for folder, name in parts if folder == self.subfolder)

    def file(self, name: str) -> File:
        path = posixpath.normpath(posixpath.join(self.subfolder, name))
        if (self.remote and path not in self.files) or path.startswith(("../", "/")):
            known = [*filter(None, map(posixpath.dirname, self.files)), *self.files]
            raise CheckpointError(
                f"{self.name}/{name} is missing from the repository. {suggest(path, sorted(known))}"
            )
        if not (path.endswith(_INDEX) and self.remote):
            return self._open(path)
        # While an index comes, so do the headers of the shards that are named after it.
        shard = re.compile(re.escape(path.removesuffix(_INDEX)) + r"-\d+-of-\d+\.safetensors")
        return concurrently(self._open, [path, *filter(shard.fullmatch, self.files)])[0]

    def _open(self, path: str) -> File:
        if self.snapshot and os.path.isfile(self.snapshot / path):
            return self._cached(self.snapshot, path)
        if path.endswith(_SMALL_FILES):
            return self.download(path)
        if path not in self.opened:
            with self._explained(path):
                self.opened[path] = HubFile(self, path, self._with_header(path))
        return self.opened[path]

    def _with_header(self, path: str) -> RemoteFile:
        """Headers are kept, so that a model opens offline when only other shards are cached."""
        kept = Path(hub.constants.HF_ASSETS_CACHE, *_HEADERS, self.commit, quote(path, ""))
        with suppress(OSError):
            if not self.remote and (data := kept.read_bytes()):
                name, get = f"{self.repo_id}/{path}", partial(self._get, path)
                size = int.from_bytes(data[:_SIZE_BYTES], "little")
                return RemoteFile(name, get, self.patience, size, data[_SIZE_BYTES:])
        file = self.open_remote(path)
        end = _SIZE_BYTES + int.from_bytes(file.start[:_SIZE_BYTES], "little")
        if path.endswith(".safetensors") and end <= min(file.size, _MOST_KEPT_BYTES):
            file.start = bytes(read_bytes(file, 0, max(end, len(file.start))))
            _try_writing(kept, file.size.to_bytes(_SIZE_BYTES, "little") + file.start)
        return file

    def open_remote(self, path: str) -> RemoteFile:
        return RemoteFile.open(f"{self.repo_id}/{path}", partial(self._get, path), self.patience)

    @contextmanager
    def _get(self, path: str, wanted: range | None) -> Iterator[Reply]:
        url = hub.hf_hub_url(self.repo_id, path, revision=self.commit)
        headers = build_hf_headers(token=self.token) | transport.range_headers(wanted)
        request = hub.get_session().stream(
            "GET", url, headers=headers, timeout=self.patience.timeout
        )
        with _translated(), request as response:
            for hop in (*response.history, response):
                self._check(path, hop.headers.get("X-Repo-Commit", self.commit))
            if response.status_code not in transport.ANSWERS:
                raise _refusal(response)
            yield transport.http_reply(
                response.status_code, response.headers, response.iter_bytes()
            )

    def download(self, path: str) -> LocalFile:
        def attempt() -> str:
            with _translated():
                return hub.hf_hub_download(
                    self.repo_id,
                    path,
                    revision=self.commit,
                    token=self.token,
                    tqdm_class=_Abandonable,
                )

        with self._explained(path):
            if not self.remote:  # the hub's client can take minutes to give up
                self.open_remote(path)
            snapshot = Path(retrying(path, self.patience, attempt)).parents[path.count("/")]
        self._check(path, snapshot.name)
        return self._cached(snapshot, path)

    def _cached(self, snapshot: Path, path: str) -> LocalFile:
        # Offline, a branch is found by its ref, which a download by commit does not write.
        if self.branch not in (None, self.commit) and (_WEIGHTS.search(path) or not self.has_spare):
            _try_writing(snapshot.parents[1] / "refs" / str(self.branch), self.commit.encode())
        return LocalFile.at(str(snapshot / path), self.warned)

    def _check(self, path: str, commit: str) -> None:
        if commit != self.commit:  # some mirrors serve only their newest
            raise CheckpointError(
                f"{self.repo_id}/{path} changed on the hub after the checkpoint was opened, and "
                f"commit {self.commit} is not served. Open it again."
            )

    @contextmanager
    def _explained(self, path: str) -> Iterator[None]:
        try:
            yield
        except Unavailable as error:
            raise CheckpointError(
                f"{self.repo_id}/{path} is missing from the cache, and could not be fetched from "
                f"the Hugging Face hub: {error.cause}. Check the connection and the disk; {_LOGIN}."
            ) from None


class HubFile:
    """A file that is not in the cache yet."""

    def __init__(self, folder: HubFolder, path: str, remote: RemoteFile) -> None:
        self.name, self.size = remote.name, remote.size
        self._folder, self._path, self._remote = folder, path, remote
        self._local: LocalFile | None = None

    def download(self) -> LocalFile:
        self._local = self._local or self._folder.download(self._path)
        if self._local.size != self.size:
            raise changed(self._local.name)
        return self._local

    def prepare(self) -> LocalFile:
        return self.download().prepare()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        (self._local or self._remote).read_into(offset, buffer)


def _try_writing(path: Path, content: bytes) -> None:
    """A cache may be read-only."""
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name(f".{uuid.uuid4().hex}")).write_bytes(content)
        draft.replace(path)
