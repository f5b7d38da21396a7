"""Files and folders on this machine."""

import functools
import mmap
import os
import stat
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from .._core import is_cached
from ..errors import CheckpointError, changed

# File systems that may number a file anew while it stays the same.
_MOVING_INODES = ("fuse", "virtiofs", "9p", "cifs", "smb", "vfat", "exfat")
_MOST_HEADER_RANGES = 256


@functools.cache
def _keeps_inodes(device: int) -> bool:
    number = f"{os.major(device)}:{os.minor(device)}"
    with suppress(OSError), open("/proc/self/mountinfo", errors="replace") as mounts:
        kinds = [line.partition(" - ")[2] for line in mounts if line.split()[2] == number]
        return not any(kind.startswith(_MOVING_INODES) for kind in kinds)
    return True


def _stamp(status: os.stat_result) -> tuple[int, int, int, int]:
    """As Stamp in csrc/file.h. A file has changed if one of the first three has."""
    inode = status.st_ino if _keeps_inodes(status.st_dev) else 0
    return inode, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(eq=False, repr=False)
class LocalFile:
    """A file as it was when it was opened.

    It holds no descriptor between reads, so a checkpoint of thousands of shards costs none, and is
    safe to share among threads and across a fork. The stamp tells whether it is still that file.
    """

    name: str  # an absolute path
    _status: os.stat_result
    _warned: set[str]  # shared by the files of a folder, so that `chmod -R` gives one warning
    _was_touched: bool = False
    # The checksums of the ranges that were read before the first load, which are its header.
    _header: dict[tuple[int, int], int] = field(default_factory=dict)
    _is_parsed: bool = False

    @classmethod
    def at(cls, path: str, warned: set[str] | None = None) -> "LocalFile":
        try:
            status = os.stat(path)
        except FileNotFoundError:
            state = "is a broken link" if os.path.islink(path) else "is missing"
            raise CheckpointError(f"{path} {state}. Fetch or copy it again.") from None
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path} cannot be opened: {_cause(error)}.") from None
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file. Name a file.")
        return cls(os.path.abspath(path), status, set() if warned is None else warned)

    @classmethod
    def given(cls, path: str) -> "LocalFile":
        """At a path that the user typed, which is more likely mistyped than lost."""
        if is_absent(path):
            raise CheckpointError(f"{path} does not exist. Check the path.")
        return cls.at(path)

    @property
    def size(self) -> int:
        return self._status.st_size

    @property
    def stamp(self) -> tuple[int, int, int, int]:
        return _stamp(self._status)

    def is_cached(self) -> bool:
        return is_cached(os.fsencode(self.name), self.stamp)

    def unreadable(self, error: OSError) -> CheckpointError:
        if isinstance(error, FileNotFoundError):
            return changed(self.name)
        return CheckpointError(f"{self.name} cannot be read: {_cause(error)}.")

    @contextmanager
    def descriptor(self) -> Iterator[int]:
        """A descriptor of the file, which is checked before and after its use."""
        try:
            descriptor = os.open(self.name, os.O_RDONLY | os.O_NONBLOCK)
            try:
                self._check(descriptor)
                yield descriptor
                self._check(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            raise self.unreadable(error) from None

    def _check(self, descriptor: int) -> None:
        if _stamp(os.fstat(descriptor))[:3] != self.stamp[:3]:
            raise changed(self.name)

    def is_touched(self) -> bool:
        """Whether its ctime or inode number has moved since it was opened."""
        with self.descriptor() as descriptor:
            return self._was_touched or self._differs(os.fstat(descriptor))

    def _differs(self, now: os.stat_result) -> bool:
        return (now.st_ino, now.st_ctime_ns) != (self._status.st_ino, self._status.st_ctime_ns)

    def prepare(self) -> "LocalFile":
        self._is_parsed = True
        with self.descriptor() as descriptor:
            if not self._differs(now := os.fstat(descriptor)):
                return self
            for (offset, size), checksum in list(self._header.items()):
                if zlib.crc32(os.pread(descriptor, size, offset)) != checksum:
                    raise changed(self.name)
        self._status, self._was_touched = now, True
        if not self._warned:
            self._warned.add(self.name)
            warnings.warn(
                f"{self.name} was touched after it was opened, as by chmod, a new link or a "
                "network mount. Its size, modification time and header are the same, so it is "
                "read. If it was rewritten, open the checkpoint again.",
                stacklevel=2,
            )
        return self

    def _note(self, offset: int, data: memoryview) -> None:
        if not self._is_parsed and len(self._header) < _MOST_HEADER_RANGES:
            self._header.setdefault((offset, data.nbytes), zlib.crc32(data))

    def read_into(self, offset: int, buffer: memoryview) -> None:
        rest, start = buffer.cast("B"), offset
        if not 0 <= offset <= self.size - len(rest):
            raise CheckpointError(f"{self.name} is corrupt or cut short: it refers past its end.")
        with self.descriptor() as descriptor:
            while rest:
                count = os.preadv(descriptor, [rest], offset)
                if count == 0:
                    raise changed(self.name)
                rest, offset = rest[count:], offset + count
        self._note(start, buffer)

    @contextmanager
    def mapped(self, offset: int, size: int) -> Iterator[memoryview]:
        skew = offset % mmap.ALLOCATIONGRANULARITY
        with (
            self.descriptor() as descriptor,
            mmap.mmap(descriptor, skew + size, prot=mmap.PROT_READ, offset=offset - skew) as pages,
        ):
            # Fetch this range at once, and none of the tensor data around it.
            pages.madvise(mmap.MADV_RANDOM)
            pages.madvise(mmap.MADV_WILLNEED)
            with memoryview(pages) as whole, whole[skew:] as view:
                self._note(offset, view)
                yield view


@dataclass(frozen=True)
class LocalFolder:
    name: str
    _warned: set[str] = field(default_factory=set, compare=False, repr=False, kw_only=True)
    remote = False

    def names(self) -> list[str]:
        try:
            with os.scandir(self.name) as entries:
                return sorted(entry.name for entry in entries if not entry.is_dir())
        except OSError as error:
            raise CheckpointError(f"{self.name} cannot be listed: {_cause(error)}.") from None

    def names_under(self, subfolder: str) -> list[str]:
        """The files at any depth in one of its folders, by their paths from this one."""
        paths = filter(Path.is_file, sorted(Path(self.name, subfolder).rglob("*")))
        return [path.relative_to(self.name).as_posix() for path in paths]

    def file(self, name: str) -> LocalFile:
        path = os.path.join(self.name, name)
        try:
            return LocalFile.at(path, self._warned)
        except CheckpointError:
            if not (is_absent(path) and (near := self._respelt(name))):
                raise
        raise CheckpointError(
            f"{path} is missing, but {near} is there. Here, case matters, and only / separates "
            "folders. Correct the name where it is given, or rename the file."
        )

    def _respelt(self, name: str) -> str | None:
        """The file that Windows would have found by this name."""
        folder, entry = os.path.split(name.replace("\\", "/"))
        with suppress(OSError):
            for there in os.listdir(os.path.join(self.name, folder)):
                if there.casefold() == entry.casefold():
                    return os.path.join(folder, there)
        return None


def is_absent(path: str) -> bool:
    """False for a path that cannot be looked at, since opening it tells why."""
    try:
        os.lstat(path)
    except (OSError, ValueError) as error:
        return isinstance(error, FileNotFoundError)
    return False


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
