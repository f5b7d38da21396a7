"""What may be replaced: never an input, and never a folder that is more than a checkpoint."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ..errors import CheckpointError, format_names

_MOST_LINKS = 40
_WEIGHTS = re.compile(r".*\.(safetensors|bin|pth?|ckpt|keras|h5|hdf5|index|pb|data-\d+-of-\d+)")
_PAPERS = re.compile(r"\.?[^.]*|.*\.(json|txt|md|model|jinja|tiktoken|spm|py|ya?ml|meta)")
_SUBFOLDERS = ("assets", "variables", ".cache")


class Inputs:
    """The local files and folders that a write reads from."""

    def __init__(self, paths: Iterable[str] = ()) -> None:
        self._paths = [path for path in dict.fromkeys(paths) if os.path.isabs(path)]

    def under(self, place: Path) -> str | None:
        """An input that would be lost with `place`."""
        try:
            status = place.lstat()
        except OSError:
            return None
        return self._needs.get((status.st_dev, status.st_ino))

    @cached_property
    def _needs(self) -> dict[tuple[int, int], str]:
        """By inode, since one place has many spellings."""
        needs: dict[tuple[int, int], str] = {}
        for path in self._paths:
            for step in _way_to(Path(path)):
                with suppress(OSError):
                    status = step.lstat()
                    needs.setdefault((status.st_dev, status.st_ino), path)
        return needs


def _way_to(path: Path) -> Iterator[Path]:
    """A path, each link that it leads through, and the folders that hold any of them."""
    for _ in range(_MOST_LINKS):
        real = Path(os.path.realpath(path.parent), path.name)
        yield from (real, *real.parents, *path.parents)
        if not os.path.islink(real):
            return
        path = real.parent / os.readlink(real)


def check_place(place: Path, is_folder: bool, overwrite: bool, inputs: Inputs) -> bool:
    """Refuses a place that must not be written. Returns whether something is to be replaced."""
    if not os.path.lexists(place):
        return False
    if lost := inputs.under(place) or inputs.under(Path(os.path.realpath(place))):
        relation = "is" if os.path.realpath(lost) == os.path.realpath(place) else "holds"
        raise CheckpointError(
            f"{place} {relation} the source {lost}, which is never overwritten. Write to another "
            "place."
        )
    if not (place.is_dir() if is_folder else place.is_file() or place.is_symlink()):
        raise CheckpointError(
            f"{place} already exists, and is not a {'folder' if is_folder else 'regular file'} as "
            "the output would be. Remove it, or write to another place."
        )
    if is_folder and (cause := _more_than_a_checkpoint(place)):
        raise CheckpointError(
            f"{place} already exists, and not even --force (overwrite=True) replaces it, as "
            f"{cause}. Write to a new folder, such as {place / 'model'}."
        )
    if not overwrite:
        raise CheckpointError(
            f"{place} already exists. To replace it, pass --force (overwrite=True)."
        )
    return True


def _more_than_a_checkpoint(folder: Path) -> str | None:
    if os.path.ismount(folder):
        return "it is a mount point"
    for kind, path in (("home", os.path.expanduser("~")), ("current", os.curdir)):
        if Path(os.path.realpath(path)).is_relative_to(folder):
            return f"the {kind} directory would go with it"
    entries = sorted(folder.iterdir())
    files = [entry.name for entry in entries if not entry.is_dir()]
    weights = list(filter(_WEIGHTS.fullmatch, files))
    others = [name for name in files if not (_WEIGHTS.fullmatch(name) or _PAPERS.fullmatch(name))]
    if entries and not weights:
        return f"it holds no checkpoint, but {format_names([entry.name for entry in entries])}"
    if inner := [e.name for e in entries if e.is_dir() and e.name not in _SUBFOLDERS]:
        return f"it holds other folders, {format_names(inner)}"
    if len(others) > len(files) - len(others):
        return f"most of it is no part of a checkpoint: {format_names(others)}"
    return None
