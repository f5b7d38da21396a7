"""Models on the Hugging Face hub. Headers come by range; a shard is fetched when it is needed."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import build_hf_headers, http_stream_backoff  # type: ignore[attr-defined]

from ..catalog import File
from ..errors import CheckpointError, WeightLoaderError
from .folder import Folder
from .local import LocalFile, LocalFolder

# Configs, indexes and tokenizers are read whole, so they go to the cache at once.
_SMALL_FILES = (".json", ".txt", ".model", ".jinja")
_TIMEOUT_SECONDS = 30


def open_repository(repo_id: str, revision: str | None) -> Folder:
    try:
        return HubFolder(
            repo_id, revision, frozenset(hub.list_repo_files(repo_id, revision=revision))
        )
    except Exception as error:  # its HTTP library, and so its errors, change between releases
        refused = (hub_errors.RepositoryNotFoundError, hub_errors.RevisionNotFoundError)
        if not isinstance(error, refused) and (snapshot := _cached_snapshot(repo_id, revision)):
            return LocalFolder(str(snapshot))
        at = f" at revision {revision!r}" if revision else ""
        raise CheckpointError(
            f"{repo_id} is not a file or folder here, and the Hugging Face hub gave no such model"
            f"{at}: {_cause(error)}. Check the name and the connection; a private or gated model "
            "needs `hf auth login`."
        ) from None


def _cached_snapshot(repo_id: str, revision: str | None) -> Path | None:
    repository = Path(hub.constants.HF_HUB_CACHE, "models--" + repo_id.replace("/", "--"))
    reference = repository / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision
    snapshot = repository / "snapshots" / (commit or "")
    return snapshot if commit and snapshot.is_dir() else None


def _cause(error: Exception) -> str:
    # Not its text, which can hold a signed URL.
    status = getattr(getattr(error, "response", None), "status_code", None)
    detail = f"HTTP {status}" if status else getattr(error, "strerror", None)
    return type(error).__name__ + (f", {detail}" if detail else "")


@contextmanager
def _fetching(name: str) -> Iterator[None]:
    try:
        yield
    except WeightLoaderError:
        raise
    except Exception as error:
        raise CheckpointError(
            f"{name} could not be fetched from the Hugging Face hub: {_cause(error)}. Check the "
            "connection and the disk; a private or gated model needs `hf auth login`."
        ) from None


@dataclass(frozen=True, eq=False)
class HubFolder:
    name: str
    revision: str | None
    paths: frozenset[str]
    _first: dict[str, str] = field(default_factory=dict)
    remote = True

    def names(self) -> list[str]:
        return sorted(path for path in self.paths if "/" not in path)

    def file(self, name: str) -> File:
        if name not in self.paths:
            raise CheckpointError(f"{self.name}/{name} is missing from the repository.")
        cached = hub.try_to_load_from_cache(self.name, name, revision=self.revision)
        if isinstance(cached, str) or name.endswith(_SMALL_FILES):
            return self.download(name)
        with _fetching(f"{self.name}/{name}"):
            found = hub.get_hf_file_metadata(self.url(name), timeout=_TIMEOUT_SECONDS)
        if found.size is None or found.commit_hash is None:
            return self.download(name)
        self.check_commit(name, found.commit_hash)
        return HubFile(self, name, found.size)

    def url(self, name: str) -> str:
        return hub.hf_hub_url(self.name, name, revision=self.revision)

    def download(self, name: str) -> LocalFile:
        with _fetching(f"{self.name}/{name}"):
            path = str(hub.hf_hub_download(self.name, name, revision=self.revision))
        self.check_commit(name, os.path.basename(path[: -len(name) - 1]))
        return LocalFile.at(path)

    def check_commit(self, name: str, commit: str) -> None:
        """A branch can move between two requests; files of two commits must never be mixed."""
        if self._first.setdefault("commit", commit) != commit:
            raise CheckpointError(
                f"{self.name}/{name} changed on the hub after the checkpoint was opened. Open it "
                "again, or pin a commit with revision=."
            )


@dataclass(frozen=True, eq=False)
class HubFile:
    """A file that is not in the cache yet."""

    folder: HubFolder
    path: str
    size: int
    _fetched: list[LocalFile] = field(default_factory=list)

    @property
    def name(self) -> str:
        return f"{self.folder.name}/{self.path}"

    def prepare(self) -> LocalFile:
        if not self._fetched:
            local = self.folder.download(self.path)
            if local.size != self.size:
                raise local.changed()
            self._fetched.append(local)
        return self._fetched[0].prepare()

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if self._fetched:
            return self._fetched[0].read_into(offset, buffer)
        rest = buffer.cast("B")
        headers = build_hf_headers() | {
            "Range": f"bytes={offset}-{offset + len(rest) - 1}",
            "Accept-Encoding": "identity",
        }
        url = self.folder.url(self.path)
        with (
            _fetching(self.name),
            http_stream_backoff("GET", url, headers=headers, timeout=_TIMEOUT_SECONDS) as response,
        ):
            response.raise_for_status()
            skip = 0 if response.status_code == 206 else offset  # a mirror may ignore Range
            for chunk in response.iter_bytes():
                wanted = chunk[skip : skip + len(rest)]
                rest[: len(wanted)] = wanted
                rest, skip = rest[len(wanted) :], max(0, skip - len(chunk))
                if not rest:
                    return None
        raise CheckpointError(f"{self.name} is corrupt or cut short: it refers past its end.")
