"""The files of one load, checked before its first write and fetched side by side."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..catalog import File
from .local import LocalFile
from .remote import RemoteFile
from .waiting import POLL_SECONDS, DaemonPool, are_done, concurrently

_DOWNLOADS = 8  # as many as the hub's own client makes


class PreparedFiles(Mapping[Any, File]):
    """For each file, the one that its bytes are read from.

    Look a file up only when its reads are due: that waits for its download, so earlier shards are
    read while later ones arrive. Dropping the mapping stops the downloads.
    """

    def __init__(self, files: Sequence[File], wait: bool) -> None:
        """`wait`: fetch everything now, as a load that writes to a live model must."""
        absent = dict.fromkeys(file for file in files if hasattr(file, "download"))
        remote = dict.fromkeys(file for file in files if isinstance(file, RemoteFile))
        if remote:
            concurrently(RemoteFile.prepare, remote)
        self._files = {f: f if f in remote or f in absent else f.prepare() for f in files}
        self._downloads = {}
        if absent:
            weakref.finalize(self, (pool := DaemonPool(_DOWNLOADS)).shutdown, False)
            self._downloads = {file: pool.submit(file.prepare) for file in absent}
            while wait and not are_done(self._downloads.values(), POLL_SECONDS):
                pass

    def __getitem__(self, file: Any) -> File:
        found = self._downloads[file].result() if file in self._downloads else self._files[file]
        # Again, as a stream can last long, and reader threads compare no header.
        return found.prepare() if isinstance(found, LocalFile) else found

    def __iter__(self) -> Iterator[File]:
        return iter(self._files)

    def __len__(self) -> int:
        return len(self._files)
