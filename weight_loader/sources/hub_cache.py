"""What the Hugging Face cache holds of a model."""

import os
import re
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote

from huggingface_hub import constants

from ..catalog import File
from ..errors import CheckpointError
from .local import LocalFolder

_COMMIT = re.compile(r"[0-9a-f]{40}")
_SIZE_BYTES = 8


def cached_snapshot(repo_id: str, revision: str | None) -> Path | None:
    repository = Path(constants.HF_HUB_CACHE, "models--" + repo_id.replace("/", "--"))
    try:
        commit = (repository / "refs" / (revision or "main")).read_text().strip()
    except (OSError, ValueError):
        commit = revision or ""
    snapshot = repository / "snapshots" / commit
    return snapshot if _COMMIT.fullmatch(commit) and os.path.isdir(snapshot) else None


def blob_of(path: str | Path) -> str | None:
    """In the cache, a file is a link to a blob that is named by its hash."""
    return os.path.basename(os.readlink(path)) if os.path.islink(path) else None


def _header_path(commit: str, name: str) -> Path:
    return Path(constants.HF_ASSETS_CACHE, "weight-loader", "headers", commit, quote(name, ""))


def keep_header(commit: str, name: str, size: int, header: bytearray) -> None:
    """Saves the size and header of a shard that is not cached, if that can be done."""
    path = _header_path(commit, name)
    with suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
            draft.write(size.to_bytes(_SIZE_BYTES, "little") + header)
        os.replace(draft.name, path)


@dataclass(frozen=True, eq=False)
class AbsentFile:
    """A shard of which only the header is here: its tensors can be listed, and not loaded."""

    name: str
    size: int
    header: bytes = field(repr=False)

    def prepare(self) -> NoReturn:
        raise _not_cached(self.name)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset + buffer.nbytes > len(self.header):
            raise _not_cached(self.name)
        buffer.cast("B")[:] = self.header[offset : offset + buffer.nbytes]


@dataclass(frozen=True)
class CachedFolder:
    """A snapshot, for when the hub does not answer."""

    name: str
    remote = False

    def names(self) -> list[str]:
        return LocalFolder(self.name).names()

    def file(self, name: str) -> File:
        if os.path.lexists(path := os.path.join(self.name, name)):
            return LocalFolder(self.name).file(name)
        try:
            kept = _header_path(os.path.basename(self.name), name).read_bytes()
        except OSError:
            kept = b""
        if len(kept) <= _SIZE_BYTES:
            raise _not_cached(path)
        return AbsentFile(path, int.from_bytes(kept[:_SIZE_BYTES], "little"), kept[_SIZE_BYTES:])


def _not_cached(path: str) -> CheckpointError:
    return CheckpointError(
        f"{path} is missing from the cache, and the Hugging Face hub is out of reach. Load it once "
        "with a connection."
    )
