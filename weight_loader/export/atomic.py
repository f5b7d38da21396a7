"""Puts a file or a folder in place all at once: it is built beside its place, and then renamed.

The draft is two levels down, in a hidden folder, so nothing that looks for a model can find it.
"""

import ctypes
import errno
import fcntl
import os
import re
import secrets
import shutil
import stat
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_AT_CWD, _NOREPLACE, _EXCHANGE = -100, 1, 2
_UNSUPPORTED = (errno.ENOSYS, errno.EINVAL, errno.EOPNOTSUPP, errno.EPERM)
_NEW, _OLD = "new", "old"


@contextmanager
def drafting(place: Path) -> Iterator[Path]:
    """An empty folder on the file system of `place`. What is left in it is removed."""
    place.parent.mkdir(parents=True, exist_ok=True)
    while True:
        (scratch := _scratch(place)).mkdir()
        with ExitStack() as held:
            held.callback(_clear, scratch, place)
            try:
                held.enter_context(_locked(scratch, wait=True))
                (scratch / _NEW).mkdir()
            except FileNotFoundError:  # another writer swept it away before it was locked
                continue
            yield scratch / _NEW
            return


def commit(draft: Path, entry: str | None, place: Path, replace: bool) -> None:
    """Moves a draft, or one file of it, to `place`. Its files have been synced."""
    new = draft if entry is None else draft / entry
    for folder, _, _ in os.walk(draft):
        sync(Path(folder))
    copy_mode(place, new)
    if not replace:
        _rename_new(new, place)
    elif entry is not None:
        os.replace(new, place)
    elif not _renameat2(new, place, _EXCHANGE):
        # Between these there is no output at all. `_clear` puts the old one back.
        os.rename(place, draft.with_name(_OLD))
        os.rename(new, place)
    sync(place.parent)


def sweep(place: Path, is_needed: Callable[[Path], bool]) -> None:
    """Removes the drafts of writers of `place` that were killed. A live one holds its lock."""
    try:
        found = [place.with_name(n) for n in os.listdir(place.parent) if is_draft(n, place.name)]
    except OSError:
        return
    for scratch in found:
        with suppress(OSError), _locked(scratch, wait=False) as ours:
            if ours and not is_needed(scratch):
                # Where locks do not reach other machines, a live writer then fails as a whole.
                _clear(scratch.rename(_scratch(place)), place)


def is_draft(name: str, of: str) -> bool:
    return bool(re.fullmatch(re.escape(_stem(of)) + r"[0-9a-f]{12}\.partial", name))


def copy_mode(old: Path, new: Path) -> None:
    """What was private stays private."""
    with suppress(OSError):
        new.chmod(stat.S_IMODE(old.stat().st_mode) | (0o700 if new.is_dir() else 0o600))


def sync(*paths: Path) -> None:
    for path in paths:
        try:
            descriptor = os.open(path, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)
        except OSError as error:
            if not (path.is_dir() and error.errno in (*_UNSUPPORTED, errno.EACCES)):
                raise


def _stem(name: str) -> str:
    # Cut to fit any file system. The checksum tells apart names that start alike.
    return f".{name[:50]}.{zlib.crc32(os.fsencode(name)):08x}"


def _scratch(place: Path) -> Path:
    return place.with_name(f"{_stem(place.name)}{secrets.token_hex(6)}.partial")


@contextmanager
def _locked(folder: Path, wait: bool) -> Iterator[bool]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        held = False
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
            held = True
        yield held
    finally:
        os.close(descriptor)


def _clear(scratch: Path, place: Path) -> None:
    if (scratch / _OLD).exists() and (scratch / _NEW).exists() and not os.path.lexists(place):
        os.rename(scratch / _OLD, place)
    shutil.rmtree(scratch, ignore_errors=True)


def _rename_new(new: Path, place: Path) -> None:
    """Replaces nothing but an empty folder."""
    if new.is_dir():
        os.rename(new, place)
    elif not _renameat2(new, place, _NOREPLACE):
        if os.path.lexists(place):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        os.rename(new, place)


def _renameat2(old: Path, new: Path, flags: int) -> bool:
    """False where the system or the file system lacks it, as macOS and NFS do."""
    call = getattr(ctypes.CDLL(None, use_errno=True), "renameat2", None)
    if call is None:
        return False
    if call(_AT_CWD, os.fsencode(old), _AT_CWD, os.fsencode(new), flags) == 0:
        return True
    if (code := ctypes.get_errno()) in _UNSUPPORTED:
        return False
    raise OSError(code, os.strerror(code))
