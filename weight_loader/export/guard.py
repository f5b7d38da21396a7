"""What may be replaced: never an input, and never a folder that is more than a checkpoint."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ..errors import CheckpointError, format_names
from .occupants import is_of_weights, more_than_a_checkpoint

_MOST_LINKS = 40


@dataclass(frozen=True)
class Newcomer:
    """What is to take a folder's place."""

    is_adapter: bool = False
    is_only_weights: bool = False  # the folder's other files are carried over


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


def check_spared(place: Path, inputs: Inputs) -> None:
    if lost := inputs.under(place) or inputs.under(Path(os.path.realpath(place))):
        relation = "is" if os.path.realpath(lost) == os.path.realpath(place) else "holds"
        raise CheckpointError(
            f"{place} {relation} the input {lost}, which is never overwritten. Write to another "
            "place."
        )


def check_place(
    place: Path, is_folder: bool, overwrite: bool, inputs: Inputs, newcomer: Newcomer
) -> bool:
    """Refuses a place that must not be written. Returns whether something is to be replaced."""
    if not os.path.lexists(place):
        return False
    check_spared(place, inputs)
    if not (place.is_dir() if is_folder else place.is_file() or place.is_symlink()):
        raise CheckpointError(
            f"{place} already exists, and is not a {'folder' if is_folder else 'regular file'} as "
            "the output would be. Remove it, or write to another place."
        )
    if is_folder and (
        cause := _in_use(place)
        or more_than_a_checkpoint(place, newcomer.is_adapter, newcomer.is_only_weights)
    ):
        raise CheckpointError(
            f"{place} already exists, and not even --force (overwrite=True) replaces it, as "
            f"{cause}. Write to a new folder, such as {place / 'model'}."
        )
    if not overwrite:
        names = sorted(os.listdir(place)) if is_folder else []
        lost = list(filter(is_of_weights, names)) if newcomer.is_only_weights else names
        # The weights last: a long run of shards must not hide the files that nobody expects to go.
        loss = f" That removes {format_names(sorted(lost, key=is_of_weights), 20)}." if lost else ""
        raise CheckpointError(
            f"{place} already exists. To replace it, pass --force (overwrite=True).{loss}"
        )
    return True


def _in_use(folder: Path) -> str | None:
    if os.path.ismount(folder):
        return "it is a mount point"
    for kind, path in (("home", os.path.expanduser("~")), ("current", os.curdir)):
        if Path(os.path.realpath(path)).is_relative_to(folder):
            return f"the {kind} directory would go with it"
    return None
