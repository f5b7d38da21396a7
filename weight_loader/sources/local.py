"""Files and folders on this machine."""

import mmap
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from .._core import is_cached
from ..errors import CheckpointError, changed

Stamp = tuple[int, int, int, int]


def _stamp(status: os.stat_result) -> Stamp:
    # With ctime, because `cp -p` and `rsync -t` put mtime back after they rewrite a file.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True, eq=False)
class LocalFile:
    """A file as it was when it was opened.

    It holds no descriptor between reads, so a checkpoint of thousands of shards costs none, and is
    safe to share among threads and across a fork. The stamp tells whether it is still that file.
    """

    name: str  # an absolute path
    stamp: Stamp

    @classmethod
    def at(cls, path: str) -> "LocalFile":
        try:
            status = os.stat(path)
        except FileNotFoundError:
            state = "is a broken link" if os.path.islink(path) else "is missing"
            raise CheckpointError(f"{path} {state}. Fetch or copy it again.") from None
        except (OSError, ValueError) as error:
            raise CheckpointError(f"{path} cannot be opened: {_cause(error)}.") from None
        if not stat.S_ISREG(status.st_mode):
            raise CheckpointError(f"{path} is not a regular file. Name a file.")
        return cls(os.path.abspath(path), _stamp(status))

    @classmethod
    def given(cls, path: str) -> "LocalFile":
        """At a path that the user typed, which is more likely mistyped than lost."""
        if is_absent(path):
            raise CheckpointError(f"{path} does not exist. Check the path.")
        return cls.at(path)

    @property
    def size(self) -> int:
        return self.stamp[1]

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
        if _stamp(os.fstat(descriptor)) != self.stamp:
            raise changed(self.name)

    def prepare(self) -> "LocalFile":
        with self.descriptor():
            return self

    def read_into(self, offset: int, buffer: memoryview) -> None:
        rest = buffer.cast("B")
        if not 0 <= offset <= self.size - len(rest):
            raise CheckpointError(f"{self.name} is corrupt or cut short: it refers past its end.")
        with self.descriptor() as descriptor:
            while rest:
                count = os.preadv(descriptor, [rest], offset)
                if count == 0:
                    raise changed(self.name)
                rest, offset = rest[count:], offset + count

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
                yield view


@dataclass(frozen=True)
class LocalFolder:
    name: str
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
            return LocalFile.at(path)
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
